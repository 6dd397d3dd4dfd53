//! What both directions of a convolution queue their work with.

use std::ops::Range;

use super::layout::Layout;
use crate::checker::Checked;
use crate::dtype::DType;
use crate::error::Result;
use crate::geometry::convolution::DeformConv;
use crate::geometry::convolution::input::{DATA, WEIGHT};
use crate::gpu::abi::{self, Clearing, ConvWeights, Kernel, View, kernels};
use crate::gpu::blas::{Blas, Matrices, Update};
use crate::gpu::driver::Queue;
use crate::gpu::engines::team_blocks;
use crate::gpu::workspace::ALIGNMENT;

pub(super) struct Launcher<'a> {
    pub conv: &'a DeformConv,
    pub call: &'a Checked<'a>,
    /// That of the features, and of every GEMM's factors.
    pub dtype: DType,
    pub at: Layout,
    blas: Blas,
    pub queue: Queue,
}

impl<'a> Launcher<'a> {
    /// Queues nothing, so that what is missing is found before anything is written.
    pub fn open(
        ordinal: u32,
        conv: &'a DeformConv,
        call: &'a Checked<'a>,
        backward: bool,
    ) -> Result<Self> {
        let options = call.options();
        let queue = Queue::open(ordinal, options)?;
        let dtype = call.input(DATA).dtype();
        let at = Layout::new(conv, dtype, backward, options)?;
        let blas = Blas::open(&queue, at.blas.clone(), options.allow_tf32)?;
        Ok(Self { conv, call, dtype, at, blas, queue })
    }

    /// The address of a pixel of the map or its gradient, if the kernels can use it in place.
    pub fn map_in_place(&self, tensor: View, pixel: usize) -> Option<u64> {
        self.packed_from(tensor, pixel).filter(|at| at.is_multiple_of(abi::VECTOR_BYTES as u64))
    }

    /// The same for the output or its gradient, and cuBLAS. That chooses its kernels by alignment, so
    /// a tensor that is less aligned than the workspace's arrays could give other bits.
    pub fn matrix_in_place(&self, tensor: View, pixel: usize) -> Option<u64> {
        self.packed_from(tensor, pixel).filter(|at| at.is_multiple_of(ALIGNMENT as u64))
    }

    /// The address of a pixel, if the tensor of features is dense in NHWC.
    fn packed_from(&self, tensor: View, pixel: usize) -> Option<u64> {
        let mut dense = 1;
        for axis in [1, 3, 2, 0] {
            let size = tensor.size[axis];
            if size == 0 || size > 1 && tensor.stride[axis] != dense {
                return None;
            }
            dense *= size;
        }
        Some(tensor.data + (pixel * tensor.dims()[1] * self.dtype.size()) as u64)
    }

    /// The weights or their gradients, with a column for each output.
    pub fn weights(&self, address: u64, dtype: DType) -> Matrices {
        let size @ [rows, outputs] =
            [self.conv.taps() * self.conv.group_channels(), self.conv.group_outputs()];
        Matrices { address, dtype, size, steps: [rows, rows * outputs], transposed: false }
    }

    pub fn pack_weights(&self) -> Result<()> {
        let weight = View::input(self.call.input(WEIGHT));
        // SAFETY: these are the call's weights, and the layout's array for them.
        unsafe {
            self.reorder(kernels::deform_conv_pack_weights, self.dtype, weight, self.at.weights)
        }
    }

    /// Copies weights or their gradients, in the kernel's direction.
    ///
    /// # Safety
    /// `tensor` has the shape of the weights, `packed` has as many elements of `dtype`, and whichever
    /// the kernel writes is writable.
    pub unsafe fn reorder(
        &self,
        kernel: Kernel<ConvWeights>,
        dtype: DType,
        tensor: View,
        packed: u64,
    ) -> Result<()> {
        let blocks = team_blocks(self.call.input(WEIGHT).len(), 1);
        let args = ConvWeights { tensor, packed, run: self.at.run as i64 };
        // SAFETY: the kernel touches each weight and its place in `packed`, which both exist.
        unsafe { self.queue.launch(kernel, dtype, [blocks, 1], args) }
    }

    /// # Safety
    /// `bytes` are whole arrays of the layout.
    pub unsafe fn clear(&self, bytes: Range<u64>) -> Result<()> {
        let vectors = (bytes.end - bytes.start) as usize / abi::VECTOR_BYTES;
        let args = Clearing { to: bytes.start, vectors: vectors as i64 };
        // SAFETY: the layout's arrays are writable, aligned, and whole vectors.
        unsafe {
            self.queue.launch(
                kernels::clear_vectors,
                DType::U32,
                [team_blocks(vectors, 1), 1],
                args,
            )
        }
    }

    /// # Safety
    /// As for [`Blas::multiply`], for the convolution's groups. Sizes that follow from the
    /// convolution's and from a chunk's fit an `int`, as the layout has checked.
    pub unsafe fn multiply(&self, matrices: [Matrices; 3], update: Update) -> Result<()> {
        // SAFETY: the two functions have the same preconditions.
        unsafe { self.blas.multiply(self.conv.groups, matrices, update) }
    }
}
