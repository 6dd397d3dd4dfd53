//! Tensors made from `ndarray`'s arrays and views.

use ndarray::{Array2, Array4, ArrayD, ArrayRef2, ArrayRef4, ShapeBuilder, array, s};
use roikit::ErrorKind::InvalidArgument;
use roikit::{DType, Options, Result, RoiAlignParams, Tensor, TensorMut, f16, roi_align};

use crate::harness::assert_refused;

const POOLED: [usize; 4] = [2, 5, 2, 3];

fn map() -> Array4<f32> {
    Array4::from_shape_fn([2, 5, 8, 8], |(n, c, y, x)| (n * 1000 + c * 100 + y * y + x) as f32)
}

fn rois() -> Array2<f32> {
    array![[1.0, 0.5, 1.0, 3.0, 6.5], [0.0, 1.0, 0.0, 2.5, 3.0]]
}

fn pool(map: Tensor, rois: &ArrayRef2<f32>, output: TensorMut) -> Result<()> {
    roi_align(map, rois.try_into()?, &RoiAlignParams::new([2, 3]), output, &Options::default())
}

/// The result for a dense copy of `map`, made without the conversions for the map and the output.
fn expected(map: &ArrayRef4<f32>) -> Result<Array4<f32>> {
    let dense: Vec<f32> = map.iter().copied().collect();
    let mut pooled = vec![f32::NAN; POOLED.iter().product()];
    pool(Tensor::new(&dense, map.shape())?, &rois(), TensorMut::new(&mut pooled, &POOLED)?)?;
    Ok(Array4::from_shape_vec(POOLED, pooled).unwrap())
}

#[test]
fn any_view_is_an_input() -> Result<()> {
    let map = map();
    let row = map.slice(s![.., .., 3..4, ..]);
    let mut rois_by_column = Array2::zeros((2, 5).f());
    rois_by_column.assign(&rois());
    for view in [
        map.view(),
        map.slice(s![..;-1, ..;-1, 1.., ..;-2]),
        map.view().permuted_axes([0, 1, 3, 2]),
        row.broadcast([2, 5, 7, 8]).unwrap(),
    ] {
        let mut pooled = Array4::<f32>::zeros(POOLED);
        pool(view.try_into()?, &rois_by_column, (&mut pooled).try_into()?)?;
        assert_eq!(pooled, expected(&view)?);
    }
    Ok(())
}

#[test]
fn an_output_view_leaves_the_rest_of_its_array_alone() -> Result<()> {
    let map = map();
    let part = s![..;-1, 1..;2, ..;-1, 2..5];
    let mut whole = Array4::from_elem([2, 11, 2, 6], -1.0f32);
    let mut wanted = whole.clone();
    wanted.slice_mut(part).assign(&expected(&map)?);
    pool((&map).try_into()?, &rois(), whole.slice_mut(part).try_into()?)?;
    assert_eq!(whole, wanted);
    Ok(())
}

#[test]
fn a_shared_array_is_copied_before_it_is_written() -> Result<()> {
    let map = map();
    let original = Array4::<f32>::zeros(POOLED).into_shared();
    let mut pooled = original.clone();
    pool((&map).try_into()?, &rois(), (&mut pooled).try_into()?)?;
    assert_eq!(pooled, expected(&map)?);
    assert!(original.iter().all(|&value| value == 0.0));
    Ok(())
}

#[test]
fn a_reference_to_any_array_is_an_output() -> Result<()> {
    let map = map();
    let mut pooled = Array4::<f32>::zeros(POOLED.f());
    let reference: &mut ArrayRef4<f32> = &mut pooled;
    pool((&map).try_into()?, &rois(), reference.try_into()?)?;
    assert_eq!(pooled, expected(&map)?);
    Ok(())
}

#[test]
fn the_dtype_and_a_dynamic_shape_carry_over() -> Result<()> {
    let empty = ArrayD::<f16>::default(vec![3, 0, 2]);
    let tensor = Tensor::try_from(&empty)?;
    assert_eq!((tensor.dtype(), tensor.shape()), (DType::F16, &[3, 0, 2][..]));
    let mut deep = ArrayD::<u8>::zeros(vec![1; 7]);
    assert_refused(Tensor::try_from(&deep), InvalidArgument, &["7 dimensions"]);
    assert_refused(TensorMut::try_from(&mut deep), InvalidArgument, &["7 dimensions"]);
    Ok(())
}

#[test]
fn an_output_between_the_elements_of_an_input_is_refused() -> Result<()> {
    let mut both = Array4::<f32>::zeros([2, 5, 2, 6]);
    let (even, odd) = both.multi_slice_mut((s![.., .., .., ..;2], s![.., .., .., 1..;2]));
    let result = pool((&even).try_into()?, &rois(), odd.try_into()?);
    assert_refused(result, InvalidArgument, &["output", "overlaps"]);
    Ok(())
}
