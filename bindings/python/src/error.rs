//! The library's errors as Python's exceptions.

use pyo3::exceptions::{PyRuntimeError, PyTypeError, PyValueError};
use pyo3::prelude::*;
use tilefold::Error;

pyo3::import_exception!(torch, OutOfMemoryError);

/// A result that Python can raise, into which `?` converts both kinds of error.
pub type Outcome<T> = Result<T, Failure>;

pub struct Failure(PyErr);

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        let message = error.to_string();
        Failure(match error {
            Error::Invalid { found, .. } if found.starts_with("dtype") => PyTypeError::new_err(message),
            Error::Invalid { .. } | Error::Limit { .. } | Error::Unsupported(_) | Error::BadIndex { .. } => {
                PyValueError::new_err(message)
            }
            Error::OutOfMemory(_) => OutOfMemoryError::new_err(message),
            _ => PyRuntimeError::new_err(message),
        })
    }
}

impl From<PyErr> for Failure {
    fn from(error: PyErr) -> Self {
        Failure(error)
    }
}

impl From<Failure> for PyErr {
    fn from(failure: Failure) -> Self {
        failure.0
    }
}
