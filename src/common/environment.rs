//! The environment variables that change which kernels a call gets. Entry points read them at every call, and hand
//! the result down.

use super::error::refuse;
use super::schedule::BackendName;
use crate::Result;

/// What the variables say. The default is that none is set.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Environment {
    /// `GROUPTILE_DETERMINISTIC=1`, or `NVTE_ALLOW_NONDETERMINISTIC_ALGO=0`.
    pub deterministic: bool,
    /// `GROUPTILE_BACKEND`
    pub backend: Option<BackendName>,
    /// `GROUPTILE_TUNED=0`
    pub untuned: bool,
}

impl Environment {
    /// The process's environment, as it is now.
    pub fn read() -> Result<Self> {
        Self::of(|name| std::env::var_os(name).map(|value| value.to_string_lossy().into_owned()))
    }

    pub(super) fn of(variable: impl Fn(&str) -> Option<String>) -> Result<Self> {
        let switch = |name| match variable(name).map(|value| value.trim().to_lowercase()).as_deref() {
            None | Some("") => Ok(None),
            Some("1" | "true" | "yes" | "on") => Ok(Some(true)),
            Some("0" | "false" | "no" | "off") => Ok(Some(false)),
            Some(other) => refuse!(Argument, "the environment variable {name} is `{other}`; expected 1 or 0"),
        };
        let (ours, theirs) = (switch("GROUPTILE_DETERMINISTIC")?, switch("NVTE_ALLOW_NONDETERMINISTIC_ALGO")?);
        let backend = match variable("GROUPTILE_BACKEND").filter(|word| !word.is_empty()).map(|word| word.parse()) {
            Some(Err(error)) => refuse!(Argument, "the environment variable GROUPTILE_BACKEND names an {error}"),
            parsed => parsed.transpose()?,
        };
        let untuned = switch("GROUPTILE_TUNED")? == Some(false);
        Ok(Self { deterministic: ours == Some(true) || theirs == Some(false), backend, untuned })
    }
}
