//! tilefold's C library. cbindgen makes `include/tilefold.h` from these sources, doc comments included.

#![expect(non_camel_case_types, reason = "the names are C's")]

mod device;
mod host;
mod options;
mod plan;
mod pointers;
mod status;
mod tensor;

use std::ffi::c_char;

/// The library's version, such as "0.1.0".
#[unsafe(no_mangle)]
pub extern "C" fn tilefold_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}
