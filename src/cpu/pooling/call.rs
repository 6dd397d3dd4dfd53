//! What holds for the whole of one pass: its boxes, its tensors, and the kernels for them.

use super::boxes::{Boxes, Survey};
use super::kernels::{ChannelKernels, Kernels, reads_vectors};
use crate::checker::Output;
use crate::cpu::memory::block::Block;
use crate::cpu::memory::non_temporal::Store;
use crate::cpu::memory::transfers::Transfers;
use crate::cpu::runtime::context::Context;
use crate::cpu::simd::dispatch::{Compute, table};
use crate::dtype::DType;
use crate::error::{Result, try_collect};
use crate::geometry::patch::Kind;
use crate::geometry::samples::Rule;
use crate::geometry::table::Table;
use crate::geometry::{Group, Pooling};
use crate::options::Isa;
use crate::tensor::Tensor;

/// The most that a window of the map may take. With the other regions beside it, a thread's scratch stays
/// under 64 MB.
pub(super) const WINDOW_BYTES: usize = 24 << 20;
/// The most that a tile of bins takes, unless one row of them is larger: half of a small L2.
const TILE_BYTES: usize = 256 << 10;

/// What is computed.
#[derive(Clone, Copy)]
pub(super) enum Pass<'a> {
    Forward(Output<'a>),
    /// For each map, its gradient if that is wanted and has elements.
    Backward(&'a [Option<Output<'a>>]),
    /// The gradient by boxes, or by offsets for each bin.
    Slopes {
        by_bin: bool,
    },
}

pub(super) struct Call<'a, R: 'static> {
    pub context: &'a Context,
    pub pass: Pass<'a>,
    pub boxes: &'a dyn Boxes<R>,
    pub num_boxes: usize,
    pub kind: Kind<()>,
    rule: Rule,
    /// The value of a bin that has no taps.
    pub fill: R,
    /// They lie inside the tensors. There are none if there is nothing to sum.
    pub groups: Vec<Group>,
    /// The maps that are read. Backward there are none, unless the bins are their maxima.
    pub features: &'a [Tensor<'a>],
    /// The tensor of bins: the output, or its gradient.
    pub pooled: &'a Tensor<'a>,
    /// That of the maps and their gradients, and the least shape that holds each.
    pub dtype: DType,
    pub shape: [usize; 4],
    pub lanes: usize,
    /// The kernels for the dtype of the maps, of the bins, and `R` itself.
    pub on_maps: &'static dyn Kernels<R>,
    pub on_bins: &'static dyn Kernels<R>,
    pub on_scratch: &'static dyn Kernels<R>,
    pub map_transfers: &'static dyn Transfers<R>,
    pub bin_transfers: &'static dyn Transfers<R>,
}

