//! A call through the C functions, with its tensors described in any of the ways that C allows, or
//! with one fault in a description.

use std::cell::{Cell, RefCell};
use std::ptr::{null, null_mut};

use arbitrary::Unstructured;
use roikit::{DType, Result};

use super::draw::Draw;
use crate::harness::guard::{Edge, Fenced};
use crate::harness::{Body, Buffer, Buffers, Plan, Target, last_error};

/// `roikit_tensor`.
#[repr(C)]
pub struct Descriptor {
    data: *mut u8,
    device: [i32; 2],
    ndim: i32,
    code: u8,
    bits: u8,
    lanes: u16,
    shape: *const i64,
    strides: *const i64,
    byte_offset: u64,
}

pub type T = *const Descriptor;
/// A struct of parameters or options, as its words.
pub type P = *const u64;

pub const OK: i32 = 0;
pub const INVALID_ARGUMENT: i32 = 1;
pub const INVALID_TYPE: i32 = 2;
const SKIP: i32 = 2;

/// A C function's arguments. Each list goes on with nulls, for tensors that are optional.
pub struct Arguments {
    /// Null in a forward call.
    pub grad_output: T,
    pub inputs: Vec<T>,
    pub params: P,
    pub outputs: Vec<T>,
    pub reqs: Vec<i32>,
    pub options: P,
}

/// An operator's C functions.
pub trait InC {
    /// The words of its parameters, after the size.
    fn words(&self) -> Vec<u64>;

    /// # Safety
    /// The arguments are as the header asks, or wrong in a way that it promises to refuse.
    unsafe fn call(&self, arguments: Arguments) -> i32;
}

/// A descriptor with the lists that it points to.
struct Described {
    tensor: Descriptor,
    shape: Vec<i64>,
    strides: Vec<i64>,
}

impl Described {
    fn new(fenced: &Fenced, source: &mut Unstructured) -> Self {
        let Buffer { dtype, shape, strides, first, .. } = &*fenced.buffer;
        let shape: Vec<_> = shape.iter().map(|&len| len as i64).collect();
        let mut strides: Vec<_> = strides.iter().map(|&stride| stride as i64).collect();
        let dense = (0..shape.len()).all(|i| strides[i] == shape[i + 1..].iter().product());
        // The stride of a lone element means nothing.
        let lone = source.pick(&[1, 0, -7, i64::MAX, i64::MIN]);
        (0..shape.len()).filter(|&i| shape[i] == 1).for_each(|i| strides[i] = lone);
        let byte_offset = source.pick(&[0, 1, 64]);
        let data = fenced.storage().wrapping_add(first * dtype.size()).wrapping_sub(byte_offset);
        let tensor = Descriptor {
            data: if shape.contains(&0) && source.flip() { null_mut() } else { data },
            device: [1, 0],
            ndim: shape.len() as i32,
            code: match dtype {
                DType::BF16 => 4,
                DType::F16 | DType::F32 | DType::F64 => 2,
                DType::U8 | DType::U16 | DType::U32 | DType::U64 => 1,
                _ => 0,
            },
            bits: 8 * dtype.size() as u8,
            lanes: 1,
            shape: null(),
            strides: if dense && source.flip() { null() } else { strides.as_ptr() },
            byte_offset: byte_offset as u64,
        };
        Self { tensor: Descriptor { shape: shape.as_ptr(), ..tensor }, shape, strides }
    }

    /// Makes the description one that must be refused.
    fn spoil(&mut self, is_output: bool, source: &mut Unstructured) {
        let Self { tensor, shape, strides } = self;
        let filled = !shape.contains(&0);
        let long = shape.iter().position(|&len| len > 1).filter(|_| filled);
        match (source.int(0..10), long) {
            (0, _) => tensor.ndim = source.pick(&[-1, 7, i32::MAX, i32::MIN]),
            (1, _) => tensor.code = source.pick(&[3, 5, 6, 255]),
            (2, _) => tensor.bits = source.pick(&[0, 1, 24, 128]),
            (3, _) => tensor.device[0] = source.pick(&[0, -1, 4, 7]),
            (4, _) => tensor.shape = null(),
            (5, _) if filled => tensor.data = null_mut(),
            (6, _) if filled && tensor.bits > 8 => tensor.byte_offset += 1,
            (7, Some(axis)) => {
                let steps = [i64::MIN, i64::MAX, 1 << 61, 0];
                strides[axis] = source.pick(&steps[..3 + usize::from(is_output)]);
                tensor.strides = strides.as_ptr();
            }
            (8, Some(axis)) => {
                shape[axis] = source.pick(&[-1, i64::MIN, i64::MAX]);
                tensor.shape = shape.as_ptr();
            }
            _ => tensor.lanes = source.pick(&[0, 2, u16::MAX]),
        }
    }
}

