//! The calls into the CUDA driver, through cudarc.
//!
//! They use its `result` and `sys` layers. The safe layer makes its own context current and leaves it so, which a
//! library inside someone else's process must not do.
#![allow(unsafe_code)]

pub mod events;

use std::ffi::{CString, c_void};
use std::ptr::null_mut;

use cudarc::driver::sys::{
    self, CUdevice_attribute as Attribute, CUlaunchAttributeID as Launch, CUstreamCaptureMode as CaptureMode,
};
use cudarc::driver::{DriverError, result};
use once_cell::sync::OnceCell;

use crate::common::device::{DevicePtr, Stream};
use crate::common::error::refuse;
use crate::common::loader::Loaded;
use crate::{Arch, Error, Result};

impl Stream {
    fn raw(self) -> sys::CUstream {
        self.0 as sys::CUstream
    }
}

/// Loads the driver for cudarc, which would panic on a missing library or function.
fn load_driver() -> Result<()> {
    /// The newest of the driver's functions that we call.
    const NEWEST: [&str; 2] = ["cuTensorMapEncodeTiled", "cuStreamGetId"];
    static LOADED: OnceCell<()> = OnceCell::new();
    let load = || {
        // Every driver has this name. `libcuda.so` may be absent, or a toolkit's stub.
        let Ok(driver) = Loaded::open("libcuda.so.1") else {
            refuse!(Unavailable, "no NVIDIA driver was found (libcuda.so.1); install one for CUDA 12 or newer");
        };
        if NEWEST.iter().any(|symbol| driver.address(symbol).is_none()) {
            refuse!(Unavailable, "the NVIDIA driver is too old; install one for CUDA 12 or newer");
        }
        driver.give_to_cudarc("cuda", "cuInit").or_else(|why| refuse!(Unavailable, "cannot use libcuda.so.1: {why}"))
    };
    LOADED.get_or_try_init(load).copied()
}

pub fn failed(action: &'static str) -> impl Fn(DriverError) -> Error {
    move |error| {
        let text = error.error_string().map_or("unknown error".into(), |text| text.to_string_lossy());
        Error::Cuda(format!("CUDA could not {action}: {text} ({:?})", error.0))
    }
}

#[derive(Clone)]
pub struct Device {
    /// The primary context. It is retained and never released, so the handle stays valid.
    context: usize,
    pub name: String,
    pub sms: u32,
    pub arch: Arch,
    /// The major and minor version of CUDA that its driver is for.
    pub driver_version: (u32, u32),
}

impl Device {
    pub fn open(ordinal: usize) -> Result<Self> {
        load_driver()?;
        let count = result::init().and_then(|()| result::device::get_count());
        let count = count.map_err(|error| Error::Unavailable(failed("find a GPU")(error).to_string()))?;
        if ordinal >= count as usize {
            refuse!(Unavailable, "there is no GPU {ordinal}; CUDA sees {count}");
        }
        let opening = failed("open the GPU");
        let device = result::device::get(ordinal as i32).map_err(&opening)?;
        // SAFETY: `device` has just come from the driver.
        let attribute = |which| unsafe { result::device::get_attribute(device, which) }.map_err(&opening);
        let name = result::device::get_name(device).map_err(&opening)?;
        let major = attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
        let minor = attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
        let Some(arch) = Arch::of(major, minor) else {
            refuse!(Unavailable, "GPU {ordinal} ({name}) is sm_{major}{minor}; grouptile needs sm_80 or newer");
        };
        if let Arch::Other(_) = arch {
            let has = attribute(Attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)? as u32;
            let needs = arch.shared_bytes(1);
            if has < needs {
                refuse!(Unavailable, "GPU {ordinal} ({name}) gives a block {has} bytes of shared memory, not {needs}");
            }
        }
        // SAFETY: as above.
        let context = unsafe { result::primary_ctx::retain(device) }.map_err(&opening)? as usize;
        let (sms, mut version) = (attribute(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)? as u32, 0);
        // SAFETY: the pointer is to a live integer.
        unsafe { sys::cuDriverGetVersion(&mut version) }.result().map_err(&opening)?;
        Ok(Self { context, name, sms, arch, driver_version: (version as u32 / 1000, version as u32 % 1000 / 10) })
    }

    /// Whether its driver can capture a programmatic dependent launch in a graph.
    pub fn captures_pdl(&self) -> bool {
        self.driver_version >= (12, 3)
    }