impl<'a, R: Compute> Call<'a, R> {
    /// # Panics
    /// Unless the tensors agree, and each group's channels and bins lie inside them.
    pub fn new(
        context: &'a Context,
        geometry: &'a impl Pooling,
        pass: Pass<'a>,
        features: &'a [Tensor<'a>],
        pooled: &'a Tensor<'a>,
    ) -> Result<Self> {
        let dtype = features.first().unwrap_or(pooled).dtype();
        let kernels = |dtype| table::<R, dyn Kernels<R>>(context.isa, dtype);
        let transfers = |dtype| table::<R, dyn Transfers<R>>(context.isa, dtype);
        let mut call = Self {
            context,
            pass,
            boxes: geometry,
            num_boxes: geometry.num_rois(),
            kind: geometry.kind(),
            rule: geometry.rule(),
            fill: geometry.fill(),
            groups: Vec::new(),
            features,
            pooled,
            dtype,
            shape: [0; 4],
            lanes: kernels(dtype).lanes(),
            on_maps: kernels(dtype),
            on_bins: kernels(pooled.dtype()),
            on_scratch: kernels(R::DTYPE),
            map_transfers: transfers(dtype),
            bin_transfers: transfers(pooled.dtype()),
        };
        if !pooled.is_empty() && call.maps().next().is_some() {
            call.groups = try_collect((0..geometry.num_groups()).map(|i| geometry.group(i)))?;
            call.shape = call.maps().fold([0; 4], |most, map| {
                std::array::from_fn(|axis| most[axis].max(map.dims()[axis]))
            });
            call.assert_inside();
        }
        Ok(call)
    }

    fn assert_inside(&self) {
        let [boxes, outputs, rows, cols] = self.pooled.dims();
        assert!(self.num_boxes <= boxes && self.pooled.dtype() == self.dtype.result());
        for map in self.maps().chain(self.features) {
            assert!(map.dtype() == self.dtype && map.dims()[..2] == self.shape[..2]);
        }
        for group in &self.groups {
            assert!(group.channels > 0 && group.channels == self.channels());
            assert!(
                group.first_channel + (group.channels - 1) * group.channel_step < self.shape[1]
            );
            assert!(group.first_output + group.channels <= outputs);
            assert!(group.bins.rows.end <= rows && group.bins.cols.end <= cols);
        }
    }

    pub fn survey(&self) -> Result<Survey> {
        Survey::new(self.context, self.boxes, self.num_boxes, self.shape, self.is_backward())
    }

    pub fn is_backward(&self) -> bool {
        matches!(self.pass, Pass::Backward(_))
    }

    pub fn has_slopes(&self) -> bool {
        matches!(self.pass, Pass::Slopes { .. })
    }

    /// Whether this is a backward pass that must find the maxima again.
    pub fn has_maxima(&self) -> bool {
        self.is_backward() && !self.features.is_empty()
    }

    pub fn has_points(&self) -> bool {
        self.kind == Kind::Points(())
    }

    pub fn gradients(&self) -> &'a [Option<Output<'a>>] {
        if let Pass::Backward(gradients) = self.pass { gradients } else { &[] }
    }

    /// A tensor that sheets are in: backward a gradient, and otherwise a map.
    pub fn map(&self, index: usize) -> Option<&'a Tensor<'a>> {
        match self.pass {
            Pass::Backward(gradients) => gradients[index].map(Output::view),
            _ => Some(&self.features[index]),
        }
    }

    pub fn maps(&self) -> impl Iterator<Item = &'a Tensor<'a>> {
        (0..self.gradients().len().max(self.features.len())).filter_map(|index| self.map(index))
    }

    /// In each group.
    pub fn channels(&self) -> usize {
        self.groups[0].channels
    }

    /// For each map, a sheet that is laid out like all of its others.
    pub fn sheets(&self) -> impl Iterator<Item = Block> {
        self.maps().map(|map| Block::of(map, 0).read_by(&self.groups[0]))
    }

    /// Likewise the bins of one patch.
    pub fn bins(&self) -> Block {
        Block::of(self.pooled, 0).made_by(&self.groups[0])
    }

    /// The kernels with the widest vectors that a group's channels fill, in the caller's own maps and bins.
    pub fn vector_kernels(&self) -> Option<&'static dyn Kernels<R>> {
        let are_adjacent = self.sheets().chain([self.bins()]).all(|block| block.steps_by(0, 1));
        let kernels = match self.channels() < self.lanes && self.context.isa == Isa::Avx512 {
            true => table(Isa::Avx2, self.dtype),
            false => self.on_maps,
        };
        (are_adjacent && reads_vectors(self.dtype) && self.channels() >= kernels.lanes())
            .then_some(kernels)
    }

    /// Those, or else the kernels with one lane.
    pub fn direct_kernels(&self) -> &'static dyn ChannelKernels<R> {
        match self.vector_kernels() {
            Some(kernels) => kernels,
            None => self.on_maps.one_lane(),
        }
    }

    /// The lists of taps that one box makes.
    pub fn lists_in_a_box(&self) -> usize {
        let [_, outputs, rows, cols] = self.pooled.dims();
        match self.kind {
            Kind::Grid => rows + cols,
            Kind::Loose => 2 * rows * cols * (outputs / self.channels()),
            Kind::Points(()) => 0,
        }
    }

    /// The taps that a list has for each of its pixels.
    pub fn taps_per_pixel(&self) -> usize {
        match self.pass {
            Pass::Slopes { by_bin } => 3 - usize::from(by_bin),
            _ => 1,
        }
    }

    pub fn new_table(&self) -> Result<Table<R>> {
        Table::new(self.rule, self.taps_per_pixel() - 1)
    }

    pub fn store_to(&self, output: Output) -> Store {
        let sizes = self.maps().chain([self.pooled]).map(Tensor::size_in_bytes);
        Store::choose(self.context, output, sizes.fold(0, usize::saturating_add))
    }

    /// The most elements in a window.
    pub fn window_limit(&self) -> usize {
        self.context.tuning.scratch_limit.unwrap_or(WINDOW_BYTES) / size_of::<R>()
    }

    /// The elements in a tile, with up to `pitch` for each bin.
    pub fn tile_len(&self, pitch: usize) -> usize {
        let [_, _, rows, cols] = self.pooled.dims();
        let limit = self.context.tuning.scratch_limit.unwrap_or(TILE_BYTES) / size_of::<R>();
        limit.clamp(cols * pitch, rows * cols * pitch)
    }
}