/// What is done to a call on its way to C.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Twist {
    None,
    /// One argument is made wrong.
    Fault,
    /// One size becomes vast in each empty tensor that has it. That needs no memory.
    Vast,
}

/// Runs the C function in place of the Rust one, and keeps its status and message.
pub struct ThroughC<'a> {
    pub operator: &'a dyn InC,
    pub is_backward: bool,
    pub plan: Plan,
    pub twist: Twist,
    /// The bytes that decide the details.
    pub bytes: &'a [u8],
    pub status: Cell<i32>,
    pub message: RefCell<String>,
}

impl std::fmt::Debug for ThroughC<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let status = self.status.get();
        let message = self.message.borrow();
        write!(f, "C with the twist {:?}: status {status}, {message:?}", self.twist)
    }
}

impl Target for ThroughC<'_> {
    fn run(&self, buffers: &mut Buffers, _: Body) -> Result<()> {
        let source = &mut Unstructured::new(self.bytes);
        let Buffers { inputs, outputs, .. } = buffers;
        let input_count = inputs.len();
        let edge = source.pick(&[Edge::End, Edge::Start]);
        let fenced = [Fenced::all(inputs, edge, false), Fenced::all(outputs, edge, true)];
        let mut all: Vec<_> = fenced.iter().flatten().map(|f| Described::new(f, source)).collect();
        let sized = |words: Vec<u64>| [vec![8 + 8 * words.len() as u64], words].concat();
        let mut params = sized(self.operator.words());
        let mut options = sized(vec![0, 0, 0, source.int(0..4) as u64, 0]);
        let mut reqs = vec![i32::from(self.plan.accumulate); 8];
        let skipped = self.plan.skip.filter(|_| self.is_backward);

        let victim = source.int(0..all.len());
        let output = victim.checked_sub(input_count);
        let shape = all[victim].shape.clone();
        let in_use = output.is_none() || output != skipped;
        let both_filled = !shape.contains(&0) && !all[0].shape.contains(&0);
        match (self.twist, source.int(0..8), output) {
            (Twist::None, ..) => {}
            (Twist::Vast, ..) => {
                let old = source.pick(&shape);
                let new = 1 << source.int(20..63);
                for empty in all.iter_mut().filter(|each| old > 0 && each.shape.contains(&0)) {
                    empty.shape.iter_mut().filter(|len| **len == old).for_each(|len| *len = new);
                    empty.tensor.shape = empty.shape.as_ptr();
                }
            }
            (_, 0, Some(output)) if in_use => reqs[output] = source.pick(&[-1, 3]),
            (_, 1, Some(_)) if in_use && both_filled => {
                let Descriptor { data, byte_offset, .. } = all[0].tensor;
                (all[victim].tensor.data, all[victim].tensor.byte_offset) = (data, byte_offset);
            }
            (_, 2, _) => options[4] = source.pick(&[-1, i64::MIN]) as u64,
            (_, 4.., _) if in_use => all[victim].spoil(output.is_some(), source),
            // Without parameters, the options are the only struct that has a size.
            _ if params.len() == 1 => options[0] = source.pick(&[0, 7, 1 << 20, u64::MAX]),
            _ => params[0] = source.pick(&[0, 7, 1 << 20, u64::MAX]),
        }

        let mut inputs: Vec<T> = all.iter().map(|each| &raw const each.tensor).collect();
        let mut outputs = inputs.split_off(input_count);
        match skipped {
            Some(output) if source.flip() => outputs[output] = null(),
            Some(output) => reqs[output] = SKIP,
            None => {}
        }
        let grad_output = if self.is_backward { inputs.remove(0) } else { null() };
        [&mut inputs, &mut outputs].into_iter().for_each(|list| list.resize(8, null()));
        let params = params.as_ptr();
        let options = options.as_ptr();
        let arguments = Arguments { grad_output, inputs, params, outputs, reqs, options };
        // SAFETY: each tensor lies in its mapping, unless it is empty or has a fault.
        self.status.set(unsafe { self.operator.call(arguments) });
        if self.status.get() != OK {
            self.message.replace(last_error());
        }
        Ok(())
    }
}
