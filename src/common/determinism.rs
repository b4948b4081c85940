//! Decides between slots and atomics, from everyone who has a say.

use super::environment::Environment;
use crate::Reduce;

/// Slots unless someone asks for atomics and nobody for slots.
///
/// `argument` is the call's `deterministic`, `schedule` its `reduce` line, and `framework` the host framework's own
/// switch.
pub fn choose(argument: Option<bool>, schedule: Option<Reduce>, framework: bool, environment: Environment) -> Reduce {
    let for_slots = argument == Some(true) || schedule == Some(Reduce::Slots) || framework || environment.deterministic;
    let for_atomics = argument == Some(false) || schedule == Some(Reduce::Atomic);
    if for_atomics && !for_slots { Reduce::Atomic } else { Reduce::Slots }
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
                    let variables = [("GROUPTILE_DETERMINISTIC", ours), ("NVTE_ALLOW_NONDETERMINISTIC_ALGO", theirs)];
                    let variable =
                        |name: &str| variables.iter().find(|(known, _)| *known == name)?.1.map(str::to_owned);
                    let environment = Environment::of(variable).unwrap();
                    let atomic =
                        atomic_calls.contains(&(argument, schedule)) && atomic_environments.contains(&(ours, theirs));
                    let chosen = choose(argument, schedule, false, environment);
                    assert_eq!(chosen == Atomic, atomic, "{argument:?} {schedule:?} {ours:?} {theirs:?}");
                    assert_eq!(choose(argument, schedule, true, environment), Slots);
                }
            }
        }
    }

    #[test]
    fn an_unreadable_variable_is_an_error() {
        let error = Environment::of(|_| Some("maybe".to_owned())).unwrap_err();
        assert_eq!(error.to_string(), "the environment variable GROUPTILE_DETERMINISTIC is `maybe`; expected 1 or 0");
    }
}
