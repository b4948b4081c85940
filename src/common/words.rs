//! Enums whose variants users spell as single words, in files, flags and Python alike.

/// Defines such an enum, with `ALL`, `word`, `Display` and a `FromStr` whose error suggests the right spelling.
macro_rules! word_enum {
    ($(#[$meta:meta])* $vis:vis enum $name:ident ($what:literal) {
        $($(#[$variant_meta:meta])* $variant:ident = $word:literal,)*
    }) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
        $vis enum $name {
            $($(#[$variant_meta])* $variant,)*
        }

        impl $name {
            /// Every variant.
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            /// How users spell it.
            pub const fn word(self) -> &'static str {
                match self {
                    $(Self::$variant => $word,)*
                }
            }
        }

        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.pad(self.word())
            }
        }

        impl std::str::FromStr for $name {
            type Err = $crate::Error;

            fn from_str(word: &str) -> $crate::Result<Self> {
                Self::ALL.iter().copied().find(|variant| variant.word() == word).ok_or_else(|| {
                    let hint = $crate::common::error::hint(word, [$($word),*]);
                    $crate::Error::Argument(format!("unknown {} `{word}`; {hint}", $what))
                })
            }
        }
    };
}
pub(crate) use word_enum;
