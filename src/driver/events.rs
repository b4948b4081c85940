//! Times work on a stream by the card's own clock.
#![allow(unsafe_code)]

use cudarc::driver::{result, sys};

use super::{Current, failed};
use crate::common::device::Stream;
use crate::{Error, Result};

type ElapsedTime = unsafe extern "C" fn(*mut f32, sys::CUevent, sys::CUevent) -> sys::CUresult;

/// Marks in the work of one stream.
pub struct Stopwatch<'a> {
    current: &'a Current,
    stream: Stream,
    marks: Vec<sys::CUevent>,
}

impl<'a> Stopwatch<'a> {
    /// Sets the first mark.
    ///
    /// # Safety
    /// `stream` must belong to the current context for as long as the stopwatch lives.
    pub unsafe fn start(current: &'a Current, stream: Stream) -> Result<Self> {
        let mut stopwatch = Self { current, stream, marks: Vec::new() };
        stopwatch.mark().map(|()| stopwatch)
    }

    /// Ends a lap behind the work that has been enqueued.
    pub fn mark(&mut self) -> Result<()> {
        let event = result::event::create(sys::CUevent_flags::CU_EVENT_DEFAULT).map_err(failed("create an event"))?;
        self.marks.push(event);
        // SAFETY: the event is new, and `start`'s caller vouches for the stream.
        unsafe { result::event::record(event, self.stream.0 as sys::CUstream) }.map_err(failed("record an event"))
    }

    /// Waits for the work, and gives each lap in milliseconds.
    pub fn laps(self) -> Result<Vec<f64>> {
        self.current.synchronize()?;
        // SAFETY: this is the function's signature. cudarc would call its successor, which came only with CUDA 12.8.
        let elapsed = unsafe { sys::culib().get::<ElapsedTime>(b"cuEventElapsedTime") };
        let elapsed = elapsed.map_err(|cause| Error::Unavailable(format!("the driver cannot time events: {cause}")))?;
        let lap = |pair: &[sys::CUevent]| {
            let mut ms = 0.0;
            // SAFETY: both events are ours, and the stream has passed them.
            unsafe { elapsed(&mut ms, pair[0], pair[1]) }.result().map(|()| ms.into()).map_err(failed("time an event"))
        };
        self.marks.windows(2).map(lap).collect()
    }
}

impl Drop for Stopwatch<'_> {
    fn drop(&mut self) {
        for &event in &self.marks {
            // SAFETY: the event is ours, and is not used again. A failure leaks it.
            let _ = unsafe { result::event::destroy(event) };
        }
    }
}
