//! Cutting a plane's points into batches, and finding a batch in a tensor.

use std::ops::Range;

use crate::checker::Output;
use crate::cpu::memory::bounds::Bounds;
use crate::cpu::runtime::tasks::pieces;
use crate::dtype::DType;
use crate::tensor::Tensor;

/// The most points in a batch; a multiple of every vector's lanes.
pub(super) const MAX_BATCH: usize = 256;

/// One head of one image.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Plane {
    pub image: usize,
    pub head: usize,
}

/// The points of a query that are in one batch: all of them, unless they are too many.
#[derive(Clone, Default, PartialEq, Eq)]
pub(super) struct Chunk {
    pub levels: Range<usize>,
    /// Within each of those levels.
    pub points: Range<usize>,
}

/// The same chunk of some consecutive queries. Its points are numbered query by query.
pub(super) struct Batch {
    pub plane: Plane,
    pub queries: Range<usize>,
    pub chunk: Chunk,
}

/// How the points of some levels are cut into batches.
pub(super) struct Batching {
    /// The points of a query.
    all: Chunk,
    /// How many queries a batch takes. It is 1 if a query has several chunks.
    pub queries: usize,
}

impl Batching {
    pub fn new(levels: Range<usize>, points: usize) -> Self {
        let queries = (MAX_BATCH / levels.len().saturating_mul(points).max(1)).max(1);
        Self { all: Chunk { levels, points: 0..points }, queries }
    }

    /// Whether a query has exactly one chunk.
    pub fn is_whole(&self) -> bool {
        (1..=MAX_BATCH).contains(&self.all.levels.len().saturating_mul(self.all.points.len()))
    }

    /// The chunks of a query, in the order of its points. None is empty.
    pub fn chunks(&self) -> impl Iterator<Item = Chunk> {
        let Chunk { levels, points } = self.all.clone();
        let levels_per_chunk = MAX_BATCH.checked_div(points.len()).unwrap_or(levels.len()).max(1);
        pieces(levels, levels_per_chunk).flat_map(move |levels| {
            let chunk = move |points| Chunk { levels: levels.clone(), points };
            pieces(points.clone(), MAX_BATCH).map(chunk)
        })
    }
}

/// A batch's elements in the locations, the weights or the gradient of either.
#[derive(Clone, Copy)]
pub(super) struct PointBlock {
    pub data: *mut u8,
    pub dtype: DType,
    /// Queries, levels, points and coordinates.
    pub shape: [usize; 4],
    /// In elements.
    pub strides: [isize; 4],
}

impl PointBlock {
    #[inline]
    pub fn of(tensor: &Tensor, batch: &Batch) -> Self {
        let Batch { plane, queries, chunk: Chunk { levels, points } } = batch;
        let first = [plane.image, queries.start, plane.head, levels.start, points.start];
        let coordinates = tensor.shape().get(5).copied().unwrap_or(1);
        let strides = tensor.strides();
        Self {
            data: tensor.address(&first).cast_mut(),
            dtype: tensor.dtype(),
            shape: [queries.len(), levels.len(), points.len(), coordinates],
            strides: [strides[1], strides[3], strides[4], strides.get(5).copied().unwrap_or(0)],
        }
    }

    #[inline]
    pub fn of_output(output: Output, batch: &Batch) -> Self {
        Self::of(output.view(), batch)
    }

    /// The number of a query's elements, if they are adjacent.
    #[inline(always)]
    pub fn dense_run(&self) -> Option<usize> {
        (1..4).rev().try_fold(1, |len, axis| {
            (self.shape[axis] == 1 || self.strides[axis] == len as isize)
                .then_some(len * self.shape[axis])
        })
    }

    #[inline(always)]
    pub fn bounds(&self) -> Bounds {
        Bounds::strided(self.data, self.dtype.size(), self.shape, self.strides)
    }
}
