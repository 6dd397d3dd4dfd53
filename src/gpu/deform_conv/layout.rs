//! How large a convolution's chunks are, and where its arrays lie in the workspace.

use std::ops::Range;

use crate::dtype::DType;
use crate::error::{Result, fail};
use crate::geometry::axis::count_leading;
use crate::geometry::convolution::DeformConv;
use crate::gpu::abi::{ConvBias, ConvScaling};
use crate::gpu::points::{Arrays, Levels, MAX_COUNT, Shape};
use crate::gpu::workspace::{ALIGNMENT, Workspace};
use crate::options::Options;

/// For a chunk's arrays. A backbone's layer is then a chunk or a few even at a training batch, so that
/// the twenty launches of a backward chunk cost little beside their work.
const CHUNK_BYTES: usize = 384 << 20;
/// cuBLAS's share: more than it needs, and at most what NVIDIA advises for an H100.
const BLAS_BYTES: [u128; 2] = [128 << 10, 32 << 20];
/// An image is cut at multiples of this many pixels, so that each part of an aligned tensor is aligned.
pub(super) const PART_GRAIN: usize = ALIGNMENT as usize / size_of::<u16>();
/// About how many threads share the pixels of the bias: enough to fill a large GPU.
const BIAS_THREADS: usize = 1 << 17;

/// Addresses of dense arrays, whose elements have the features' dtype unless they are sums.
pub(super) struct Layout {
    /// The most images in a chunk.
    pub images: usize,
    /// The most output pixels of each. It is less than all only if a chunk has one image.
    pub part: usize,
    /// The most adjacent channels that always share both their group and their offset group.
    pub run: usize,
    /// The slices that the bias's threads divide a chunk into.
    pub bias: ConvBias,
    /// `[output][run][tap][channel]`.
    pub weights: u64,
    /// `[image][y][x][channel]`.
    pub map: u64,
    /// `[pixel][run][tap][channel]`: the sampled values, or their gradients.
    pub columns: Range<u64>,
    /// `[pixel][output]`: the output, or its gradient.
    pub products: u64,
    pub blas: Range<u64>,
    pub backward: Option<BackwardArrays>,
}

pub(super) struct BackwardArrays {
    /// All that must start as zeros: the next two, and the sums of [`Layout::bias`].
    pub sums: Range<u64>,
    /// Sums, in the order of the weights.
    pub grad_weights: u64,
    /// A [`ConvScaling`], for float16 alone.
    pub scaling: Option<u64>,
    /// Sums, in the order of the map.
    pub grad_map: u64,
    pub points: Arrays,
}

/// The engine's view of a chunk with `part` output pixels of each of `images`.
pub(super) fn point_shape(conv: &DeformConv, dtype: DType, images: usize, part: usize) -> Shape {
    let [height, width] = conv.map_size;
    Shape {
        images,
        heads: conv.offset_groups,
        channels: conv.moved_by(0).len(),
        pixels: conv.map_pixels(),
        levels: Levels::One { height, width },
        count: part * conv.taps(),
        real: dtype.accumulator(),
    }
}

/// The kernels and cuBLAS count these in 32 bits.
fn check_counts(conv: &DeformConv, dtype: DType) -> Result<()> {
    let [height, width] = conv.map_size.map(|side| side.saturating_add(1));
    let [rows, columns] = conv.output_size;
    for (what, factors) in [
        ("weight: channels times taps", [conv.channels, conv.taps(), 1]),
        ("weight: outputs", [conv.outputs, 1, 1]),
        ("offset: groups times taps", [conv.offset_groups, conv.taps(), 1]),
        ("offset: pixels", [rows, columns, 1]),
        ("data: pixels times offset groups", [height, width, conv.offset_groups]),
        ("data: the bytes of a pixel", [conv.channels, dtype.size(), 1]),
    ] {
        let count = factors.into_iter().fold(1u128, |count, n| count.saturating_mul(n as u128));
        if count > MAX_COUNT as u128 {
            fail!(Unsupported, "{what} come to {count}, expected at most 2^30 on a GPU");
        }
    }
    Ok(())
}

