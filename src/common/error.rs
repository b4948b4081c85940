//! The one error type. Every message is complete as it stands: it names the cause and, where it can, the fix.

use std::path::Path;

/// What went wrong.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// Mistakes in `.gt` text, rendered with file, line and caret.
    #[error("{0}")]
    Source(String),
    /// An argument with a wrong name, shape or value.
    #[error("{0}")]
    Argument(String),
    /// A tensor with a wrong element type.
    #[error("{0}")]
    Type(String),
    /// A schedule or an epilogue that the card cannot hold.
    #[error("{0}")]
    Plan(String),
    /// No driver, no suitable GPU or no NVRTC.
    #[error("{0}")]
    Unavailable(String),
    /// NVRTC or the CUDA driver reported a failure.
    #[error("{0}")]
    Cuda(String),
    /// A file could not be read or written.
    #[error("{0}")]
    Io(String),
    /// A warning that the program has asked to treat as an error.
    #[error("{0}")]
    Warning(String),
}

/// A result whose error is [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

impl Error {
    pub(crate) fn io(action: &str, path: &Path, cause: impl std::fmt::Display) -> Self {
        Self::Io(format!("cannot {action} {}: {cause}", path.display()))
    }
}

/// Returns an error of the given variant, with a formatted message.
macro_rules! refuse {
    ($variant:ident, $($message:tt)*) => {
        return Err($crate::Error::$variant(format!($($message)*)))
    };
}
pub(crate) use refuse;

/// The candidate that `word` is most likely a misspelling of.
pub(crate) fn nearest<'a>(word: &str, candidates: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    // A comparison takes the square of the length.
    let word = Some(word.to_lowercase()).filter(|word| word.chars().count() <= 40)?;
    let reach = word.chars().count().div_ceil(3).min(3);
    let is_in_reach = |candidate: &&str| candidate.chars().count().abs_diff(word.chars().count()) <= reach;
    let candidates = candidates.into_iter().filter(is_in_reach);
    let distance = |candidate: &str| strsim::osa_distance(&word, &candidate.to_lowercase());
    let (distance, best) = candidates.map(|candidate| (distance(candidate), candidate)).min()?;
    (distance <= reach && distance < word.chars().count()).then_some(best)
}

/// "did you mean `x`?" if one of the choices is near `word`, and otherwise the list of them.
pub(crate) fn hint<'a>(word: &str, choices: impl IntoIterator<Item = &'a str> + Clone) -> String {
    match nearest(word, choices.clone()) {
        Some(near) => format!("did you mean `{near}`?"),
        None => match quoted(choices) {
            list if list.is_empty() => "there are none".to_owned(),
            list => format!("the choices are {list}"),
        },
    }
}

/// The words in backticks, with commas between them.
pub(crate) fn quoted<'a>(words: impl IntoIterator<Item = &'a str>) -> String {
    words.into_iter().map(|word| format!("`{word}`")).collect::<Vec<_>>().join(", ")
}
