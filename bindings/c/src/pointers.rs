//! C's pointers and strings, with null as an error.

use std::ffi::{CStr, CString, c_char};
use std::fmt::Display;

use tilefold::{Error, Result};

use crate::status::guard;

pub fn check<T>(name: &'static str, pointer: *const T) -> Result<()> {
    if pointer.is_null() {
        return Err(Error::invalid(name, "a null pointer", "a valid one"));
    }
    if !pointer.is_aligned() {
        return Err(Error::invalid(name, format!("address {pointer:p}"), "an aligned one"));
    }
    Ok(())
}

/// # Safety
/// `pointer` is null, or points to `count` values that stay unchanged for `'a`.
pub unsafe fn slice<'a, T>(name: &'static str, pointer: *const T, count: usize) -> Result<&'a [T]> {
    if count == 0 {
        return Ok(&[]);
    }
    // SAFETY: the caller's promise, and the check.
    check(name, pointer).map(|()| unsafe { std::slice::from_raw_parts(pointer, count) })
}

/// # Safety
/// `pointer` is null, or points to a value that stays unchanged for `'a`.
pub unsafe fn borrow<'a, T>(name: &'static str, pointer: *const T) -> Result<&'a T> {
    // SAFETY: the caller's promise.
    unsafe { slice(name, pointer, 1) }.map(|one| &one[0])
}

/// # Safety
/// `pointer` is null, or points to a C string that stays unchanged for `'a`.
pub unsafe fn text<'a>(name: &'static str, pointer: *const c_char) -> Result<&'a str> {
    // SAFETY: the caller's promise, and the check.
    let text = check(name, pointer).map(|()| unsafe { CStr::from_ptr(pointer) })?;
    text.to_str().map_err(|_| Error::invalid(name, format!("{text:?}"), "UTF-8"))
}

pub fn c_string(text: impl Display) -> CString {
    CString::new(text.to_string().replace('\0', " ")).unwrap_or_default()
}

/// Stores a new handle in `out`, or null if `make` fails.
///
/// # Safety
/// `out` is null or writable.
pub unsafe fn create<T>(name: &'static str, out: *mut *mut T, make: impl FnOnce() -> Result<T>) -> Result<()> {
    check(name, out)?;
    // SAFETY: the caller's promise, and the check.
    unsafe {
        out.write(std::ptr::null_mut());
        out.write(Box::into_raw(Box::new(make()?)));
    }
    Ok(())
}

/// # Safety
/// `handle` is null, or came from [`create`] and is not used again.
pub unsafe fn destroy<T>(handle: *mut T) {
    guard(|| {
        // SAFETY: the caller's promise.
        drop((!handle.is_null()).then(|| unsafe { Box::from_raw(handle) }));
        Ok(())
    });
}
