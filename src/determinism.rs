//! Decides between slots and atomics, from everyone who has a say.

use crate::error::refuse;
use crate::{Reduce, Result};

/// Slots unless someone asks for atomics and nobody for slots.
///
/// `argument` is the call's `deterministic`, `schedule` its `reduce` line, and `framework` the host framework's own
/// switch. `environment` looks up a variable.
pub fn choose(
    argument: Option<bool>,
    schedule: Option<Reduce>,
    framework: bool,
    environment: impl Fn(&str) -> Option<String>,
) -> Result<Reduce> {
    let switch = |name| switch(name, &environment);
    let variables = (switch("GROUPTILE_DETERMINISTIC")?, switch("NVTE_ALLOW_NONDETERMINISTIC_ALGO")?);
    let for_slots = argument == Some(true)
        || schedule == Some(Reduce::Slots)
        || framework
        || variables.0 == Some(true)
        || variables.1 == Some(false);
    let for_atomics = argument == Some(false) || schedule == Some(Reduce::Atomic);
    Ok(if for_atomics && !for_slots { Reduce::Atomic } else { Reduce::Slots })
}

/// A variable that is on or off, if it is set.
pub fn switch(name: &str, environment: impl Fn(&str) -> Option<String>) -> Result<Option<bool>> {
    match environment(name).map(|value| value.trim().to_lowercase()).as_deref() {
        None | Some("") => Ok(None),
        Some("1" | "true" | "yes" | "on") => Ok(Some(true)),
        Some("0" | "false" | "no" | "off") => Ok(Some(false)),
        Some(other) => refuse!(Argument, "the environment variable {name} is `{other}`; expected 1 or 0"),
    }
}

/// The process's environment, as it is now.
pub fn environment(name: &str) -> Option<String> {
    std::env::var_os(name).map(|value| value.to_string_lossy().into_owned())
}

#[cfg(test)]
mod tests {
    use super::*;
    use Reduce::{Atomic, Slots};

    #[test]
    fn truth_table() {
        // These, with the framework's switch off, are all the rows that give atomics.
        let atomic_calls = [(Some(false), None), (None, Some(Atomic)), (Some(false), Some(Atomic))];
        let atomic_environments = [(None, None), (Some("0"), None), (None, Some("1")), (Some("0"), Some("1"))];
        let settings = [None, Some("0"), Some("1")];
        for argument in [None, Some(false), Some(true)] {
            for schedule in [None, Some(Atomic), Some(Slots)] {
                for (ours, theirs) in settings.into_iter().flat_map(|ours| settings.map(|theirs| (ours, theirs))) {
                    let environment =
                        |name: &str| if name == "GROUPTILE_DETERMINISTIC" { ours } else { theirs }.map(str::to_owned);
                    let atomic =
                        atomic_calls.contains(&(argument, schedule)) && atomic_environments.contains(&(ours, theirs));
                    let chosen = choose(argument, schedule, false, environment).unwrap();
                    assert_eq!(chosen == Atomic, atomic, "{argument:?} {schedule:?} {ours:?} {theirs:?}");
                    assert_eq!(choose(argument, schedule, true, environment).unwrap(), Slots);
                }
            }
        }
    }

    #[test]
    fn an_unreadable_variable_is_an_error() {
        let error = choose(None, None, false, |_| Some("maybe".to_owned())).unwrap_err();
        assert_eq!(error.to_string(), "the environment variable GROUPTILE_DETERMINISTIC is `maybe`; expected 1 or 0");
    }
}
