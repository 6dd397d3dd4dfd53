//! A sheet with its patches: what strategies are chosen by, in either direction.
//!
//! This is also where the engines stop trusting an operator's geometry. Kernels follow taps without
//! bounds checks, which is sound because of the assertions in [`Sheet::survey`].

use super::cost::Work;
use super::ring_buffer::Coverage;
use crate::cpu::memory::block::Block;
use crate::cpu::runtime::context::Context;
use crate::cpu::simd::SLAB_BYTES;
use crate::dtype::Real;
use crate::error::Result;
use crate::geometry::Group;
use crate::geometry::patch::{Kind, Patch, SheetId};
use crate::tensor::Tensor;

/// The most that a window of the map may take. With the smaller regions beside it, a thread's
/// scratch stays under 64 MB.
const WINDOW_BYTES: usize = 24 << 20;
/// The most that a tile of bins takes, unless one row of them is larger: half of a small L2.
const TILE_BYTES: usize = 256 << 10;

/// The most elements of `R` in a window.
pub(super) fn window_limit<R>(context: &Context) -> usize {
    context.tuning.scratch_limit.unwrap_or(WINDOW_BYTES) / size_of::<R>()
}

/// Asserts that a group, which has channels, lies inside a map's `channels` and the tensor of bins.
pub(super) fn assert_inside(group: &Group, channels: usize, pooled: &Tensor) {
    let [_, outputs, bin_rows, bin_cols] = pooled.dims();
    assert!(group.first_channel + (group.channels - 1) * group.channel_step < channels);
    assert!(group.first_output + group.channels <= outputs);
    assert!(group.bins.rows.end <= bin_rows && group.bins.cols.end <= bin_cols);
}

pub(super) struct Sheet<'a, R> {
    /// In visiting order. There is at least one.
    pub patches: &'a [Patch<'a, R>],
    pub group: Group,
    /// The group's channels of the map, or of its gradient.
    pub map: Block,
    /// The first patch's bins, in one row if the strides allow. All patches' are laid out alike.
    pub bins: Block,
    /// The lanes of the kernels' vectors.
    pub lanes: usize,
    pub work: Work,
    pub coverage: Coverage,
}

impl<'a, R: Real> Sheet<'a, R> {
    /// `pooled` is the output, or its gradient.
    ///
    /// # Panics
    /// Unless the group's channels and bins, and each patch's box and footprint, lie inside the two
    /// tensors. A table makes each footprint from the patch's taps, so those do as well.
    pub fn survey(
        patches: &'a [Patch<'a, R>],
        group: Group,
        map: &Tensor,
        pooled: &Tensor,
        lanes: usize,
    ) -> Result<Self> {
        let [images, channels, height, width] = map.dims();
        let boxes = pooled.dims()[0];
        let owner = patches[0].owner;
        let size = [group.bins.rows.len(), group.bins.cols.len()];
        assert_inside(&group, channels, pooled);
        assert!(patches.iter().all(|patch| patch.owner.roi < boxes && patch.size == size));
        let coverage = Coverage::new(patches, [height, width])?;
        // Padding rows are filed under image 0 even in an empty batch, but they read nothing.
        assert!(owner.sheet.image < images || coverage.bounds.is_empty());
        Ok(Self {
            patches,
            map: Block::of(map, owner.sheet.image).read_by(&group),
            bins: Block::of(pooled, owner.roi).made_by(&group).flatten(),
            group,
            lanes,
            work: Work::new(patches, lanes),
            coverage,
        })
    }

    pub fn id(&self) -> SheetId {
        self.patches[0].owner.sheet
    }

    pub fn channels(&self) -> usize {
        self.group.channels
    }

    pub fn is_grid(&self) -> bool {
        matches!(self.patches[0].kind, Kind::Grid)
    }

    pub fn is_points(&self) -> bool {
        matches!(self.patches[0].kind, Kind::Points(_))
    }

    /// The width of a slab of up to `factor` times the usual, in whole vectors.
    pub fn slab_width(&self, factor: usize) -> usize {
        (factor * SLAB_BYTES / size_of::<R>()).min(self.channels().next_multiple_of(self.lanes))
    }

    /// How many rows of bins go in one tile, with `pitch` elements for each bin.
    pub fn tile_rows(&self, context: &Context, pitch: usize) -> usize {
        let limit = context.tuning.scratch_limit.unwrap_or(TILE_BYTES) / size_of::<R>();
        let bins = &self.group.bins;
        (limit / (bins.cols.len() * pitch).max(1)).min(bins.rows.len()).max(1)
    }
}
