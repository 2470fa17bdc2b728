//! NVRTC itself. cudarc takes the first one on the library path, but a framework's own suits its driver and GPU better.

use std::ffi::{CString, OsStr, c_char, c_int};
use std::ptr;
use std::sync::OnceLock;

use cudarc::nvrtc::sys::nvrtcProgram as Program;
use libloading::Library;
use tilefold_core::{Error, Result};

use crate::source::FILES;

const NO_NVRTC: &str = "NVRTC, which compiles the CUDA kernels, was not found. Install the CUDA toolkit 12 or 13, or run \
    `pip install nvidia-cuda-nvrtc` and put that package's lib folder on the library path (LD_LIBRARY_PATH, or PATH on \
    Windows). A cache filled by `tilefold precompile` also works";

type Texts = *const *const c_char;
/// The functions that give the size of one of a program's results, and its bytes.
type Reader = (unsafe extern "C" fn(Program, *mut usize) -> c_int, unsafe extern "C" fn(Program, *mut u8) -> c_int);

static LOADED: OnceLock<Nvrtc> = OnceLock::new();

pub(crate) struct Nvrtc {
    create: unsafe extern "C" fn(*mut Program, *const c_char, *const c_char, c_int, Texts, Texts) -> c_int,
    compile: unsafe extern "C" fn(Program, c_int, Texts) -> c_int,
    cubin: Reader,
    log: Reader,
    destroy: unsafe extern "C" fn(*mut Program) -> c_int,
    _library: Library,
}

impl Nvrtc {
    /// The one that is loaded, or else the first on the library path.
    pub fn get() -> Result<&'static Self> {
        // SAFETY: these are NVRTC's names.
        let load = |name: &String| unsafe { Self::load(name.as_ref()) }.ok();
        let search = || cudarc::get_lib_name_candidates("nvrtc").iter().find_map(load);
        LOADED.get().or_else(search).ok_or_else(|| Error::Unavailable(NO_NVRTC.into()))
    }

    /// # Safety
    /// The file must be NVRTC.
    pub unsafe fn load(path: &OsStr) -> Result<&'static Self> {
        // SAFETY: NVRTC's initialisers have no preconditions, the types are those of nvrtc.h, and the library lives as
        // long as the pointers.
        let open = || unsafe {
            let library = Library::new(path)?;
            Ok::<_, libloading::Error>(Nvrtc {
                create: *library.get("nvrtcCreateProgram")?,
                compile: *library.get("nvrtcCompileProgram")?,
                cubin: (*library.get("nvrtcGetCUBINSize")?, *library.get("nvrtcGetCUBIN")?),
                log: (*library.get("nvrtcGetProgramLogSize")?, *library.get("nvrtcGetProgramLog")?),
                destroy: *library.get("nvrtcDestroyProgram")?,
                _library: library,
            })
        };
        let nvrtc = open().map_err(|why| Error::Unavailable(format!("cannot load {}: {why}", path.display())))?;
        Ok(LOADED.get_or_init(|| nvrtc))
    }

    /// The cubin of `source`, which may include [`FILES`], or else the compiler's log.
    pub fn compile(&self, source: &str, flags: &[String]) -> Result<Vec<u8>, String> {
        let text = |text: &str| CString::new(text).expect("kernel text has no NUL");
        let (names, files): (Vec<_>, Vec<_>) = FILES.iter().map(|(name, file)| (text(name), text(file))).unzip();
        let (source, flags) = (text(source), flags.iter().map(|flag| text(flag)).collect());
        let [names, files, flags] =
            [&names, &files, &flags].map(|texts| texts.iter().map(|text| text.as_ptr()).collect::<Vec<_>>());
        let check = |status: c_int| if status == 0 { Ok(()) } else { Err(format!("nvrtcResult {status}")) };
        let (mut program, name, count) = (ptr::null_mut(), c"kernel.cu".as_ptr(), files.len() as c_int);
        // SAFETY: every pointer is to a NUL-terminated string that outlives the program, the lists are as long as is
        // said, each buffer has the size that NVRTC asked for, and the program is destroyed once, last.
        unsafe {
            check((self.create)(&mut program, source.as_ptr(), name, count, files.as_ptr(), names.as_ptr()))?;
            let read = |(size, fill): Reader| {
                let mut length = 0;
                check(size(program, &mut length))?;
                let mut bytes = vec![0; length];
                check(fill(program, bytes.as_mut_ptr())).map(|()| bytes)
            };
            let cubin = check((self.compile)(program, flags.len() as c_int, flags.as_ptr())).map_err(|status| {
                let log = read(self.log).unwrap_or_default();
                format!("{} ({status})", String::from_utf8_lossy(&log).trim_end_matches(['\0', '\n']))
            });
            let cubin = cubin.and_then(|()| read(self.cubin));
            check((self.destroy)(&mut program)).and(cubin)
        }
    }
}
