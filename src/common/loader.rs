//! Loads NVIDIA's libraries, and makes cudarc call the very files that we chose.
//!
//! cudarc cannot be given a file. It asks the dynamic loader for the bare name, such as `libcuda.so`, which may lead to
//! a toolkit's stub or to another version. But the loader looks among the loaded libraries before it searches folders.
//! So we first load an alias: an empty library that has the bare name as its SONAME, and the chosen file as its one
//! dependency. Symbols that cudarc looks up in the alias come from that file.
#![allow(unsafe_code)]

use std::error::Error;
use std::ffi::{CStr, OsStr, c_void};
use std::fs::File;
use std::io::Write;
use std::mem::{MaybeUninit, forget};
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use libloading::os::unix::{Library, RTLD_LAZY};
use rustix::fs::{MemfdFlags, memfd_create};

/// One of NVIDIA's libraries, loaded. Errors are in the loader's own words.
#[derive(Debug)]
pub struct Loaded {
    library: Library,
    /// A path, or a name for the loader to search for.
    name: PathBuf,
}

impl Loaded {
    pub fn open(name: impl Into<PathBuf>) -> Result<Self, String> {
        Self::with(name.into(), RTLD_LAZY)
    }

    /// The library of this name, if the process has loaded it already.
    pub fn existing(name: &str) -> Option<Self> {
        Self::with(name.into(), RTLD_LAZY | libc::RTLD_NOLOAD).ok()
    }

    fn with(name: PathBuf, flags: i32) -> Result<Self, String> {
        // SAFETY: loading runs the library's initialisers. It is NVIDIA's by its name or on the user's word, or an alias.
        let library = unsafe { Library::open(Some(&name), flags) };
        let library = library.map_err(|error| error.source().map_or_else(|| error.to_string(), ToString::to_string))?;
        Ok(Self { library, name })
    }

    pub fn address(&self, symbol: &str) -> Option<*const c_void> {
        // SAFETY: the symbol is only looked up.
        unsafe { self.library.get::<*const c_void>(symbol) }.ok().map(|symbol| *symbol)
    }

    /// The file that defines `symbol`, with links resolved.
    pub fn file_of(&self, symbol: &str) -> Option<PathBuf> {
        let (address, mut info) = (self.address(symbol)?, MaybeUninit::uninit());
        // SAFETY: a `dladdr` that succeeds fills `info`, whose name lives as long as the library.
        let name = unsafe {
            (libc::dladdr(address, info.as_mut_ptr()) != 0).then(|| CStr::from_ptr(info.assume_init().dli_fname))?
        };
        Path::new(OsStr::from_bytes(name.to_bytes())).canonicalize().ok()
    }

    /// Makes this the library that cudarc knows as `stem`, such as `cuda`, for the life of the process. `symbol` is any
    /// that it defines.
    pub fn give_to_cudarc(self, stem: &str, symbol: &str) -> Result<(), String> {
        let bare = cudarc::get_lib_name_candidates(stem).swap_remove(0);
        let write = || -> std::io::Result<(PathBuf, File)> {
            let mut file = File::from(memfd_create(&bare, MemfdFlags::CLOEXEC)?);
            file.write_all(&alias(bare.as_bytes(), self.name.as_os_str().as_bytes()))?;
            // A debugger opens each library by its path, and would take `self` to mean itself.
            Ok((Path::new("/proc/self").canonicalize()?.join(format!("fd/{}", file.as_raw_fd())), file))
        };
        let (path, file) = write().map_err(|cause| format!("cannot make an alias for it in /proc: {cause}"))?;
        let alias = Self::open(path)?;
        if Self::open(&bare)?.address(symbol) != self.address(symbol) {
            return Err(format!("this process has already loaded another file as {bare}"));
        }
        // The loader knows the alias by its descriptor's number, so no other file may get that number.
        forget((alias, file));
        Ok(())
    }
}

/// A 64-bit, little-endian ELF shared object with no code and no symbols, called `soname`, which depends on `needed`.
fn alias(soname: &[u8], needed: &[u8]) -> Vec<u8> {
    #[cfg(target_arch = "x86_64")]
    const MACHINE: u64 = libc::EM_X86_64 as u64;
    #[cfg(target_arch = "aarch64")]
    const MACHINE: u64 = libc::EM_AARCH64 as u64;
    // Where each part starts. The file is mapped whole at address 0, so these are addresses too.
    const SEGMENTS: u64 = 64;
    const DYNAMIC: u64 = SEGMENTS + 3 * 56;
    const HASH: u64 = DYNAMIC + 8 * 16;
    const SYMBOLS: u64 = HASH + 16;
    const STRINGS: u64 = SYMBOLS + 24;

    let strings = [b"\0", soname, b"\0", needed, b"\0"].concat();
    let segment = |kind: u32, start: u64, bytes: u64, alignment: u64| {
        [u64::from(kind) | u64::from(libc::PF_R | libc::PF_W) << 32, start, start, start, bytes, bytes, alignment]
    };
    let parts: [&[u64]; 15] = [
        &[u64::from_le_bytes(*b"\x7fELF\x02\x01\x01\0"), 0],  // e_ident
        &[u64::from(libc::ET_DYN) | MACHINE << 16 | 1 << 32], // e_type, e_machine, e_version
        &[0, SEGMENTS, 0],                                    // e_entry, e_phoff, e_shoff
        &[64 << 32 | 56 << 48, 3],                            // e_ehsize, e_phentsize; e_phnum
        &segment(libc::PT_LOAD, 0, STRINGS + strings.len() as u64, 1 << 16),
        &segment(libc::PT_DYNAMIC, DYNAMIC, HASH - DYNAMIC, 8),
        &segment(libc::PT_GNU_STACK, 0, 0, 16), // without it, the loader would make the stacks executable
        &[14, 1],                               // DT_SONAME
        &[1, 2 + soname.len() as u64],          // DT_NEEDED
        &[4, HASH],                             // DT_HASH
        &[5, STRINGS, 10, strings.len() as u64], // DT_STRTAB, DT_STRSZ
        &[6, SYMBOLS, 11, 24],                  // DT_SYMTAB, DT_SYMENT
        &[0, 0],                                // DT_NULL
        &[1 | 1 << 32, 0],                      // the hash table: one empty bucket, and one chain
        &[0; 3],                                // the null symbol
    ];
    parts.concat().into_iter().flat_map(u64::to_le_bytes).chain(strings).collect()
}
