//! Errors and panics, as status codes with a message.

use std::cell::RefCell;
use std::ffi::{CString, c_char};
use std::panic::{AssertUnwindSafe, catch_unwind};

use tilefold::{Error, Result};

use crate::pointers::c_string;
use tilefold_status::*;

/// How a call went. After any but `TILEFOLD_OK`, `tilefold_last_error` has the message. Later versions may add codes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub enum tilefold_status {
    /// It worked.
    TILEFOLD_OK = 0,
    /// A pointer, enum, tensor, option or workspace is wrong. Nothing was written.
    TILEFOLD_INVALID = 1,
    /// A size is past a documented limit. Nothing was written.
    TILEFOLD_LIMIT = 2,
    /// This device cannot run the call, such as f32 attention on CUDA. Nothing was written.
    TILEFOLD_UNSUPPORTED = 3,
    /// A driver, NVRTC or a GPU is missing. The message says what to install.
    TILEFOLD_UNAVAILABLE = 4,
    /// A kernel met a bad length, page number or slot. That sequence's rows are NaN, and the others are right.
    TILEFOLD_BAD_INDEX = 5,
    /// Memory ran out.
    TILEFOLD_OUT_OF_MEMORY = 6,
    /// The device was lost, or its driver or compiler failed.
    TILEFOLD_DEVICE_ERROR = 7,
    /// A bug in tilefold.
    TILEFOLD_INTERNAL_ERROR = 8,
}

thread_local! {
    static MESSAGE: RefCell<CString> = RefCell::default();
}

/// The message of this thread's last failed call, or "". It is valid until this thread's next call fails.
#[unsafe(no_mangle)]
pub extern "C" fn tilefold_last_error() -> *const c_char {
    MESSAGE.try_with(|message| message.borrow().as_ptr()).unwrap_or(c"".as_ptr())
}

fn code(error: &Error) -> tilefold_status {
    match error {
        Error::Invalid { .. } => TILEFOLD_INVALID,
        Error::Limit { .. } => TILEFOLD_LIMIT,
        Error::Unsupported(_) => TILEFOLD_UNSUPPORTED,
        Error::Unavailable(_) => TILEFOLD_UNAVAILABLE,
        Error::BadIndex { .. } => TILEFOLD_BAD_INDEX,
        Error::OutOfMemory(_) => TILEFOLD_OUT_OF_MEMORY,
        _ => TILEFOLD_DEVICE_ERROR,
    }
}

/// Runs the body of an exported function, so that nothing unwinds into C.
pub(crate) fn guard(body: impl FnOnce() -> Result<()>) -> tilefold_status {
    let (status, text) = match catch_unwind(AssertUnwindSafe(body)) {
        Ok(Ok(())) => return TILEFOLD_OK,
        Ok(Err(error)) => (code(&error), error.to_string()),
        Err(panic) => {
            let cause = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref().copied());
            (TILEFOLD_INTERNAL_ERROR, format!("a bug in tilefold: {}", cause.unwrap_or("a panic")))
        }
    };
    // A thread that is ending has lost its message, and still gets the code.
    MESSAGE.try_with(|message| message.replace(c_string(text))).ok();
    status
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_becomes_a_status_with_its_message() {
        assert_eq!(guard(|| panic!("tile {}", std::hint::black_box(7))), TILEFOLD_INTERNAL_ERROR);
        assert_eq!(MESSAGE.take().as_c_str(), c"a bug in tilefold: tile 7");
    }
}