/// The most images in a chunk and the most pixels of each, for its arrays to fit `budget`. One image's
/// map and one pixel's columns are taken whatever their size.
fn chunk_size(conv: &DeformConv, dtype: DType, backward: bool, budget: usize) -> [usize; 2] {
    let budget = budget as u128;
    let pixel_bytes = (conv.channels * conv.taps() + conv.outputs).max(1) * dtype.size();
    let part_bytes = |part: usize| {
        let points = if backward { point_shape(conv, dtype, 1, part).bytes_per_image() } else { 0 };
        part as u128 * pixel_bytes as u128 + points
    };
    let area = conv.output_pixels();
    let fits = |part: usize| part_bytes(part) - part_bytes(0) <= budget;
    if !fits(area) {
        let part = count_leading(area as u32, |less| fits(less as usize + 1)) as usize;
        return [1, if part > PART_GRAIN { part - part % PART_GRAIN } else { part.max(1) }];
    }
    let element_bytes = dtype.size() + if backward { dtype.accumulator().size() } else { 0 };
    let map_bytes = conv.map_pixels() as u128 * (conv.channels * element_bytes) as u128;
    [((budget / (part_bytes(area) + map_bytes)) as usize).min(conv.images).max(1), area]
}

fn gcd(a: usize, b: usize) -> usize {
    if b == 0 { a } else { gcd(b, a % b) }
}

impl Layout {
    /// The bytes to ask for.
    pub fn size(conv: &DeformConv, dtype: DType, backward: bool) -> Result<usize> {
        Workspace::size(|workspace| Self::within(workspace, conv, dtype, backward, CHUNK_BYTES))
    }

    /// In the caller's workspace. Spare room goes unused, so that it cannot change a result.
    pub fn new(conv: &DeformConv, dtype: DType, backward: bool, options: &Options) -> Result<Self> {
        let budget = options.tuning.scratch_limit.unwrap_or(CHUNK_BYTES).min(CHUNK_BYTES);
        Self::within(&mut Workspace::lent(options), conv, dtype, backward, budget)
    }

    fn within(
        workspace: &mut Workspace,
        conv: &DeformConv,
        dtype: DType,
        backward: bool,
        budget: usize,
    ) -> Result<Self> {
        check_counts(conv, dtype)?;
        if backward {
            // A larger chunk is within the engine's limits too, as the budget is below 2^30 bytes.
            point_shape(conv, dtype, 1, 1).most_images(["offset", "data"])?;
        }
        let [images, part] = chunk_size(conv, dtype, backward, budget);
        let pixels = images * part;
        let slices = (BIAS_THREADS / conv.outputs.max(1)).clamp(1, pixels);
        let weight_count = conv.outputs * conv.group_channels() * conv.taps();
        let map_count = images * conv.map_pixels() * conv.channels;
        let mut total = 0;
        let mut take = |bytes: u128| {
            let bytes = bytes.next_multiple_of(ALIGNMENT);
            total += bytes;
            let start = workspace.take(bytes);
            start..start.wrapping_add(bytes as u64)
        };
        let bytes = |count: usize, dtype: DType| count as u128 * dtype.size() as u128;

        let [weights, map, products] = [weight_count, map_count, pixels * conv.outputs]
            .map(|count| take(bytes(count, dtype)).start);
        let columns = take(bytes(pixels * conv.channels * conv.taps(), dtype));
        let mut bias =
            ConvBias { outputs: conv.outputs as i64, slices: slices as i64, ..ConvBias::default() };
        let backward = backward.then(|| {
            let real = dtype.accumulator();
            let grad_weights = take(bytes(weight_count, real)).start;
            bias.sums = take(bytes(slices * conv.outputs, DType::F64)).start;
            let scaling = take(size_of::<ConvScaling>() as u128);
            BackwardArrays {
                sums: grad_weights..scaling.end,
                grad_weights,
                scaling: (dtype == DType::F16).then_some(scaling.start),
                grad_map: take(bytes(map_count, real)).start,
                points: Arrays::new(&point_shape(conv, dtype, images, part), |bytes| {
                    take(bytes).start
                }),
            }
        });
        let blas_bytes = total.clamp(BLAS_BYTES[0], BLAS_BYTES[1]);
        let blas = workspace.take(blas_bytes);
        let blas = blas..blas.wrapping_add(blas_bytes as u64);
        let run = gcd(conv.group_channels(), conv.moved_by(0).len()).max(1);
        Ok(Self { images, part, run, bias, weights, map, columns, products, blas, backward })
    }
}
