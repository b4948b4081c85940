//! Loads NVRTC, and calls it through cudarc.

#![allow(unsafe_code)]

use std::ffi::{CStr, CString, c_char};
use std::path::{Path, PathBuf};

use cudarc::nvrtc::result::{self, NvrtcError};
use cudarc::nvrtc::sys::{self, nvrtcProgram as Program, nvrtcResult as Status};
use once_cell::sync::OnceCell;

use super::config::SearchConfig;
use super::search;
use crate::common::error::refuse;
use crate::common::loader::Loaded;
use crate::{Arch, Error, Result};

/// Every option but the target. Without `--fmad=false`, a sum's bits would depend on what else the kernel stores.
pub(super) const OPTIONS: &[&str] = &["-std=c++17", "--fmad=false", "--ptxas-options=-v"];

/// Turns off NVRTC's own cache, whose hits come without ptxas's report. It changes no code, so it is not in the key.
const NO_CACHE: &str = "--no-cache";

/// A function that is new in 12.0, the first version with sm_90a. It shows the version before cudarc has the library.
const SINCE_12: &str = "nvrtcGetLTOIR";

const INSTALL: &str = "run `pip install nvidia-cuda-nvrtc` (`nvidia-cuda-nvrtc-cu12` for a CUDA 12 driver), \
                       or set GROUPTILE_NVRTC to the path of a libnvrtc.so";

/// NVIDIA's run-time compiler, loaded for the life of the process.
#[derive(Debug)]
pub struct Nvrtc {
    path: PathBuf,
    version: (u32, u32),
    _builtins: Option<Loaded>,
}

/// What one run of the compiler gave.
struct Attempt {
    status: Status,
    log: String,
    cubin: Vec<u8>,
}

