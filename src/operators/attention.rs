//! Multi-scale deformable attention.

use std::slice::from_ref;

use super::operator::Operator;
use crate::checker::{
    self, Argument, Arguments, Backward, Checked, DTypes, Forward, Gradient, Input,
};
use crate::cpu::attention;
use crate::dtype::DType;
use crate::error::{Result, TryGrow, fail};
use crate::geometry::attention::input::{LOCATIONS, SHAPES, VALUE, WEIGHTS};
use crate::geometry::attention::{Level, MAX_PIXELS};
use crate::gpu;
use crate::options::Options;
use crate::tensor::{Device, Tensor, TensorMut};

/// The inputs of [`multi_scale_deformable_attention`]. Each but `spatial_shapes` may have its own
/// floating-point type.
#[derive(Clone, Copy, Debug)]
pub struct DeformableAttentionInputs<'a> {
    /// (N, S, heads, D): the pixels of each level in turn, row by row.
    pub value: Tensor<'a>,
    /// (L, 2) integers: each level's height and width. Their products add up to S.
    ///
    /// Or (L, 3), with each level's first pixel too. The levels may then lie anywhere within S, in
    /// any order, with gaps or overlaps. A pixel of no level gets a gradient of zero.
    ///
    /// In a call on a GPU it may be on the CPU, and is then read before the call returns. On the GPU,
    /// shapes that do not fit `value` cannot be reported without waiting, and make every result NaN.
    pub spatial_shapes: Tensor<'a>,
    /// (N, Q, heads, L, P, 2): x and then y, from 0 to 1 between the outer edges of a level.
    pub sampling_locations: Tensor<'a>,
    /// (N, Q, heads, L, P).
    pub attention_weights: Tensor<'a>,
}

/// The gradients to compute, each with the shape and dtype of its input. `None` skips one.
#[derive(Debug, Default)]
#[allow(missing_docs)]
pub struct DeformableAttentionGrads<'a> {
    pub value: Option<TensorMut<'a>>,
    pub sampling_locations: Option<TensorMut<'a>>,
    pub attention_weights: Option<TensorMut<'a>>,
}

impl<'a> DeformableAttentionInputs<'a> {
    fn slices(&self) -> [&[Tensor<'a>]; 4] {
        [&self.value, &self.spatial_shapes, &self.sampling_locations, &self.attention_weights]
            .map(from_ref)
    }
}

/// The shape of [`multi_scale_deformable_attention`]'s output: (N, Q, heads * D).
///
/// # Errors
/// If the two shapes do not fit each other.
pub fn multi_scale_deformable_attention_output_shape(
    value_shape: [usize; 4],
    sampling_locations_shape: [usize; 6],
) -> Result<[usize; 3]> {
    let [images, _, heads, channels] = value_shape;
    let [_, queries, _, levels, points, _] = sampling_locations_shape;
    if sampling_locations_shape != [images, queries, heads, levels, points, 2] {
        fail!(
            InvalidArgument,
            "sampling_locations: has shape {sampling_locations_shape:?}, expected \
             [{images}, Q, {heads}, L, P, 2] to go with value"
        );
    }
    match heads.checked_mul(channels).filter(|&width| isize::try_from(width).is_ok()) {
        Some(width) => Ok([images, queries, width]),
        None => fail!(InvalidArgument, "value: shape {value_shape:?} is too large to address"),
    }
}

/// The bytes of [`Options::workspace`] that [`multi_scale_deformable_attention`] needs for these
/// inputs, or with `backward` that [`multi_scale_deformable_attention_backward`] does. It is 0 on the
/// CPU. No element is read.
///
/// # Errors
/// If the inputs do not fit each other.
pub fn multi_scale_deformable_attention_workspace_size(
    value: &Tensor,
    sampling_locations: &Tensor,
    backward: bool,
) -> Result<usize> {
    let inputs = [from_ref(value), &[], from_ref(sampling_locations), &[]];
    let arguments =
        Arguments { described: DeformableAttention.inputs(), inputs: &inputs, gradients: &[] };
    checker::check_inputs(arguments)?;
    let locations = sampling_locations.shape().try_into().expect("the rank was checked");
    multi_scale_deformable_attention_output_shape(value.dims(), locations)?;
    match checker::common_device(arguments)? {
        Device::Cpu => Ok(0),
        Device::Cuda(_) => DeformableAttention.gpu_workspace(arguments, backward),
    }
}

/// For each query and head, the weighted sum of bilinear samples of the levels of `value`. A point
/// lies at `location * size - 0.5` in pixels, and each level is surrounded by zeros. On a GPU it
/// needs a [workspace](multi_scale_deformable_attention_workspace_size).
///
/// `output` has the dtype of `value` and the shape from
/// [`multi_scale_deformable_attention_output_shape`].
///
/// # Errors
/// If an argument does not fit the others. Nothing has then been written.
pub fn multi_scale_deformable_attention(
    inputs: &DeformableAttentionInputs,
    output: TensorMut,
    options: &Options,
) -> Result<()> {
    DeformableAttention.forward(&inputs.slices(), output, options)
}

/// The gradients of [`multi_scale_deformable_attention`].
///
/// # Errors
/// As for [`multi_scale_deformable_attention`].
pub fn multi_scale_deformable_attention_backward(
    grad_output: Tensor,
    inputs: &DeformableAttentionInputs,
    grads: DeformableAttentionGrads,
    options: &Options,
) -> Result<()> {
    let DeformableAttentionGrads { value, sampling_locations, attention_weights } = grads;
    let gradients = [&[value][..], &[], &[sampling_locations], &[attention_weights]];
    DeformableAttention.backward(grad_output, &inputs.slices(), &gradients, options)
}

/// The operator has no parameters.
struct DeformableAttention;

impl Operator for DeformableAttention {
    type OutputShape = [usize; 3];

