//! What the CPU and the GPU share of deformable attention: its inputs and its levels.

use std::ops::Range;

/// The place of each input.
pub(crate) mod input {
    pub const VALUE: usize = 0;
    pub const SHAPES: usize = 1;
    pub const LOCATIONS: usize = 2;
    pub const WEIGHTS: usize = 3;
}

/// The most pixels in a plane, and along a side of a level. Corners are located in 32 bits.
pub(crate) const MAX_PIXELS: usize = i32::MAX as usize;

/// One map among the pixels of a plane. Levels may overlap, and leave pixels out.
#[derive(Clone, Copy)]
pub(crate) struct Level {
    /// Its first pixel.
    pub start: u32,
    pub height: u32,
    pub width: u32,
}

impl Level {
    pub fn pixels(&self) -> Range<usize> {
        let start = self.start as usize;
        start..start + self.height as usize * self.width as usize
    }
}
