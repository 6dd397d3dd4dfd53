//! Views of `ndarray`'s arrays, with their shapes and strides. Nothing is copied.

use ndarray::{ArrayBase, ArrayRef, ArrayView, ArrayViewMut, Data, DataMut, Dimension};

use crate::dtype::Element;
use crate::error::{Error, Result};
use crate::tensor::{Device, Tensor, TensorMut};

impl<'a, T: Element, D: Dimension> TryFrom<ArrayView<'a, T, D>> for Tensor<'a> {
    type Error = Error;

    fn try_from(view: ArrayView<'a, T, D>) -> Result<Self> {
        let data = view.as_ptr().cast();
        // SAFETY: an `ArrayView<'a>` is a shared borrow, for `'a`, of the elements that its pointer,
        // shape and strides name, all in one allocation.
        unsafe { Self::from_raw(data, T::DTYPE, Device::Cpu, view.shape(), Some(view.strides())) }
    }
}

impl<'a, T: Element, D: Dimension> TryFrom<ArrayViewMut<'a, T, D>> for TensorMut<'a> {
    type Error = Error;

    fn try_from(mut view: ArrayViewMut<'a, T, D>) -> Result<Self> {
        let data = view.as_mut_ptr().cast();
        // SAFETY: an `ArrayViewMut<'a>` is an exclusive borrow, for `'a`, of initialised elements in
        // one allocation, and this one is consumed.
        unsafe { Self::from_raw(data, T::DTYPE, Device::Cpu, view.shape(), Some(view.strides())) }
    }
}

impl<'a, T: Element, D: Dimension> TryFrom<&'a ArrayRef<T, D>> for Tensor<'a> {
    type Error = Error;

    fn try_from(array: &'a ArrayRef<T, D>) -> Result<Self> {
        array.view().try_into()
    }
}

impl<'a, T: Element, D: Dimension> TryFrom<&'a mut ArrayRef<T, D>> for TensorMut<'a> {
    type Error = Error;

    fn try_from(array: &'a mut ArrayRef<T, D>) -> Result<Self> {
        array.view_mut().try_into()
    }
}

impl<'a, S: Data<Elem: Element>, D: Dimension> TryFrom<&'a ArrayBase<S, D>> for Tensor<'a> {
    type Error = Error;

    fn try_from(array: &'a ArrayBase<S, D>) -> Result<Self> {
        array.view().try_into()
    }
}

/// An `ArcArray` or `CowArray` that shares its elements is first given a copy of its own.
impl<'a, S: DataMut<Elem: Element>, D: Dimension> TryFrom<&'a mut ArrayBase<S, D>>
    for TensorMut<'a>
{
    type Error = Error;

    fn try_from(array: &'a mut ArrayBase<S, D>) -> Result<Self> {
        array.view_mut().try_into()
    }
}