impl Nvrtc {
    /// Finds and loads NVRTC on the first call that succeeds. `docs/cache.md` gives the order of the search.
    pub fn get() -> Result<&'static Self> {
        static FOUND: OnceCell<Nvrtc> = OnceCell::new();
        FOUND.get_or_try_init(|| Self::find(&SearchConfig::read()))
    }

    /// The major and minor version.
    pub fn version(&self) -> (u32, u32) {
        self.version
    }

    /// The library's file.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Fails if this version cannot compile for `arch`.
    pub fn check_target(&self, arch: Arch) -> Result<()> {
        let mut count = 0;
        // SAFETY: the list has the length that NVRTC asks for.
        let targets = unsafe {
            sys::nvrtcGetNumSupportedArchs(&mut count);
            let mut targets = vec![0; count as usize];
            sys::nvrtcGetSupportedArchs(targets.as_mut_ptr());
            targets
        };
        if !targets.iter().any(|&target| target as u32 == arch.number()) {
            refuse!(
                Unavailable,
                "{self} cannot compile for {arch}; install a version that can, as with `pip install --upgrade \
                 --target DIR nvidia-cuda-nvrtc`, and set GROUPTILE_NVRTC to the libnvrtc.so.* in DIR"
            );
        }
        Ok(())
    }

    fn find(config: &SearchConfig) -> Result<Self> {
        if let Some(named) = &config.named {
            let found =
                std::path::absolute(named).map_err(|cause| cause.to_string()).and_then(|path| Self::open(&path));
            let named = named.display();
            return found.map_err(|why| {
                Error::Unavailable(format!("GROUPTILE_NVRTC names {named}, which cannot be used: {why}; {INSTALL}"))
            });
        }
        let mut rejected = String::new();
        for path in search::candidates(config) {
            match Self::open(&path) {
                Ok(found) => return Ok(found),
                // A bare name that the loader does not know is no news.
                Err(why) if path.is_relative() && why.contains("cannot open") => {}
                Err(why) => rejected += &format!("\n  {} cannot be used: {why}", path.display()),
            }
        }
        refuse!(Unavailable, "NVRTC 12.0 or newer was not found; {INSTALL}{rejected}")
    }

    fn open(name: &Path) -> Result<Self, String> {
        let library = Loaded::open(name)?;
        let file = library.file_of(SINCE_12).ok_or("it is not NVRTC 12.0 or newer")?;
        library.give_to_cudarc("nvrtc", SINCE_12)?;
        let (mut major, mut minor) = (0, 0);
        // SAFETY: both pointers are to live integers.
        unsafe { sys::nvrtcVersion(&mut major, &mut minor) };
        // NVRTC opens its builtins by bare name, which in a wheel works only if they are loaded already.
        let _builtins = Loaded::open(file.with_file_name(format!("libnvrtc-builtins.so.{major}.{minor}"))).ok();
        let path = if name.is_absolute() { name.to_owned() } else { file };
        Ok(Self { path, version: (major as u32, minor as u32), _builtins })
    }

    /// The cubin and the log.
    pub(super) fn compile(&self, cuda: &str, arch: Arch) -> Result<(Vec<u8>, String)> {
        self.check_target(arch)?;
        let Ok(text) = CString::new(cuda) else { refuse!(Cuda, "CUDA text holds a NUL byte") };
        let target = format!("--gpu-architecture={arch}");
        let mut attempt = self.attempt(&text, &[OPTIONS, &[&target, NO_CACHE]].concat())?;
        if attempt.status == Status::NVRTC_ERROR_INVALID_OPTION && attempt.log.contains(NO_CACHE) {
            attempt = self.attempt(&text, &[OPTIONS, &[&target]].concat())?;
        }
        let ((major, minor), log) = (self.version, attempt.log.trim_end());
        match attempt.status {
            Status::NVRTC_SUCCESS if !attempt.cubin.is_empty() => Ok((attempt.cubin, attempt.log)),
            Status::NVRTC_ERROR_BUILTIN_OPERATION_FAILURE => {
                refuse!(Unavailable, "{self} needs libnvrtc-builtins.so.{major}.{minor} beside it; {INSTALL}\n{log}")
            }
            status => refuse!(Cuda, "NVRTC {major}.{minor} failed with status {}:\n{log}", status as u32),
        }
    }

    fn attempt(&self, text: &CStr, options: &[&str]) -> Result<Attempt> {
        let program = result::create_program(text, Some(c"kernel.cu"))
            .map_err(|NvrtcError(status)| Error::Cuda(format!("NVRTC could not create a program: {status:?}")))?;
        // SAFETY: `program` is live until it is destroyed here, and each output is read with its own size.
        unsafe {
            let status =
                result::compile_program(program, options).map_or_else(|error| error.0, |()| Status::NVRTC_SUCCESS);
            let log = read(program, sys::nvrtcGetProgramLogSize, sys::nvrtcGetProgramLog);
            let cubin = read(program, sys::nvrtcGetCUBINSize, sys::nvrtcGetCUBIN);
            sys::nvrtcDestroyProgram(&mut { program });
            Ok(Attempt { status, log: String::from_utf8_lossy(&log).trim_end_matches('\0').to_owned(), cubin })
        }
    }
}

impl std::fmt::Display for Nvrtc {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "NVRTC {}.{} ({})", self.version.0, self.version.1, self.path.display())
    }
}

type Getter<T> = unsafe fn(Program, *mut T) -> Status;

/// One of a program's outputs, or nothing. `program` must be live, and `size` must give what `get` writes.
unsafe fn read(program: Program, size: Getter<usize>, get: Getter<c_char>) -> Vec<u8> {
    let mut length = 0;
    // SAFETY: the caller vouches for the program and for the length of the buffer.
    unsafe {
        if size(program, &mut length) != Status::NVRTC_SUCCESS || length == 0 {
            return Vec::new();
        }
        let mut bytes = vec![0u8; length];
        get(program, bytes.as_mut_ptr().cast()).result().map_or(Vec::new(), |()| bytes)
    }
}
