//! Takes the place of `driver` without the Cargo feature `cuda`. No queue can be opened, so a call
//! on a GPU is checked and then refused, as in a build that found no nvcc.

use super::abi::{Field, Grid, Kernel};
use crate::dtype::DType;
use crate::error::{Error, ErrorKind, Result};
use crate::options::Options;
use crate::tensor::Device;

fn refusal() -> Error {
    let reason = "this build has no GPU kernels, as the Cargo feature `cuda` is off";
    Error::new(ErrorKind::Unsupported, reason.to_owned())
}

pub(crate) enum Queue {}

impl Queue {
    pub fn open(ordinal: u32, _: &Options) -> Result<Self> {
        Err(refusal().about(&Device::Cuda(ordinal).to_string()))
    }

    pub(super) fn identity(&self) -> (u64, usize) {
        match *self {}
    }

    pub(super) fn multiprocessors(&self) -> usize {
        match *self {}
    }

    /// # Safety
    /// It cannot be called. The signature is that of the driver's.
    pub(super) unsafe fn launch<Args: Field>(
        &self,
        _: Kernel<Args>,
        _: DType,
        _: impl Into<Grid>,
        _: Args,
    ) -> Result<()> {
        match *self {}
    }
}

#[cfg(feature = "capi")]
pub(crate) enum Event {}

#[cfg(feature = "capi")]
impl Event {
    /// # Safety
    /// It cannot be called. The signature is that of the driver's.
    pub unsafe fn record(queue: &Queue) -> Result<Option<Self>> {
        match *queue {}
    }

    pub fn is_pending(&self) -> bool {
        match *self {}
    }
}

pub(crate) fn device_of(_: *const u8) -> Result<Device> {
    Err(refusal())
}

pub(crate) fn state() -> String {
    format!("unavailable: {}", refusal())
}