    fn inputs(&self) -> &'static [Input] {
        const INPUTS: [Input; 4] = [
            Input::new("value", &["N", "S", "heads", "D"]),
            Input {
                dtypes: DTypes::Integer,
                gradient: Gradient::Zero,
                may_be_on_cpu: true,
                ..Input::new("spatial_shapes", &["L", "2 or 3"])
            },
            Input::new("sampling_locations", &["N", "Q", "heads", "L", "P", "2"]),
            Input::new("attention_weights", &["N", "Q", "heads", "L", "P"]),
        ];
        &INPUTS
    }

    /// Every call has the features, so [`output`](Self::output) checks all there is.
    fn check_fit(&self, _: Arguments) -> Result<()> {
        Ok(())
    }

    fn output(&self, value: Argument, arguments: Arguments) -> Result<([usize; 3], DType)> {
        let locations = arguments.one(LOCATIONS).tensor.shape();
        let locations: [usize; 6] = locations.try_into().expect("the rank was checked");
        let shape = multi_scale_deformable_attention_output_shape(value.tensor.dims(), locations)?;
        let [.., levels, _, _] = locations;
        let shapes = arguments.one(SHAPES).tensor.shape();
        if shapes != [levels, 2] && shapes != [levels, 3] {
            fail!(
                InvalidArgument,
                "spatial_shapes: has shape {shapes:?}, expected [{levels}, 2] or [{levels}, 3]"
            );
        }
        arguments.one(WEIGHTS).expect_shape(&locations[..5])?;
        let [_, pixels, ..] = value.tensor.dims();
        if pixels > MAX_PIXELS {
            fail!(InvalidArgument, "value: has {pixels} pixels, expected at most {MAX_PIXELS}");
        }
        Ok((shape, value.tensor.dtype()))
    }

    fn forward_cpu(&self, call: &Forward) -> Result<()> {
        attention::forward(&read_levels(call.input(SHAPES), call.input(VALUE))?, call)
    }

    fn backward_cpu(&self, call: &Backward) -> Result<()> {
        attention::backward(&read_levels(call.input(SHAPES), call.input(VALUE))?, call)
    }

    fn gpu_workspace(&self, arguments: Arguments, backward: bool) -> Result<usize> {
        let [value, locations] = [VALUE, LOCATIONS].map(|input| arguments.one(input).tensor);
        gpu::attention::workspace_size(value, locations, backward)
    }

    fn forward_gpu(&self, call: &Forward, ordinal: u32) -> Result<()> {
        gpu::attention::forward(levels_at_hand(call)?.as_deref(), call, ordinal)
    }

    fn backward_gpu(&self, call: &Backward, ordinal: u32) -> Result<()> {
        gpu::attention::backward(levels_at_hand(call)?.as_deref(), call, ordinal)
    }
}

/// The levels of a call on a GPU, unless reading them would mean waiting for it.
fn levels_at_hand(call: &Checked) -> Result<Option<Vec<Level>>> {
    let shapes = call.input(SHAPES);
    let at_hand = shapes.device() == Device::Cpu || shapes.is_empty();
    at_hand.then(|| read_levels(shapes, call.input(VALUE))).transpose()
}

/// The levels that `shapes` describes, once they are checked against the pixels of `value`.
fn read_levels(shapes: &Tensor, value: &Tensor) -> Result<Vec<Level>> {
    let [count, columns, ..] = shapes.dims();
    let has_starts = columns == 3;
    let [_, pixels, ..] = value.dims();
    let mut levels = Vec::new();
    levels.try_reserve_exact(count)?;
    let mut total = 0u128;
    for row in 0..count {
        let sides = [0, 1].map(|axis| shapes.get([row, axis]));
        let [height, width] = sides;
        if sides.iter().any(|side| !(0.0..=MAX_PIXELS as f64).contains(side)) {
            fail!(
                InvalidArgument,
                "spatial_shapes: row {row} is [{height}, {width}], expected sides from 0 to \
                 {MAX_PIXELS}"
            );
        }
        let start = if has_starts { shapes.get([row, 2]) } else { total as f64 };
        let end = start + height * width;
        if has_starts && (start < 0.0 || end > pixels as f64) {
            fail!(
                InvalidArgument,
                "spatial_shapes: level {row} has the pixels from {start} to {end}, expected them \
                 within the {pixels} of value"
            );
        }
        // A start that is cut short here makes the total wrong too.
        levels.try_push(Level {
            start: start as u32,
            height: height as u32,
            width: width as u32,
        })?;
        total += height as u128 * width as u128;
    }
    if !has_starts && total != pixels as u128 {
        fail!(
            InvalidArgument,
            "spatial_shapes: the levels add up to {total} pixels, expected the {pixels} of value"
        );
    }
    Ok(levels)
}
