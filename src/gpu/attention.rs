//! Multi-scale deformable attention, over the engine for points. Backward, it takes a chunk of images
//! at a time.

use super::abi::{
    self, AttentionBackward, AttentionForward, AttentionPoints, LevelBatch, LevelShapes, PointView,
    Rows, View, kernels,
};
use super::driver::Queue;
use super::engines::team_blocks;
use super::points::{self, Arrays, Levels, MAX_COUNT, Shape, SumKernels, Tensors};
use super::workspace::Workspace;
use crate::checker::{Backward, Checked, Forward, Output};
use crate::dtype::DType;
use crate::error::{Result, fail};
use crate::geometry::attention::Level;
use crate::geometry::attention::input::{LOCATIONS, SHAPES, VALUE, WEIGHTS};
use crate::tensor::Tensor;

/// For the arrays of a chunk, unless one image needs more. A chunk is then millions of points, which
/// fill a GPU.
const CHUNK_BYTES: usize = 512 << 20;

/// The bytes of workspace that one direction needs.
pub(crate) fn workspace_size(value: &Tensor, locations: &Tensor, backward: bool) -> Result<usize> {
    Workspace::size(|workspace| {
        let table = take_level_table(locations, workspace)?;
        if backward {
            Arrays::new(&chunk(value, locations, table, CHUNK_BYTES)?, |n| workspace.take(n));
        }
        Ok(())
    })
}

/// `levels` are given if the shapes were on the CPU, and so have been read and checked.
pub(crate) fn forward(levels: Option<&[Level]>, call: &Forward, ordinal: u32) -> Result<()> {
    let queue = Queue::open(ordinal, call.options())?;
    let value = call.input(VALUE);
    let table = take_level_table(call.input(LOCATIONS), &mut Workspace::lent(call.options()))?;
    if call.output().view().is_empty() {
        return Ok(());
    }
    make_level_table(&queue, levels, call, table)?;
    let map = View::input(value);
    let [_, _, heads, channels] = map.size;
    let output = View::output(call.output());
    let [image, query, channel, _] = output.stride;
    let output = View {
        size: [output.size[0], output.size[1], heads, channels],
        stride: [image, query, channels * channel, channel],
        ..output
    };
    let kernels = SumKernels {
        strided: kernels::attention_sum_strided,
        pairs: kernels::attention_sum_pairs,
        fours: kernels::attention_sum_fours,
    };
    let points = points_of(call, table, 0);
    let count = points.weights.outer.size[3] as usize * points.per_level as usize;
    let args = |sums| AttentionForward { sums, points };
    // SAFETY: the tensors were checked, and every level of the table lies within the value.
    unsafe { points::forward(&queue, kernels, value.dtype(), [map, output], count, args) }
}

/// `levels` are as for [`forward`].
pub(crate) fn backward(levels: Option<&[Level]>, call: &Backward, ordinal: u32) -> Result<()> {
    let queue = Queue::open(ordinal, call.options())?;
    let value = call.input(VALUE);
    let locations = call.input(LOCATIONS);
    let mut workspace = Workspace::lent(call.options());
    let table = take_level_table(locations, &mut workspace)?;
    let budget = call.options().tuning.scratch_limit.unwrap_or(CHUNK_BYTES).min(CHUNK_BYTES);
    let largest = chunk(value, locations, table, budget)?;
    let arrays = Arrays::new(&largest, |bytes| workspace.take(bytes));
    let [grad_value, grad_locations, grad_weights] = [VALUE, LOCATIONS, WEIGHTS]
        .map(|input| call.gradient(input).filter(|grad| !grad.view().is_empty()));
    let by_points = grad_locations.or(grad_weights).is_some();
    if !by_points && grad_value.is_none() {
        return Ok(());
    }
    make_level_table(&queue, levels, call, table)?;

    let [images, ..] = value.dims();
    let points_per_image = call.input(WEIGHTS).len() / images;
    for first in (0..images).step_by(largest.images) {
        let shape = Shape { images: largest.images.min(images - first), ..largest };
        let from_first =
            |view: View, tensor: &Tensor| View { data: image_at(tensor, first), ..view };
        let of_points = |grad: Option<Output>| {
            grad.map(|grad| point_view(grad.view(), first, grad.accumulates())).unwrap_or_default()
        };
        let args = AttentionBackward {
            points: points_of(call, table, first),
            list: arrays.list,
            grad_locations: of_points(grad_locations),
            grad_weights: of_points(grad_weights),
            count: (shape.images * points_per_image) as i64,
        };
        let grid = [team_blocks(args.count as usize, 1), 1];
        let [image_stride, row_stride, channel_stride, _] = View::input(call.grad_output()).stride;
        let tensors = Tensors {
            dtype: value.dtype(),
            rows: Rows {
                data: image_at(call.grad_output(), first),
                image_stride,
                row_stride,
                channel_stride,
                run: (shape.heads * shape.channels) as i64,
                run_stride: 0,
            },
            map: by_points.then(|| from_first(View::input(value), value)),
            grad_map: grad_value.map(|grad| from_first(View::output(grad), grad.view())),
        };
        // SAFETY: the tensors were checked, the arrays have room for a chunk, and every level of the
        // table lies within the value. The first kernel lists every point, with its query as its row.
        unsafe {
            queue.launch(kernels::attention_list_points, shape.real, grid, args)?;
            points::backward(&queue, &shape, &arrays, tensors)?;
            if by_points {
                queue.launch(kernels::attention_point_gradients, shape.real, grid, args)?;
            }
        }
    }
    Ok(())
}

