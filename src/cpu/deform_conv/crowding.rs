//! Whether the map's gradient must be [carried](crate::cpu::carry), because the offsets send thousands
//! of samples to one pixel. Counting them all would slow every call, so a few are drawn. Which ones
//! depends on the shapes alone.

use crate::cpu::carry::MAX_TERMS;
use crate::error::{Result, TryGrow};
use crate::geometry::convolution::DeformConv;
use crate::tensor::Tensor;

/// One sample is drawn from each run of this many.
const RUN: usize = 256;
/// So many drawn samples between the same four pixels make a crowd. That stands for about 1,500 of
/// all, and a pixel must take several times as many to lose 1e-4 of its sum.
const CROWD: usize = 6;

pub(super) fn is_crowded(conv: &DeformConv, offset: &Tensor) -> Result<bool> {
    let samples = conv.taps().saturating_mul(conv.output_pixels());
    if samples <= 2 * MAX_TERMS {
        return Ok(false);
    }
    let mut pixels = Vec::new();
    for image in 0..conv.images {
        for offset_group in 0..conv.offset_groups {
            pixels.clear();
            for run in 0..samples / RUN {
                // Fibonacci hashing, so that the draws follow no row or column of the output.
                let within = (run as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - RUN.ilog2());
                let first =
                    first_pixel(conv, offset, [image, offset_group], run * RUN + within as usize);
                first.map_or(Ok(()), |pixel| pixels.try_push(pixel))?;
            }
            pixels.sort_unstable();
            if pixels.windows(CROWD).any(|drawn| drawn[0] == drawn[CROWD - 1]) {
                return Ok(true);
            }
        }
    }
    Ok(false)
}

/// The first of the pixels around a sample that is on the map. `index` counts the samples of one
/// offset group of one image, tap by tap.
fn first_pixel(
    conv: &DeformConv,
    offset: &Tensor,
    [image, offset_group]: [usize; 2],
    index: usize,
) -> Option<usize> {
    let (tap, pixel) = (index / conv.output_pixels(), index % conv.output_pixels());
    let place = [pixel / conv.output_size[1], pixel % conv.output_size[1]];
    let shift = conv.shift(tap);
    let [row, column] = [0, 1].map(|axis| {
        let origin = (place[axis] * conv.stride[axis]) as f64 - conv.padding[axis] as f64;
        let channel = 2 * (offset_group * conv.taps() + tap) + axis;
        let at = origin + shift[axis] as f64 + offset.get([image, channel, place[0], place[1]]);
        let first = at as usize;
        (at > -1.0 && first < conv.map_size[axis]).then_some(first)
    });
    Some(row? * conv.map_size[1] + column?)
}
