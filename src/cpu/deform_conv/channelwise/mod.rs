//! Groups that are too narrow for a GEMM's panels, depthwise convolution above all.
//!
//! Here the lanes of a vector run across the channels of all groups, so nothing is padded. Call an
//! output's index within its group its *rank*. For each rank, every channel has one weight a tap:
//!
//! ```text
//! forward       sum[pixel, channel] = sum over taps of column * weight[rank]
//!               output[pixel, group, rank] = sum over the group's channels of sum
//! weight_grad   grad_weight[rank, tap, channel] = sum over pixels of column * grad[rank]
//! column_grad   grad_column[pixel, tap, channel] = sum over ranks of grad[rank] * weight[rank]
//! ```
//!
//! where `grad[rank]` repeats the output's gradient for each channel of its group. Each line is a
//! [`BatchedGemv`](super::kernels::BatchedGemv).

pub(super) mod forward;
mod layout;
mod weight_grad;

pub(super) use layout::ChannelWeights;
pub(super) use weight_grad::ChannelWeightGrad;
