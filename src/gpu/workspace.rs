//! Arrays in the GPU memory that a caller lends.

use crate::error::{Result, fail};
use crate::options::Options;

/// Of every array: a whole number of cache lines, and what cuBLAS asks for.
pub(super) const ALIGNMENT: u128 = 256;

/// Hands out arrays, one after another.
pub(super) struct Workspace {
    end: u128,
    /// Where the caller's memory ends.
    limit: u128,
}

impl Workspace {
    /// The bytes to ask for, at any address, so that `lay_out` can take its arrays.
    pub fn size<T>(lay_out: impl FnOnce(&mut Self) -> Result<T>) -> Result<usize> {
        // This start wastes the most on alignment.
        let mut workspace = Self { end: 1, limit: u128::MAX };
        lay_out(&mut workspace)?;
        match isize::try_from(workspace.end - 1) {
            Ok(size) => Ok(size as usize),
            Err(_) => fail!(Unsupported, "workspace: would be too large to address"),
        }
    }

    /// That of a call which was checked to have at least its operator's [`size`](Self::size).
    pub fn lent(options: &Options) -> Self {
        let start = options.workspace as u128;
        Self { end: start, limit: start + options.workspace_size as u128 }
    }

    /// The address of a new array.
    pub fn take(&mut self, bytes: u128) -> u64 {
        let start = self.end.next_multiple_of(ALIGNMENT);
        if bytes != 0 {
            self.end = start + bytes;
            assert!(self.end <= self.limit, "an operator takes more workspace than it asks for");
        }
        start as u64
    }
}
