//! Boxes stored field by field, so that a vector holds one field of several.

use crate::cpu::simd::MAX_LANES;
use crate::dtype::Real;
use crate::error::Result;

/// Boxes in a block: a whole number of vectors on every instruction set.
pub(super) const BLOCK: usize = MAX_LANES;

/// One number for each box of a block.
pub(super) type Field<R> = [R; BLOCK];

#[derive(Clone, Copy)]
#[repr(C, align(64))]
pub(super) struct Block<R, const FIELDS: usize>(pub [Field<R>; FIELDS]);

impl<R: Real, const FIELDS: usize> Block<R, FIELDS> {
    pub const ZERO: Self = Self([[R::ZERO; BLOCK]; FIELDS]);

    /// The box in a *slot*, which counts through the blocks.
    #[inline(always)]
    pub fn get(blocks: &[Self], slot: usize) -> [R; FIELDS] {
        let block = &blocks[slot / BLOCK];
        std::array::from_fn(|field| block.0[field][slot % BLOCK])
    }

    #[inline(always)]
    pub fn set(blocks: &mut [Self], slot: usize, fields: [R; FIELDS]) {
        for (field, value) in blocks[slot / BLOCK].0.iter_mut().zip(fields) {
            field[slot % BLOCK] = value;
        }
    }

    /// The boxes in their order. The last block is filled up with zeros.
    pub fn collect(boxes: impl ExactSizeIterator<Item = [R; FIELDS]>) -> Result<Vec<Self>> {
        let mut blocks = filled(boxes.len().div_ceil(BLOCK), Self::ZERO)?;
        boxes.enumerate().for_each(|(slot, fields)| Self::set(&mut blocks, slot, fields));
        Ok(blocks)
    }
}

/// `vec![value; len]` that reports a failed allocation instead of aborting.
pub(super) fn filled<T: Clone>(len: usize, value: T) -> Result<Vec<T>> {
    let mut all = Vec::new();
    all.try_reserve_exact(len)?;
    all.resize(len, value);
    Ok(all)
}
