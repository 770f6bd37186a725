//! Errors with a code.

use std::fmt;

use crate::error::{abridged, chain};
use crate::{BoxError, Error};

/// A function's error, with a code that its callers can match on in both languages.
///
/// It reaches a Rust caller as [`Error::Failed`], and a Python caller as `CallFailedError`. It is found among the sources
/// of another error too, and so within `anyhow`'s.
///
/// ```
/// # use farcall::{Failure, Worker, backend::Native};
/// # let folder = tempfile::tempdir()?;
/// let worker = Worker::builder("w0", 0)
///     .try_function("row", |_, (index,): (usize,)| {
///         [1.5, 2.5].get(index).copied().ok_or_else(|| Failure::new("not_found", format!("there is no row {index}")))
///     })
///     .join(Native::directory(folder.path()).listen("127.0.0.1"))?;
///
/// assert_eq!(worker.call::<f64>("w0", "row", (7,)).unwrap_err().code(), Some("not_found"));
/// # Ok::<(), farcall::BoxError>(())
/// ```
#[derive(Debug)]
pub struct Failure(Code);

/// A failure's source. A boxed `anyhow::Error` hides the type of the error in it, but not those of the sources.
#[derive(Debug)]
pub(crate) struct Code {
    code: String,
    error: BoxError,
}

impl Failure {
    /// `error` may be text, or any error.
    pub fn new(code: impl Into<String>, error: impl Into<BoxError>) -> Self {
        Self(Code { code: code.into(), error: error.into() })
    }

    /// Its code.
    pub fn code(&self) -> &str {
        &self.0.code
    }
}

/// The outermost code in an error, which may be that of a call that the function has made.
pub(crate) fn code_in(error: &(dyn std::error::Error + 'static)) -> Option<Box<str>> {
    let code = chain(error).find_map(|error| match (error.downcast_ref(), error.downcast_ref()) {
        (Some(Code { code, .. }), _) | (_, Some(Error::Failed { code, .. })) => Some(code),
        _ => None,
    });
    code.map(|code| abridged(code).into())
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.error.fmt(f)
    }
}

impl std::error::Error for Failure {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        Some(&self.0)
    }
}

impl fmt::Display for Code {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "code {:?}", self.code)
    }
}

impl std::error::Error for Code {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        self.error.source()
    }
}