    /// Makes the device's context current until the guard is dropped.
    pub fn enter(&self) -> Result<Current> {
        // SAFETY: the context is retained for good.
        unsafe { sys::cuCtxPushCurrent_v2(self.context as sys::CUcontext) }
            .result()
            .map_err(failed("enter the context"))?;
        Ok(Current { _not_send: std::marker::PhantomData })
    }
}

/// Proof that a device's context is current on this thread.
pub struct Current {
    _not_send: std::marker::PhantomData<*const ()>,
}

impl Drop for Current {
    fn drop(&mut self) {
        // SAFETY: this pops what `enter` pushed, on the same thread.
        unsafe { sys::cuCtxPopCurrent_v2(&mut null_mut()) };
    }
}

/// A loaded kernel. Its module is never unloaded, as a CUDA graph may refer to it.
#[derive(Clone, Copy)]
pub struct Function {
    handle: usize,
    threads: u32,
    shared_bytes: u32,
}

/// The blocks of a launch.
#[derive(Clone, Copy, Default)]
pub struct Grid {
    pub blocks: usize,
    /// The blocks in a cluster, if the kernel uses clusters.
    pub cluster: Option<u32>,
    /// Programmatic dependent launch: the kernel may start while the one before it finishes, and calls `griddep_wait`.
    pub pdl: bool,
}

/// A `CUtensorMap`.
pub struct TensorMap {
    encoded: sys::CUtensorMap,
    /// The bits of its second word that the driver sets wrongly.
    wrong_bits: u64,
}

impl TensorMap {
    /// Says that the tensor's allocation may end after so many bytes.
    ///
    /// On Blackwell, bit 85 of a map promises at least 128 KiB. If there are fewer, a copy that goes out of bounds may
    /// fault. Some drivers set the bit for small tensors (the release notes of 595.71.05 have this remedy), and none can
    /// tell the size of a tensor whose extents reach past its end.
    pub fn allocated(self, bytes: usize, arch: Arch) -> Self {
        let is_too_small = matches!(arch, Arch::Sm100 | Arch::Sm103) && bytes < 128 << 10;
        Self { wrong_bits: u64::from(is_too_small) << (85 - 64), ..self }
    }
}

impl Current {
    /// Runs calls that a stream capture would otherwise forbid, and that do not touch the captured stream.
    fn despite_capture<T>(&self, action: &'static str, calls: impl FnOnce() -> Result<T, DriverError>) -> Result<T> {
        let mut mode = CaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: this swaps the thread's mode with a local variable.
        let mut exchange = || unsafe { sys::cuThreadExchangeStreamCaptureMode(&mut mode) }.result();
        exchange().map_err(failed(action))?;
        let outcome = calls();
        exchange().and(outcome).map_err(failed(action))
    }

    pub fn load(&self, cubin: &[u8], entry: &str, threads: u32, shared_bytes: u32) -> Result<Function> {
        let name = CString::new(entry).expect("an identifier has no NUL");
        let limit = sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
        // SAFETY: the cubin is whole, as it comes from NVRTC or has passed the cache's checksum.
        self.despite_capture("load a kernel", || unsafe {
            let function = result::module::get_function(result::module::load_data(cubin.as_ptr().cast())?, name)?;
            result::function::set_function_attribute(function, limit, shared_bytes as i32)?;
            Ok(Function { handle: function as usize, threads, shared_bytes })
        })
    }

    /// Each of the kernel's parameters starts at one of the `starts` in `bytes`.
    ///
    /// # Safety
    /// The parameters must be those that the kernel declares, and the memory that they name must stay valid until it
    /// has run. `stream` must belong to this context.
    pub unsafe fn launch(
        &self,
        function: Function,
        grid: Grid,
        stream: Stream,
        bytes: &[u8],
        starts: &[usize],
    ) -> Result<()> {
        let Ok(blocks @ ..=0x7fff_ffff) = u32::try_from(grid.blocks) else {
            refuse!(Argument, "the problem needs {} blocks, more than CUDA can launch", grid.blocks);
        };
        let mut pointers: Vec<_> =
            starts.iter().map(|&start| bytes[start..].as_ptr().cast_mut().cast::<c_void>()).collect();
        let attribute = |id, words: [u32; 3]| {
            let mut pad = [0; 64];
            pad.iter_mut().zip(words.iter().flat_map(|word| word.to_ne_bytes())).for_each(|(to, byte)| *to = byte as _);
            sys::CUlaunchAttribute { id, pad: [0; 4], value: sys::CUlaunchAttributeValue { pad } }
        };
        let clustered =
            grid.cluster.map(|blocks| attribute(Launch::CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, [blocks, 1, 1]));
        let dependent =
            grid.pdl.then(|| attribute(Launch::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION, [1, 0, 0]));
        let mut attributes: Vec<_> = clustered.into_iter().chain(dependent).collect();
        let config = sys::CUlaunchConfig {
            gridDimX: blocks,
            gridDimY: 1,
            gridDimZ: 1,
            blockDimX: function.threads,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: function.shared_bytes,
            hStream: stream.raw(),
            attrs: attributes.as_mut_ptr(),
            numAttrs: attributes.len() as u32,
        };
        // SAFETY: the caller vouches for the parameters, which the driver only copies.
        unsafe { sys::cuLaunchKernelEx(&config, function.handle as _, pointers.as_mut_ptr(), null_mut()) }
            .result()
            .map_err(failed("launch a kernel"))
    }

