//! Enums whose variants users spell as single words, in files, flags and Python alike.

/// Defines such an enum, with `ALL`, `word`, `Display` and a `FromStr` whose error suggests the right spelling.
macro_rules! word_enum {
    ($(#[$meta:meta])* $vis:vis enum $name:ident ($what:literal) {
        $($(#[$variant_meta:meta])* $variant:ident = $word:literal,)*
    }) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
        #[derive(strum::Display, strum::EnumString, strum::IntoStaticStr, strum::VariantArray)]
        #[strum(parse_err_ty = $crate::Error, parse_err_fn = Self::unknown)]
        $vis enum $name {
            $($(#[$variant_meta])* #[strum(serialize = $word)] $variant,)*
        }

        #[allow(dead_code, reason = "a private enum may need only some of these")]
        impl $name {
            /// Every variant.
            pub const ALL: &[Self] = <Self as strum::VariantArray>::VARIANTS;

            /// How users spell it.
            pub fn word(self) -> &'static str {
                self.into()
            }

            fn unknown(word: &str) -> $crate::Error {
                let hint = $crate::common::error::hint(word, [$($word),*]);
                $crate::Error::Argument(format!("unknown {} `{word}`; {hint}", $what))
            }
        }
    };
}
pub(crate) use word_enum;
