//! The disk cache of what NVRTC has compiled.

use std::fs;
use std::io::Write;
use std::path::PathBuf;

use sha2::{Digest, Sha256};
use tilefold_core::{Error, Problem, Result, Stage};

use crate::Gpu;
use crate::nvrtc::Nvrtc;
use crate::source::{FILES, Key};

/// Compiles kernels, and keeps them on disk.
///
/// An entry is named by a hash of everything that went into it, written by an atomic rename and checked when read. So
/// processes can share a cache, and a damaged entry is compiled again. A cache that cannot be written only costs time.
#[derive(Clone, Debug)]
pub struct Compiler {
    directory: Option<PathBuf>,
}

impl Default for Compiler {
    /// Caches in `TILEFOLD_CACHE_DIR`, or else in `tilefold` under the user's cache folder.
    fn default() -> Self {
        let chosen = std::env::var_os("TILEFOLD_CACHE_DIR").filter(|path| !path.is_empty()).map(PathBuf::from);
        Compiler { directory: chosen.or_else(|| Some(dirs::cache_dir()?.join("tilefold"))) }
    }
}

impl Compiler {
    /// Caches in `directory`.
    pub fn in_directory(directory: impl Into<PathBuf>) -> Self {
        Compiler { directory: Some(directory.into()) }
    }

    /// Where the cache is.
    pub fn directory(&self) -> Option<&std::path::Path> {
        self.directory.as_deref()
    }

    /// Fails, saying what to install, if NVRTC cannot be loaded.
    pub fn require_nvrtc() -> Result<()> {
        Nvrtc::get().map(drop)
    }

    /// Has this process compile with the NVRTC at `path`, and not with the first on the library path. It comes too late
    /// once NVRTC has been used.
    ///
    /// # Safety
    /// The file must be NVRTC.
    pub unsafe fn load_nvrtc(path: &std::path::Path) -> Result<()> {
        // SAFETY: the caller vouches for the file.
        unsafe { Nvrtc::load(path.as_os_str()) }.map(drop)
    }

    /// Puts every kernel that a problem needs on `gpu` into the cache, and returns their files. It needs no GPU.
    pub fn precompile(&self, gpu: &Gpu, problem: &Problem) -> Result<Vec<PathBuf>> {
        let directory =
            self.directory.as_ref().ok_or_else(|| Error::Unavailable("set TILEFOLD_CACHE_DIR to a folder".into()))?;
        let store = |key: Key| {
            let (source, name) = identify(&key, gpu.architecture);
            if self.read(&name).is_none() {
                let failed = |error| Error::Unavailable(format!("cannot write to {}: {error}", directory.display()));
                self.write(&name, &compile(&source, gpu.architecture)?).map_err(failed)?;
            }
            Ok(directory.join(name))
        };
        gpu.program(problem)?.stage(Stage::All).iter().map(Key::of).map(store).collect()
    }

    pub(crate) fn cubin(&self, key: &Key, architecture: u32) -> Result<Vec<u8>> {
        let (source, name) = identify(key, architecture);
        if let Some(cubin) = self.read(&name) {
            return Ok(cubin);
        }
        let cubin = compile(&source, architecture)?;
        self.write(&name, &cubin).ok();
        Ok(cubin)
    }

    /// An entry is the cubin, then its SHA-256.
    fn read(&self, name: &str) -> Option<Vec<u8>> {
        let mut cubin = fs::read(self.directory.as_ref()?.join(name)).ok()?;
        let digest = cubin.split_off(cubin.len().checked_sub(Sha256::output_size())?);
        (Sha256::digest(&cubin)[..] == digest[..]).then_some(cubin)
    }

    fn write(&self, name: &str, cubin: &[u8]) -> std::io::Result<()> {
        let Some(directory) = &self.directory else { return Ok(()) };
        fs::create_dir_all(directory)?;
        // Made like any other file, so that a cache filled by one user can be read by another.
        let mut file = tempfile::Builder::new().make_in(directory, |path| fs::File::create_new(path))?;
        file.write_all(&[cubin, &Sha256::digest(cubin)].concat())?;
        file.persist(directory.join(name))?;
        Ok(())
    }
}

fn flags(architecture: u32) -> [String; 4] {
    [
        // wgmma is part of sm_90 alone.
        format!("--gpu-architecture=sm_{architecture}{}", if architecture == 90 { "a" } else { "" }),
        "--std=c++17".into(),
        "--disable-warnings".into(),
        "--device-as-default-execution-space".into(),
    ]
}

/// A kernel's source, and its entry's name.
fn identify(key: &Key, architecture: u32) -> (String, String) {
    let source = key.source();
    let mut hash = Sha256::new_with_prefix(&source);
    FILES.iter().for_each(|(_, text)| hash.update(text));
    flags(architecture).iter().for_each(|flag| hash.update(flag));
    (source, format!("sm_{architecture}-{:.32x}.cubin", hash.finalize()))
}

pub(crate) fn compile(source: &str, architecture: u32) -> Result<Vec<u8>> {
    Nvrtc::get()?
        .compile(source, &FILES, &flags(architecture))
        .map_err(|why| Error::Device(format!("NVRTC cannot compile for sm_{architecture}: {why}")))
}