    /// # Safety
    /// `words` words from `to` on must stay valid until the stream has written them.
    pub unsafe fn fill(&self, to: DevicePtr, word: u32, words: usize, stream: Stream) -> Result<()> {
        // SAFETY: the caller vouches for the memory.
        unsafe { sys::cuMemsetD32Async(to.0, word, words, stream.raw()) }.result().map_err(failed("clear memory"))
    }

    /// A number that no other stream of the process ever has. `None` while the stream is being captured.
    ///
    /// # Safety
    /// `stream` must belong to this context.
    pub unsafe fn identify(&self, stream: Stream) -> Result<Option<u64>> {
        let mut id = 0;
        // SAFETY: the caller vouches for the stream.
        let outcome = unsafe {
            result::stream::is_capturing(stream.raw()).and_then(|status| match status {
                sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE => {
                    sys::cuStreamGetId(stream.raw(), &mut id).result().map(|()| Some(id))
                }
                _ => Ok(None),
            })
        };
        outcome.map_err(failed("query the stream"))
    }

    /// Device memory that is never freed.
    pub fn allocate(&self, bytes: usize) -> Result<DevicePtr> {
        // SAFETY: the memory is only handed out as an address.
        self.despite_capture("allocate memory", || unsafe { result::malloc_sync(bytes.max(1)) }).map(DevicePtr)
    }

    /// The same, and zeroed before this returns. No stream of the caller's is touched, as one may be capturing.
    pub fn allocate_zeroed(&self, bytes: usize) -> Result<DevicePtr> {
        let memory = self.allocate(bytes)?;
        // SAFETY: the memory is new and has so many bytes, and the stream is ours alone.
        self.despite_capture("clear memory", || unsafe {
            let stream = result::stream::create(result::stream::StreamKind::NonBlocking)?;
            result::memset_d8_async(memory.0, 0, bytes, stream)?;
            result::stream::synchronize(stream)?;
            result::stream::destroy(stream).map(|()| memory)
        })
    }

