//! A concurrent map whose values are each made once.

use std::hash::Hash;
use std::sync::Arc;

use dashmap::DashMap;
use once_cell::sync::OnceCell;

use crate::Result;

/// A concurrent map whose values are each made once, by the first thread that wants them.
pub struct Once<K, V> {
    slots: DashMap<K, Arc<OnceCell<V>>>,
}

impl<K: Eq + Hash, V> Default for Once<K, V> {
    fn default() -> Self {
        Self { slots: DashMap::new() }
    }
}

impl<K: Eq + Hash + Clone, V: Clone> Once<K, V> {
    pub fn contains(&self, key: &K) -> bool {
        self.slots.get(key).is_some_and(|slot| slot.get().is_some())
    }

    /// The value for `key`, from `make` if there is none yet.
    ///
    /// Threads that want the same key wait; others do not, and `make` may itself ask for another key. A failure is
    /// not remembered: the next thread tries its own `make`.
    pub fn get_or_try_init(&self, key: &K, make: impl FnOnce() -> Result<V>) -> Result<V> {
        if let Some(value) = self.slots.get(key).and_then(|slot| slot.get().cloned()) {
            return Ok(value);
        }
        // The shard's lock ends with this statement.
        let slot = Arc::clone(&self.slots.entry(key.clone()).or_default());
        let made = slot.get_or_try_init(make).cloned();
        drop(slot);
        if made.is_err() {
            self.slots.remove_if(key, |_, slot| Arc::strong_count(slot) == 1 && slot.get().is_none());
        }
        made
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Error;

    #[test]
    fn a_failure_leaves_nothing_behind() {
        let once = Once::default();
        assert!(once.get_or_try_init(&0, || Err(Error::Cuda("no".into()))).is_err());
        assert!(once.slots.is_empty());
        assert_eq!(once.get_or_try_init(&0, || Ok(1)).unwrap(), 1);
        assert_eq!(once.get_or_try_init(&0, || Ok(2)).unwrap(), 1);
    }

    #[test]
    fn no_shard_is_locked_while_a_value_is_made() {
        let once = Once::default();
        let all_others = || (1..=4096).map(|key| once.get_or_try_init(&key, || Ok(1))).sum();
        assert_eq!(once.get_or_try_init(&0, all_others).unwrap(), 4096);
    }
}