fn take_level_table(locations: &Tensor, workspace: &mut Workspace) -> Result<u64> {
    let [_, _, _, levels, points, _] = point_dims(locations);
    if levels.max(1).saturating_mul(points.max(1)) > MAX_COUNT {
        fail!(
            Unsupported,
            "sampling_locations: has {levels} levels of {points} points, expected at most 2^30 in \
             all on a GPU"
        );
    }
    Ok(workspace.take((levels * size_of::<abi::Level>()) as u128))
}

fn point_dims(locations: &Tensor) -> [usize; 6] {
    locations.shape().try_into().expect("the rank was checked")
}

/// The shape of as many images as fit `budget`, and at least one.
fn chunk(value: &Tensor, locations: &Tensor, table: u64, budget: usize) -> Result<Shape> {
    let [images, pixels, heads, channels] = value.dims();
    let [_, queries, _, levels, points, _] = point_dims(locations);
    let shape = Shape {
        images: 1,
        heads,
        channels,
        pixels,
        levels: Levels::Table { address: table, count: levels },
        count: queries.saturating_mul(points),
        real: value.dtype().accumulator(),
    };
    let most = shape.most_images(["sampling_locations", "value"])?;
    let fitting = budget as u128 / shape.bytes_per_image().max(1);
    Ok(Shape { images: (fitting as usize).min(most).min(images).max(1), ..shape })
}

/// Levels from the CPU travel as the arguments of a kernel, which the driver copies at the launch. So
/// the caller's memory is not needed afterwards, and the call can be captured in a graph.
fn make_level_table(
    queue: &Queue,
    levels: Option<&[Level]>,
    call: &Checked,
    table: u64,
) -> Result<()> {
    let Some(levels) = levels else {
        let shapes = View::input(call.input(SHAPES));
        let args = LevelShapes { shapes, table, pixels: call.input(VALUE).dims()[1] as i64 };
        // SAFETY: the shapes are on the device, and the table has room for a level for each row.
        return unsafe { queue.launch(kernels::attention_read_levels, DType::U32, [1, 1], args) };
    };
    let mut batch = LevelBatch { to: table, ..LevelBatch::default() };
    // Only a backward call uses these numbers, and there they are known to fit.
    let mut first_cell = 0i32;
    for some in levels.chunks(batch.levels.len()) {
        for (to, &Level { start, height, width }) in batch.levels.iter_mut().zip(some) {
            let [start, height, width] = [start, height, width].map(|each| each as i32);
            *to = abi::Level { start, height, width, first_cell };
            let numbers = abi::Level::numbers(height as usize, width as usize);
            first_cell = first_cell.wrapping_add(numbers as i32);
        }
        batch.count = some.len() as i32;
        // SAFETY: the table has room for all the levels.
        unsafe { queue.launch(kernels::attention_store_levels, DType::U32, [1, 1], batch) }?;
        batch.to += size_of_val(&batch.levels) as u64;
    }
    Ok(())
}

fn image_at(tensor: &Tensor, image: usize) -> u64 {
    tensor.address(&[image]).expose_provenance() as u64
}

/// Locations, weights or their gradients, from the image `first` on.
fn point_view(tensor: &Tensor, first: usize, accumulate: bool) -> PointView {
    let stride = |axis| tensor.strides().get(axis).map_or(0, |&stride: &isize| stride as i64);
    let outer = View::input(tensor);
    PointView {
        outer: View { data: image_at(tensor, first), accumulate: accumulate.into(), ..outer },
        point_stride: stride(4),
        axis_stride: stride(5),
    }
}

fn points_of(call: &Checked, level_table: u64, first: usize) -> AttentionPoints {
    AttentionPoints {
        locations: point_view(call.input(LOCATIONS), first, false),
        weights: point_view(call.input(WEIGHTS), first, false),
        level_table,
        per_level: point_dims(call.input(LOCATIONS))[4] as i32,
        skips: call.options().skip_non_finite_points.into(),
    }
}