    /// Zeroed host memory that is never freed, and that kernels reach at the same address.
    pub fn allocate_mapped<const WORDS: usize>(&self) -> Result<&'static [std::sync::atomic::AtomicU32; WORDS]> {
        // SAFETY: the block is page-aligned, large enough, zeroed before use, and lives for ever.
        self.despite_capture("allocate host memory", || unsafe {
            let block = result::malloc_host(4 * WORDS, sys::CU_MEMHOSTALLOC_DEVICEMAP | sys::CU_MEMHOSTALLOC_PORTABLE)?;
            block.write_bytes(0, 4 * WORDS);
            Ok(&*block.cast())
        })
    }

    pub fn synchronize(&self) -> Result<()> {
        result::ctx::synchronize().map_err(failed("finish its work"))
    }

    /// A tensor map whose box is swizzled over its whole innermost extent, if that is 64 or 128 bytes. Dimensions
    /// run innermost first, and `strides` are the bytes between neighbours in all but the first.
    pub fn tensor_map(
        &self,
        base: DevicePtr,
        size: usize,
        extents: &[u64],
        strides: &[u64],
        tile: &[u32],
    ) -> Result<TensorMap> {
        use sys::{CUtensorMapDataType as Type, CUtensorMapSwizzle as Swizzle};
        assert!(extents.len() <= 5 && strides.len() + 1 == extents.len() && tile.len() == extents.len());
        let mut map = sys::CUtensorMap { opaque: [0; 16] };
        // SAFETY: the driver reads as many elements as the slices have, and does not touch `base`.
        let status = unsafe {
            sys::cuTensorMapEncodeTiled(
                &mut map,
                match size {
                    1 => Type::CU_TENSOR_MAP_DATA_TYPE_UINT8,
                    2 => Type::CU_TENSOR_MAP_DATA_TYPE_UINT16,
                    _ => Type::CU_TENSOR_MAP_DATA_TYPE_UINT32,
                },
                extents.len() as u32,
                base.0 as *mut c_void,
                extents.as_ptr(),
                strides.as_ptr(),
                tile.as_ptr(),
                [1; 5].as_ptr(),
                sys::CUtensorMapInterleave::CU_TENSOR_MAP_INTERLEAVE_NONE,
                match tile[0] as usize * size {
                    32 => Swizzle::CU_TENSOR_MAP_SWIZZLE_NONE,
                    64 => Swizzle::CU_TENSOR_MAP_SWIZZLE_64B,
                    _ => Swizzle::CU_TENSOR_MAP_SWIZZLE_128B,
                },
                sys::CUtensorMapL2promotion::CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                sys::CUtensorMapFloatOOBfill::CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
            )
        };
        status.result().map(|()| TensorMap { encoded: map, wrong_bits: 0 }).map_err(failed("encode a tensor map"))
    }

    /// The bytes of the same map for a tensor that starts at `base`.
    pub fn readdressed(&self, map: &TensorMap, base: DevicePtr) -> Result<[[u8; 8]; 16]> {
        let TensorMap { encoded: mut map, wrong_bits } = *map;
        // SAFETY: the map is one that the driver has encoded, and `base` is not touched.
        let status = unsafe { sys::cuTensorMapReplaceAddress(&mut map, base.0 as *mut c_void) };
        map.opaque[1] &= !wrong_bits;
        status.result().map(|()| map.opaque.map(u64::to_le_bytes)).map_err(failed("give a tensor map its address"))
    }
}

/// Device memory that is freed when it is dropped.
pub struct Buffer {
    device: Device,
    address: DevicePtr,
    bytes: usize,
}

impl Buffer {
    pub(crate) fn new(device: &Device, bytes: usize) -> Result<Self> {
        Ok(Self { address: device.enter()?.allocate(bytes)?, device: device.clone(), bytes })
    }

    /// Where it starts.
    pub fn address(&self) -> DevicePtr {
        self.address
    }

    /// Copies `bytes` to its start, in order with the default stream.
    pub fn write(&mut self, bytes: &[u8]) -> Result<()> {
        if bytes.len() > self.bytes {
            refuse!(Argument, "{} bytes do not fit in a buffer of {}", bytes.len(), self.bytes);
        }
        let _current = self.device.enter()?;
        // SAFETY: the buffer is ours, and large enough.
        unsafe { result::memcpy_htod_sync(self.address.0, bytes) }.map_err(failed("copy to the GPU"))
    }

    /// Sets each of its bytes, in order with the default stream.
    pub(crate) fn fill(&mut self, byte: u8) -> Result<()> {
        let _current = self.device.enter()?;
        // SAFETY: the buffer is ours, and has so many bytes.
        unsafe { result::memset_d8_async(self.address.0, byte, self.bytes, null_mut()) }.map_err(failed("fill memory"))
    }

    /// Copies it to the host, once the default stream has finished with it.
    pub fn read(&self) -> Result<Vec<u8>> {
        let (_current, mut bytes) = (self.device.enter()?, vec![0; self.bytes]);
        // SAFETY: both sides have `self.bytes` bytes.
        unsafe { result::memcpy_dtoh_sync(&mut bytes, self.address.0) }.map_err(failed("copy from the GPU"))?;
        Ok(bytes)
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        if let Ok(_current) = self.device.enter() {
            // SAFETY: the buffer is ours, and the driver waits for work that still uses it. A failure leaks it.
            let _ = unsafe { result::free_sync(self.address.0) };
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_small_tensors_on_blackwell_lose_bit_85() {
        let wrong_bits = |(bytes, arch)| {
            TensorMap { encoded: sys::CUtensorMap { opaque: [0; 16] }, wrong_bits: 0 }.allocated(bytes, arch).wrong_bits
        };
        let cases = [(131_071, Arch::Sm100), (0, Arch::Sm103), (131_072, Arch::Sm100), (0, Arch::Sm90)];
        assert_eq!(cases.map(wrong_bits), [1 << 21, 1 << 21, 0, 0]);
    }
}
