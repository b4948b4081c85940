//! The few bytes that kernels need beside their tensors: tile counters, and the flag for bad offsets.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Mutex, PoisonError};

use super::DevicePtr;
use crate::call::bad_offsets;
use crate::driver::{Current, Device};
use crate::{Error, Result};

/// A counter has a sector of L2 to itself.
const COUNTER_BYTES: u64 = 32;
const POOL_BYTES: u64 = 1 << 15;

pub struct Scratch {
    /// The kernels' `Fault`: raised, group, start, end, rows.
    fault: &'static [AtomicU32; 5],
    zeros: DevicePtr,
    counters: Mutex<Counters>,
}

#[derive(Default)]
struct Counters {
    by_stream: HashMap<u64, DevicePtr>,
    unused: std::ops::Range<u64>,
}

impl Scratch {
    pub fn new(device: &Device) -> Result<Self> {
        let current = device.enter()?;
        Ok(Self { fault: current.allocate_mapped()?, zeros: current.allocate_zeroed(16)?, counters: Mutex::default() })
    }

    /// 16 bytes that stand in for empty tensors.
    pub fn zeros(&self) -> DevicePtr {
        self.zeros
    }

    pub fn fault(&self) -> DevicePtr {
        DevicePtr(self.fault.as_ptr() as u64)
    }

    /// Reports bad offsets that a kernel has met, once.
    pub fn take_fault(&self) -> Result<()> {
        let [raised, details @ ..] = self.fault;
        if raised.load(Ordering::Relaxed) == 0 || raised.swap(0, Ordering::Acquire) == 0 {
            return Ok(());
        }
        let [group, start, end, rows] = details.each_ref().map(|word| word.load(Ordering::Relaxed));
        let cause = bad_offsets(group as usize, start.cast_signed().into(), end.cast_signed().into(), rows as usize);
        Err(Error::Argument(format!("in an earlier call on the GPU, whose outputs are not valid, {cause}")))
    }

    /// A counter that is 0 when the stream gets here, and that no launch on another stream uses. `id` is what
    /// [`Current::identify`] says of the stream.
    ///
    /// Each kernel leaves its counter at 0, so one serves a stream for good. A graph can be replayed on any stream,
    /// so a captured run gets its own.
    pub fn counter(&self, current: &Current, id: Option<u64>) -> Result<DevicePtr> {
        let mut counters = self.counters.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(&counter) = id.and_then(|id| counters.by_stream.get(&id)) {
            return Ok(counter);
        }
        if counters.unused.is_empty() {
            let DevicePtr(pool) = current.allocate_zeroed(POOL_BYTES as usize)?;
            counters.unused = pool..pool + POOL_BYTES;
        }
        let counter = DevicePtr(counters.unused.start);
        counters.unused.start += COUNTER_BYTES;
        counters.by_stream.extend(id.map(|id| (id, counter)));
        Ok(counter)
    }
}
