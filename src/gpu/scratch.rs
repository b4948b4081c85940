//! The few bytes that kernels need beside their tensors: tile counters, and the flag for bad offsets.
#![allow(unsafe_code)]

use std::collections::HashMap;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Mutex, PoisonError};

use super::{DevicePtr, Stream};
use crate::call::bad_offsets;
use crate::driver::{Current, Device};
use crate::{Error, Result};

/// A counter has a sector of L2 to itself.
const COUNTER_BYTES: u64 = 32;
const POOL_BYTES: u64 = 1 << 15;

pub struct Scratch {
    /// The kernels' `Fault`: raised, group, start, end, rows.
    fault: &'static [AtomicU32; 5],
    counters: Mutex<Counters>,
}

#[derive(Default)]
struct Counters {
    by_stream: HashMap<u64, DevicePtr>,
    unused: std::ops::Range<u64>,
}

impl Scratch {
    pub fn new(device: &Device) -> Result<Self> {
        Ok(Self { fault: device.enter()?.allocate_mapped()?, counters: Mutex::default() })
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

    /// A counter that is 0 when the stream gets here, and that no launch on another stream uses. The 16 bytes after
    /// it are always 0, and stand in for empty tensors.
    ///
    /// Each kernel leaves its counter at 0, so one serves a stream for good. A graph can be replayed on any stream,
    /// so a captured launch gets its own.
    ///
    /// # Safety
    /// `stream` must belong to the current context, and `id` must be what [`Current::identify`] says of it.
    pub unsafe fn counter(&self, current: &Current, stream: Stream, id: Option<u64>) -> Result<DevicePtr> {
        let mut counters = self.counters.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(&counter) = id.and_then(|id| counters.by_stream.get(&id)) {
            return Ok(counter);
        }
        if counters.unused.is_empty() {
            let DevicePtr(pool) = current.allocate(POOL_BYTES as usize)?;
            counters.unused = pool..pool + POOL_BYTES;
        }
        let counter = DevicePtr(counters.unused.start);
        counters.unused.start += COUNTER_BYTES;
        // SAFETY: the pool is never freed, and nothing else has this part of it.
        unsafe { current.fill(counter, 0, COUNTER_BYTES as usize / 4, stream) }?;
        counters.by_stream.extend(id.map(|id| (id, counter)));
        Ok(counter)
    }
}
