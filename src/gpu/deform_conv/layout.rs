//! How a convolution is cut into chunks, and where its arrays lie in the workspace.

use std::ops::Range;

use crate::dtype::DType;
use crate::error::{Result, fail};
use crate::geometry::convolution::DeformConv;
use crate::gpu::abi::{BIAS_SLICES, CONV_SAMPLE_BYTES};
use crate::options::Options;

/// For a chunk's arrays. Each layer of the usual backbones is then a chunk or a few, whose products
/// are large enough to fill a GPU.
const CHUNK_BYTES: usize = 128 << 20;
/// cuBLAS wants this of its workspace, and chooses its kernels by the alignment of the matrices.
const ALIGNMENT: u128 = 256;
/// cuBLAS's share: more than it needs, and at most what NVIDIA advises for an H100.
const BLAS_BYTES: [u128; 2] = [128 << 10, 32 << 20];
/// Kernels and cuBLAS count in 32 bits, with room to add.
const MAX_COUNT: u128 = 1 << 30;

/// Addresses of dense arrays. Those that only the backward pass uses are otherwise empty.
pub(super) struct Layout {
    /// Images that are packed at once.
    pub images: usize,
    /// Output pixels in a chunk, which lies within those images.
    pub pixels: usize,
    /// `[output][tap][channel of its group]`.
    pub weights: u64,
    pub grad_weights: u64,
    pub grad_bias: u64,
    /// `[slice][output]` in f64.
    pub bias_slices: u64,
    /// `[image][y][x][channel]`.
    pub map: u64,
    pub grad_map: u64,
    /// Where each cell starts among the sorted keys.
    pub starts: u64,
    /// `[pixel][group][tap][channel]`: the sampled values, or their gradients.
    pub columns: u64,
    /// `[pixel][output]`: the output, or its gradient.
    pub products: u64,
    pub samples: u64,
    /// The sort goes to and fro between these.
    pub keys: [u64; 2],
    pub blas: Range<u64>,
}

/// The cells that one image's samples are sorted into.
pub(super) fn cells(conv: &DeformConv) -> u128 {
    let [height, width] = conv.map_size.map(|side| side as u128 + 1);
    height.saturating_mul(width).saturating_mul(conv.offset_groups as u128)
}

impl Layout {
    /// The bytes to ask for, with room to align any address.
    pub fn size(conv: &DeformConv, dtype: DType, backward: bool) -> Result<usize> {
        let layout = Self::at(0, conv, dtype, backward, CHUNK_BYTES)?;
        Ok(layout.blas.end as usize + ALIGNMENT as usize - 1)
    }

    /// In the caller's workspace. Spare room goes unused, so that it cannot change a result.
    pub fn new(conv: &DeformConv, dtype: DType, backward: bool, options: &Options) -> Result<Self> {
        let needed = Self::size(conv, dtype, backward)?;
        let given = if options.workspace == 0 { 0 } else { options.workspace_size };
        if given < needed {
            fail!(
                InvalidArgument,
                "workspace: has {given} bytes, expected the {needed} that \
                 deform_conv2d_workspace_size gives"
            );
        }
        let budget = options.tuning.scratch_limit.unwrap_or(CHUNK_BYTES).min(CHUNK_BYTES);
        let start = (options.workspace as u128).next_multiple_of(ALIGNMENT);
        Self::at(start, conv, dtype, backward, budget)
    }

    fn at(
        start: u128,
        conv: &DeformConv,
        dtype: DType,
        backward: bool,
        budget: usize,
    ) -> Result<Self> {
        let [channels, outputs, taps] =
            [conv.channels, conv.outputs, conv.taps()].map(|n| n as u128);
        let column = channels * taps;
        let moved = conv.offset_groups as u128 * taps;
        for (what, count) in [
            ("weight: channels times taps", column),
            ("weight: outputs", outputs),
            ("offset: groups times taps", moved),
            ("data: pixels times offset groups", cells(conv)),
        ] {
            if count > MAX_COUNT {
                fail!(Unsupported, "{what} come to {count}, expected at most 2^30 on a GPU");
            }
        }
        let real = dtype.accumulator().size() as u128;
        let back = u128::from(backward);
        let weights = outputs * conv.group_channels() as u128 * taps * real;
        let map = conv.map_pixels() as u128 * channels * real;
        let keys = back * moved * 8;
        let samples = moved * CONV_SAMPLE_BYTES as u128;
        let each_image = [map, back * map, back * (cells(conv) + 1) * 4];
        let each_pixel = [column * real, outputs * real, samples, keys, keys];

        let budget = budget as u128;
        let area = conv.output_size.map(|n| n as u128).iter().product::<u128>();
        let pixel_bytes = each_pixel.iter().sum::<u128>();
        let image_bytes = area.saturating_mul(pixel_bytes).saturating_add(each_image.iter().sum());
        let images = (budget / image_bytes).max(1).min(conv.images as u128);
        let pixels = (budget / pixel_bytes).max(1).min(images * area);

        let mut end = start;
        let mut take = |bytes: u128| {
            let address = end as u64;
            end += bytes.next_multiple_of(ALIGNMENT);
            address
        };
        let [weights, grad_weights, grad_bias] =
            [weights, back * weights, back * outputs * real].map(&mut take);
        let bias_slices = take(back * outputs * (BIAS_SLICES * size_of::<f64>()) as u128);
        let [map, grad_map, starts] = each_image.map(|bytes| take(images * bytes));
        let [columns, products, samples, keys @ ..] = each_pixel.map(|bytes| take(pixels * bytes));
        let blas = (end - start).clamp(BLAS_BYTES[0], BLAS_BYTES[1]);
        if end - start + blas > isize::MAX as u128 {
            fail!(Unsupported, "data: needs a workspace that is too large to address");
        }
        let images = images as usize;
        let pixels = pixels as usize;
        let blas = end as u64..(end + blas) as u64;
        Ok(Self {
            images,
            pixels,
            weights,
            grad_weights,
            grad_bias,
            bias_slices,
            map,
            grad_map,
            starts,
            columns,
            products,
            samples,
            keys,
            blas,
        })
    }
}
