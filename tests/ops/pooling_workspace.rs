//! The optional GPU workspace of the operators that pool boxes.

use std::ptr::null_mut;

use roikit::DType::{F16, F32, U8};
use roikit::{DType, Device, ErrorKind, Result, Tensor, pooling_workspace_size};

use crate::harness::assert_refused;

const MAP: [usize; 4] = [2, 8, 40, 50];
const GPU: Device = Device::Cuda(0);

fn size(dtype: DType, device: Device, strides: Option<&[isize]>, output: [usize; 4]) -> usize {
    // SAFETY: no element is read.
    let map = unsafe { Tensor::from_raw(4096 as *mut _, dtype, device, &MAP, strides) };
    pooling_workspace_size(&map.unwrap(), output).unwrap()
}

#[test]
fn it_is_the_size_of_the_map_where_a_copy_pays() {
    let output = [100, 8, 7, 7];
    assert_eq!(size(F32, GPU, None, output), 32_000 * 4 + 255);
    assert_eq!(size(F16, GPU, None, output), 32_000 * 2 + 255);
    assert_eq!(size(F32, Device::Cpu, None, output), 0);
    assert_eq!(size(U8, GPU, None, output), 0);
    assert_eq!(size(F32, GPU, Some(&[16_000, 1, 400, 8]), output), 0, "it is NHWC already");
    assert_eq!(size(F32, GPU, None, [2, 8, 7, 7]), 0, "little of the map is read");
    assert_eq!(size(F32, GPU, None, [1000, 2, 2, 2]), 0, "the bins are position-sensitive");
}

#[test]
fn a_map_of_another_rank_is_refused() -> Result<()> {
    // SAFETY: an empty view may have any pointer.
    let map = unsafe { Tensor::from_raw(null_mut(), F32, GPU, &[0, 8, 40], None) }?;
    assert_refused(pooling_workspace_size(&map, MAP), ErrorKind::InvalidArgument, &["data"]);
    Ok(())
}

mod gpu {
    use roikit::{CropAndResizeParams, DeformPsroiPoolParams, RoiAlignMode, RoiAlignParams};

    use super::{F16, F32};
    use crate::harness::gpu::{Altered, Gpu};
    use crate::harness::{Call, Operator, Plan};
    use crate::{crop, deform_pool, roi_align, rotated};

    const SHAPE: [usize; 4] = [2, 24, 9, 11];

    /// `copies` says whether each direction writes to a workspace that is large enough.
    fn check(case: &impl Operator, copies: [bool; 2]) {
        for dtype in [F32, F16] {
            let bytes = SHAPE.iter().product::<usize>() * dtype.size() + 255;
            for (call, is_used) in Call::both(case, dtype).into_iter().zip(copies) {
                let without = call.check(&Gpu::Bare, Plan::NCHW);
                for (bytes, is_used) in [(bytes, is_used), (bytes - 1, false)] {
                    let with = call.run(&Altered::Lending { bytes, is_used }, Plan::NCHW);
                    with.iter().zip(&without).for_each(|(a, b)| a.assert_same_bits(b, &call));
                }
            }
        }
    }

    #[test]
    #[ignore = "needs a GPU, or the stand-in: make test-cuda"]
    fn a_copy_of_the_map_changes_no_bit() {
        let mean = RoiAlignParams::new([3, 3]);
        let upright = |params| roi_align::Case::scattered(SHAPE, 6, params);
        check(&upright(mean), [false, false]);
        check(&upright(mean.mode(RoiAlignMode::Max)), [true, true]);
        check(&upright(mean.rois_gradient(true)), [false, true]);
        check(&crop::Case::scattered(SHAPE, 6, CropAndResizeParams::new([3, 3])), [false, true]);
        let params = roikit::RoiAlignRotatedParams::new([3, 3]);
        check(&rotated::Case::scattered(SHAPE, 6, params), [true, false]);
        let params = DeformPsroiPoolParams::new([3, 3]).sample_per_part(2).trans_std(0.25);
        check(&deform_pool::Case::scattered(SHAPE, 6, params).moved(3, 0, F32), [true, true]);
    }
}
