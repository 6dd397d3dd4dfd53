//! Views that must not come into being, since the engines trust those that do.

use roikit::ErrorKind::InvalidArgument;
use roikit::{DType, Device, Tensor, TensorMut};

use crate::harness::assert_refused;

#[test]
fn a_view_must_lie_inside_its_slice() {
    let data = [0.0f32; 12];
    Tensor::strided(&data, 11, &[3, 4], &[-4, -1]).unwrap();
    for (offset, strides) in [(1, [4, 1]), (10, [-4, -1]), (0, [5, 1]), (12, [0, 0])] {
        assert_refused(Tensor::strided(&data, offset, &[3, 4], &strides), InvalidArgument, &["12"]);
    }
    assert_refused(Tensor::new(&data, &[2, 5]), InvalidArgument, &["10", "12"]);
    assert_refused(Tensor::nhwc(&data, [1, 2, 3, 4]), InvalidArgument, &["12"]);
}

#[test]
fn nhwc_takes_the_shape_as_it_is_stored() -> roikit::Result<()> {
    // One row of three pixels, each with two channels. The bins' centers are the last two pixels.
    let map = [1.0f32, 10.0, 2.0, 20.0, 3.0, 30.0];
    let rois = [0.5f32, -0.5, 2.5, 0.5];
    let params = roikit::RoiAlignParams::new([1, 2]).sampling_ratio(1);
    let mut pooled = [0.0f32; 4];
    let map = Tensor::nhwc(&map, [1, 1, 3, 2])?;
    let rois = Tensor::new(&rois, &[1, 4])?;
    let output = TensorMut::nhwc(&mut pooled, [1, 1, 2, 2])?;
    roikit::roi_align(map, rois, &params, output, &Default::default())?;
    assert_eq!(pooled, [2.0, 20.0, 3.0, 30.0]);
    Ok(())
}

#[test]
fn ranks_must_agree_and_sizes_must_not_wrap() {
    let data = [0.0f32; 1];
    assert_refused(Tensor::new(&data, &[1; 7]), InvalidArgument, &["7 dimensions"]);
    assert_refused(Tensor::strided(&data, 0, &[1, 1], &[1]), InvalidArgument, &["strides"]);
    let root = 1 << (usize::BITS / 2);
    for result in [
        Tensor::new(&data, &[root, root]),
        Tensor::nhwc(&data, [usize::MAX; 4]),
        Tensor::strided(&data, 0, &[root, root], &[0, 0]),
        Tensor::strided(&data, 0, &[3], &[isize::MIN]),
    ] {
        assert_refused(result, InvalidArgument, &["too large"]);
    }
}

#[test]
fn a_pointer_must_be_aligned_and_not_null() {
    let data = [0.0f32; 4];
    let odd = data.as_ptr().cast::<u8>().wrapping_add(2);
    for (pointer, word) in [(std::ptr::null(), "null"), (odd, "aligned")] {
        // SAFETY: no view is made, or the test fails before using it.
        let result = unsafe { Tensor::from_raw(pointer, DType::F32, Device::Cpu, &[2], None) };
        assert_refused(result, InvalidArgument, &[word]);
    }
}

#[test]
fn an_output_must_not_overlap_itself() {
    let mut data = [0.0f32; 12];
    for strides in [[0, 1], [4, 0], [3, 1], [1, 2]] {
        let result = TensorMut::strided(&mut data, 0, &[3, 4], &strides);
        assert_refused(result, InvalidArgument, &["overlaps itself"]);
    }
}
