//! Deformable convolution: sampling kernels around cuBLAS's GEMMs, a chunk of output pixels at a
//! time. The factors of every GEMM have the dtype of the features, so halves take tensor cores.
//!
//! The map, the output and their gradients are used in place if they are dense in NHWC and aligned,
//! and are otherwise copied through the workspace. The kernels and the GEMMs are the same either way,
//! so the layout never changes a bit.

mod backward;
mod chunk;
mod launcher;
mod layout;

pub(crate) use self::backward::backward;
use self::launcher::Launcher;
use self::layout::Layout;
use super::abi::{View, kernels};
use super::blas::Update;
use super::packing;
use crate::checker::Forward;
use crate::dtype::DType;
use crate::error::Result;
use crate::geometry::convolution::DeformConv;
use crate::geometry::convolution::input::BIAS;

/// The bytes of workspace that one direction needs for features of `dtype`.
pub(crate) fn workspace_size(conv: &DeformConv, dtype: DType, backward: bool) -> Result<usize> {
    Layout::size(conv, dtype, backward)
}

pub(crate) fn forward(conv: &DeformConv, call: &Forward, ordinal: u32) -> Result<()> {
    let launcher = Launcher::open(ordinal, conv, call, false)?;
    let at = &launcher.at;
    let output = View::output(call.output());
    let bias = call.optional(BIAS).map(View::input);
    launcher.pack_weights()?;
    for chunk in launcher.chunks() {
        chunk.pack_map()?;
        chunk.sample_columns()?;
        let pixels = chunk.output_pixels();
        let in_place =
            launcher.matrix_in_place(output, pixels.start).filter(|_| output.accumulate == 0);
        let products = in_place.unwrap_or(at.products);
        // A GEMM without terms writes nothing.
        let update = if bias.is_some() || conv.channels == 0 { Update::Add } else { Update::Write };
        let weights = launcher.weights(at.weights, launcher.dtype).transpose();
        // SAFETY: `products` has a row of `outputs` for each of the chunk's pixels, in the layout or
        // in the checked output, where they are the same pixels that `copy` would write. The bias
        // has `outputs` elements, and the weights and the columns are the layout's.
        unsafe {
            if update == Update::Add {
                chunk.by_slices(
                    kernels::deform_conv_fill_bias,
                    bias.unwrap_or_default(),
                    products,
                )?;
            }
            launcher.multiply([weights, chunk.columns(), chunk.products(products)], update)?;
            if in_place.is_none() {
                packing::copy(
                    &launcher.queue,
                    kernels::unpack_pixels,
                    launcher.dtype,
                    output,
                    pixels,
                    products,
                )?;
            }
        }
    }
    Ok(())
}
