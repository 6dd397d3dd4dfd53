//! The one error type.

use std::borrow::Cow;
use std::fmt;

/// The result of any call in this crate.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What kind of thing went wrong.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// An argument has a wrong value, shape, device or address.
    InvalidArgument,
    /// An argument has a wrong dtype.
    InvalidType,
    /// The call is valid, but this build or this machine does not support it.
    Unsupported,
    /// Scratch memory could not be allocated.
    OutOfMemory,
    /// The GPU or its driver is missing, or reported a failure.
    Device,
    /// A bug in this library.
    Internal,
}

/// Why a call was refused. The message names the argument at fault.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Error {
    kind: ErrorKind,
    message: Cow<'static, str>,
}

impl Error {
    pub(crate) fn new(kind: ErrorKind, message: impl Into<Cow<'static, str>>) -> Self {
        let message = message.into();
        Self { kind, message }
    }

    /// Allocates nothing, as there may be nothing left.
    pub(crate) fn out_of_memory() -> Self {
        Self::new(ErrorKind::OutOfMemory, "out of memory for scratch space")
    }

    /// Puts the name of the argument at fault before the message.
    pub(crate) fn about(self, name: &str) -> Self {
        Self::new(self.kind, format!("{name}: {}", self.message))
    }

    /// The kind of failure.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Error {}

impl From<std::collections::TryReserveError> for Error {
    fn from(_: std::collections::TryReserveError) -> Self {
        Self::out_of_memory()
    }
}

/// Returns an error of the given kind with a formatted message.
macro_rules! fail {
    ($kind:ident, $($message:tt)+) => {
        return Err($crate::error::Error::new($crate::error::ErrorKind::$kind, format!($($message)+)))
    };
}
pub(crate) use fail;

/// `Vec::push` and `Vec::extend` that report a failed allocation instead of aborting.
pub(crate) trait TryGrow<T> {
    fn try_push(&mut self, item: T) -> Result<()>;
    fn try_extend(&mut self, items: impl ExactSizeIterator<Item = T>) -> Result<()>;
}

impl<T> TryGrow<T> for Vec<T> {
    #[inline(always)]
    fn try_push(&mut self, item: T) -> Result<()> {
        if self.len() == self.capacity() {
            self.try_reserve(1)?;
        }
        self.push(item);
        Ok(())
    }

    fn try_extend(&mut self, items: impl ExactSizeIterator<Item = T>) -> Result<()> {
        self.try_reserve(items.len())?;
        self.extend(items);
        Ok(())
    }
}

/// `collect` that reports a failed allocation instead of aborting.
pub(crate) fn try_collect<T>(items: impl ExactSizeIterator<Item = T>) -> Result<Vec<T>> {
    let mut all = Vec::new();
    all.try_extend(items)?;
    Ok(all)
}
