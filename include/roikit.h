// roikit: ROIAlign and its relatives. C99, usable from C++. MIT or Apache-2.0.
//
// Every operator returns ROIKIT_OK, or another status with a message in roikit_last_error(). A
// call that is refused has written nothing. The caller owns all buffers, and keeps them alive and
// otherwise untouched until the work is done. Any number of threads may call at once, and so may
// the child of a fork. Results have the same bits on any number of threads.
//
// A struct that begins with `size` may grow in later releases: fill it with its _init function,
// then set the fields you need.
//
// Written by cbindgen from src/ffi. To renew it: ROIKIT_UPDATE_HEADER=1 cargo test --test header

#ifndef ROIKIT_H
#define ROIKIT_H

#include <stddef.h>
#include <stdint.h>

// `order`: channels last. The value is Caffe2's.
#define ROIKIT_NHWC 1

// `order`: channels first. The value is Caffe2's.
#define ROIKIT_NCHW 2

// `method`: interpolate between the four pixels around a sample.
#define ROIKIT_BILINEAR 0

// `method`: take the nearest pixel. A tie goes to the higher index.
#define ROIKIT_NEAREST 1

// Soft-NMS's `method`: a score becomes 0 if the IoU is at least the threshold.
#define ROIKIT_SOFT_NMS_HARD 0

// Soft-NMS's `method`: it is multiplied by `1 - iou` if the IoU is at least the threshold.
#define ROIKIT_SOFT_NMS_LINEAR 1

// Soft-NMS's `method`: it is multiplied by `exp(-iou * iou / sigma)`.
#define ROIKIT_SOFT_NMS_GAUSSIAN 2

// `rule`: the mask is padded with zeros, and the box grows in proportion. Its corners are then
// truncated to whole pixels, both of which it includes, and the mask is resized to it.
#define ROIKIT_PASTE_TORCHVISION 0

// `rule`: each pixel's center samples the mask, whose outer edges are the box's and which is
// surrounded by zeros. An inverted box mirrors it, and an empty one gives zeros.
#define ROIKIT_PASTE_DETECTRON2 1

// `rule`: as detectron2, but along a side of length 0, pixels sample the middle of the mask.
#define ROIKIT_PASTE_MMDETECTION 2

// `mode`: a bin is the mean of its samples. In every mode, a sample off the map counts as 0.
#define ROIKIT_AVG 0

// `mode`: a bin is its largest sample, and its gradient goes to the first with that value.
#define ROIKIT_MAX 1

// `mode`: ONNX's rule, the largest of the samples' weighted corners.
#define ROIKIT_ONNX_MAX 2

// `device_type`: ordinary memory.
#define ROIKIT_CPU 1

// `device_type`: memory of the CUDA device `device_id`.
#define ROIKIT_CUDA 2

// `dtype_code`: signed integers of 8, 16, 32 or 64 bits.
#define ROIKIT_INT 0

// `dtype_code`: unsigned integers of 8, 16, 32 or 64 bits.
#define ROIKIT_UINT 1

// `dtype_code`: IEEE floating point of 16, 32 or 64 bits.
#define ROIKIT_FLOAT 2

// `dtype_code`: bfloat16.
#define ROIKIT_BFLOAT 4

// An output's `req`: overwrite every element.
#define ROIKIT_WRITE 0

// An output's `req`: add to every element.
#define ROIKIT_ADD 1

// An output's `req`: leave it alone. Its tensor may be NULL. A forward call then has nothing to
// do, and succeeds without looking at its other arguments. A backward call that skips every
// gradient only checks its arguments, and reads no element.
#define ROIKIT_SKIP 2

// What a call returns. The numbers never change; treat an unknown one as a failure.
typedef int32_t roikit_status;

// A view of the caller's memory. It has the layout and the codes of DLPack's `DLTensor`, so a
// pointer to one may be cast. Feature maps always have the dimensions (N, C, H, W): NHWC storage
// is the strides {H*W*C, 1, W*C, C}. An input may have any strides; an output's elements are
// distinct, and its range of addresses meets no other argument's.
typedef struct roikit_tensor {
  // Aligned to one element. May be NULL if a dimension is 0.
  void *data;
  // `ROIKIT_CPU` or `ROIKIT_CUDA`.
  int32_t device_type;
  // The CUDA device's ordinal.
  int32_t device_id;
  // The number of dimensions.
  int32_t ndim;
  // `ROIKIT_FLOAT`, `ROIKIT_BFLOAT`, `ROIKIT_INT` or `ROIKIT_UINT`.
  uint8_t dtype_code;
  // Bits in one element.
  uint8_t dtype_bits;
  // Always 1.
  uint16_t dtype_lanes;
  // `ndim` sizes.
  const int64_t *shape;
  // `ndim` steps in elements, or NULL for dense row-major.
  const int64_t *strides;
  // Added to `data`.
  uint64_t byte_offset;
} roikit_tensor;

// How a call runs. Wherever it is taken, NULL means the defaults.
typedef struct roikit_options {
  // Set by `roikit_options_init`.
  size_t size;
  // The `cudaStream_t` or `CUstream` that GPU work is queued on. Default: the default stream.
  void *stream;
  // GPU memory for an operator that asks for some. Default: none.
  void *workspace;
  // Bytes at `workspace`.
  size_t workspace_size;
  // The most CPU threads to use, the caller's among them. Default 0: `roikit_get_num_threads()`.
  int64_t num_threads;
  // Runs CPU work on the host's threads, for a host whose idle threads spin and would compete
  // with roikit's. It must call `body(data)` once on each thread of a team of at most
  // `num_threads`, and wait for them all; `flags` is 0. OpenMP runtimes export such a function
  // as `GOMP_parallel`, which hangs in the child of a fork. Default NULL: roikit's own threads.
  void (*parallel)(void (*body)(void *data),
                   void *data,
                   unsigned int num_threads,
                   unsigned int flags);
  // With 1, a fractional image index in `rois` is truncated toward zero, as MXNet, Caffe2 and
  // torchvision do. Default 0: such a row is bad.
  int64_t truncate_image_index;
  // Runs CPU work through the host's parallel loop, such as TBB's or ONNX Runtime's, and takes
  // precedence over `parallel`. It must call `task(data, index)` for each index below `count`,
  // on any threads, and wait for them all. `count` is at most the threads allowed. Default NULL.
  void (*parallel_for)(void *context,
                       size_t count,
                       void (*task)(void *data, size_t index),
                       void *data);
  // The first argument of `parallel_for`.
  void *parallel_context;
  // With 1, a point of deformable attention whose location is not finite, or that has no corner
  // on its level, adds nothing whatever its weight and has zero gradients, as in Deformable
  // DETR's kernel. Default 0: a NaN or Inf there propagates, as in `grid_sample`.
  int64_t skip_non_finite_points;
  // With 1, a float32 convolution on a GPU may round the factors of its matrix products to TF32,
  // which has 11 significant bits. Sums stay in float32. Default 0.
  int64_t allow_tf32;
} roikit_options;

// What `roikit_box_iou_rotated` computes.
typedef struct roikit_box_iou_rotated_params {
  // Set by `roikit_box_iou_rotated_params_init`.
  size_t size;
  // 1 to pair each box only with the one in the same row. Default 0.
  int64_t aligned;
  // 1 to divide the intersection by the first box's area, and not by the union. Default 0.
  int64_t over_first;
  // As in `roikit_nms_rotated_params`.
  int64_t radians;
  // As in `roikit_nms_rotated_params`.
  int64_t clockwise;
} roikit_box_iou_rotated_params;

// What `roikit_crop_and_resize` computes.
typedef struct roikit_crop_and_resize_params {
  // Set by `roikit_crop_and_resize_params_init`.
  size_t size;
  // The height and width of each crop, from 1 to 16384. Default {1, 1}.
  int64_t crop_size[2];
  // The value of a sample beyond the outermost pixels' centers. Default 0.
  double extrapolation_value;
  // `ROIKIT_BILINEAR`, the default, or `ROIKIT_NEAREST`.
  int64_t method;
} roikit_crop_and_resize_params;

// Where a deformable convolution's kernel lies before the offsets move it. Pairs are {y, x}. The
// kernel's size and the numbers of groups follow from the tensors' shapes.
typedef struct roikit_deform_conv2d_params {
  // Set by `roikit_deform_conv2d_params_init`.
  size_t size;
  // Pixels from one output's kernel to the next. Default {1, 1}.
  int64_t stride[2];
  // Zeros on each side of the map. Default {0, 0}.
  int64_t padding[2];
  // Pixels from one tap of the kernel to the next. Default {1, 1}.
  int64_t dilation[2];
  // How many more zeros than `padding` there are below and to the right of the map; a negative
  // number means fewer. Default {0, 0}.
  int64_t extra_padding[2];
} roikit_deform_conv2d_params;

// What `roikit_deform_psroi_pool` computes.
typedef struct roikit_deform_psroi_pool_params {
  // Set by `roikit_deform_psroi_pool_params_init`.
  size_t size;
  // As in `roikit_roi_align_params`.
  int64_t pooled_size[2];
  // As in `roikit_roi_align_params`.
  double spatial_scale;
  // Output channels; the map has `group_size` squared times as many. Default 0: whatever it has.
  int64_t output_dim;
  // The bins are cut into this many groups each way, each with its own channels. Default 1.
  int64_t group_size;
  // The bins are cut into this many parts each way, each with its own offset. Default 0: each
  // bin is a part.
  int64_t part_size;
  // Samples along each side of a bin, from 1 to 256. Default 1. If `aligned`, 0 or less is
  // adaptive, as `sampling_ratio` in `roikit_roi_align_params`.
  int64_t sample_per_part;
  // An offset of 1 moves a bin by this share of the box's side. A call with offsets must set it.
  // Default -1: not set.
  double trans_std;
  // With 1, a bin is that of aligned ROIAlign, shifted by its offset, as in mmcv's
  // `DeformRoIPool`. Boxes are not rounded, samples off the map count as zeros, and a NaN
  // offset makes its bin NaN. Default 0: MXNet's bins.
  int64_t aligned;
} roikit_deform_psroi_pool_params;

// What `roikit_nms` computes.
typedef struct roikit_nms_params {
  // Set by `roikit_nms_params_init`.
  size_t size;
  // A kept box suppresses those whose IoU with it is above this. Default 0.5.
  double iou_threshold;
  // Only boxes that score above this take part. With -INFINITY, the default, all do.
  double score_threshold;
  // 1 if an IoU that equals the threshold suppresses too. Default 0.
  int64_t inclusive;
  // 0, the default, or 1: a box's width is `x2 - x1 + offset`.
  int64_t offset;
} roikit_nms_params;

// What `roikit_nms_rotated` computes.
typedef struct roikit_nms_rotated_params {
  // Set by `roikit_nms_rotated_params_init`.
  size_t size;
  // As in `roikit_nms_params`.
  double iou_threshold;
  // As in `roikit_nms_params`.
  double score_threshold;
  // As in `roikit_nms_params`.
  int64_t inclusive;
  // 1 for angles in radians. Default 0, for degrees.
  int64_t radians;
  // 1 if a positive angle turns a box clockwise, with y pointing down. Default 0.
  int64_t clockwise;
} roikit_nms_rotated_params;

// What `roikit_soft_nms` computes.
typedef struct roikit_soft_nms_params {
  // Set by `roikit_soft_nms_params_init`.
  size_t size;
  // How scores decay. Default `ROIKIT_SOFT_NMS_LINEAR`.
  int64_t method;
  // For the hard and the linear method. Default 0.3.
  double iou_threshold;
  // For the Gaussian method, where it is positive. Default 0.5.
  double sigma;
  // A box is dropped once its score is below this. The best box never is. Default 0.001.
  double min_score;
  // As in `roikit_nms_params`.
  int64_t offset;
} roikit_soft_nms_params;

// What `roikit_paste_masks` computes.
typedef struct roikit_paste_masks_params {
  // Set by `roikit_paste_masks_params_init`.
  size_t size;
  // The height and width of the image, from 0 to 2^20. Default {1, 1}.
  int64_t image_size[2];
  // One of `ROIKIT_PASTE_*`. The default is torchvision's.
  int64_t rule;
  // With 0, the default, the output is the pasted masks. With a positive number it is uint8: 1
  // where they are at least that, and 0 elsewhere.
  double threshold;
  // For torchvision's rule: the zeros on each side of a mask, from 0 to 16384. Default 1.
  int64_t padding;
  // For the other rules. With 1, a mask is cut off one pixel beyond its box, as detectron2 and
  // mmdetection do on the CPU. With 0, the default, it fades out over half of one of its own
  // pixels, as on their GPUs.
  int64_t skip_empty;
} roikit_paste_masks_params;

// What multi-scale ROIAlign computes.
typedef struct roikit_multi_scale_roi_align_params {
  // Set by `roikit_multi_scale_roi_align_params_init`.
  size_t size;
  // For each map, its pixels for each unit of the boxes' coordinates. Must be set.
  const double *spatial_scales;
  // Entries in `spatial_scales` and in each list of tensors, at least 1. Must be set.
  int64_t num_maps;
  // Bins down and across each box, from 1 to 16384. Default {1, 1}.
  int64_t pooled_size[2];
  // As in `roikit_roi_align_params`. Default 0.
  int64_t sampling_ratio;
  // The side of the smallest square box that goes to `canonical_level`. Default 224.
  double canonical_scale;
  // The level of a box of `canonical_scale`. The map of level k has the scale 2^-k. Default 4.
  int32_t canonical_level;
  // As in `roikit_roi_align_params`. Default 0.
  int32_t aligned;
} roikit_multi_scale_roi_align_params;

// What ROIAlign computes.
typedef struct roikit_roi_align_params {
  // Set by `roikit_roi_align_params_init`.
  size_t size;
  // Bins down and across each box, from 1 to 16384. Default {1, 1}.
  int64_t pooled_size[2];
  // Map pixels for each unit of the boxes' coordinates. Default 1.
  double spatial_scale;
  // Samples along each side of a bin, at most 256. Default 0: with 0 or less, the bin's side
  // in pixels, rounded up.
  int64_t sampling_ratio;
  // 1 shifts boxes by half a pixel, so that pixel i spans i to i + 1. Default 0: no shift, and
  // boxes are widened to at least one pixel.
  int32_t aligned;
  // With 1, bin (i, j) of output channel c reads the input channel
  // (c * pooled_size[0] + i) * pooled_size[1] + j. Default 0.
  int32_t position_sensitive;
  // `ROIKIT_AVG`, the default, `ROIKIT_MAX` or `ROIKIT_ONNX_MAX`.
  int32_t mode;
  // With 1, and only for `ROIKIT_AVG`, `grad_rois` is the boxes' true gradient. Default 0: zeros.
  int32_t rois_gradient;
} roikit_roi_align_params;

// What `roikit_roi_align_rotated` computes.
typedef struct roikit_roi_align_rotated_params {
  // Set by `roikit_roi_align_rotated_params_init`.
  size_t size;
  // As in `roikit_roi_align_params`.
  int64_t pooled_size[2];
  // As in `roikit_roi_align_params`.
  double spatial_scale;
  // As in `roikit_roi_align_params`.
  int64_t sampling_ratio;
  // As in `roikit_roi_align_params`.
  int64_t aligned;
} roikit_roi_align_rotated_params;

// Success.
#define ROIKIT_OK 0

// An argument has a wrong value, shape, device or address.
#define ROIKIT_INVALID_ARGUMENT 1

// An argument has a wrong dtype.
#define ROIKIT_INVALID_TYPE 2

// The call is valid, but this build or this machine does not support it.
#define ROIKIT_UNSUPPORTED 3

// Scratch memory could not be allocated.
#define ROIKIT_OUT_OF_MEMORY 4

// The GPU or its driver is missing, or reported a failure. Work that was queued before the
// failure may have written part of an output.
#define ROIKIT_DEVICE_ERROR 5

// A bug in roikit. An output may be partly written.
#define ROIKIT_INTERNAL_ERROR 6

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// Gives the shape of `roikit_multi_scale_deformable_attention`'s output. `value_shape` has four
// entries, `sampling_locations_shape` six and `output_shape` three.
roikit_status roikit_multi_scale_deformable_attention_output_shape(const int64_t *value_shape,
                                                                   const int64_t *sampling_locations_shape,
                                                                   int64_t *output_shape);

// Gives the bytes of `options->workspace` that `roikit_multi_scale_deformable_attention` needs for
// these inputs, or if `backward` is 1 that `roikit_multi_scale_deformable_attention_backward` does.
// It is 0 on the CPU. No element is read.
roikit_status roikit_multi_scale_deformable_attention_workspace_size(const struct roikit_tensor *value,
                                                                     const struct roikit_tensor *sampling_locations,
                                                                     int32_t backward,
                                                                     size_t *workspace_size);

// Multi-scale deformable attention: for each query and head, the weighted sum of bilinear samples
// of several levels. A point lies at `location * size - 0.5` in pixels, and each level is
// surrounded by zeros. It has no parameters.
//
// On a GPU it needs a workspace, and `spatial_shapes` may be on the CPU, where it is read before the
// call returns. If it is on the GPU and does not fit `value`, every result is NaN.
//
// `value` is (N, S, heads, D): the pixels of each level in turn, row by row. `spatial_shapes` is
// (L, 2) integers: each level's height and width, whose products add up to S. Or it is (L, 3), with
// each level's first pixel too: the levels may then lie anywhere within S, with gaps or overlaps.
// `sampling_locations` is (N, Q, heads, L, P, 2): x and then y, from 0 to 1. `attention_weights`
// is (N, Q, heads, L, P). Each input but `spatial_shapes` is float32, float64, float16 or
// bfloat16. `output` is (N, Q, heads * D), with the dtype of `value`.
roikit_status roikit_multi_scale_deformable_attention(const struct roikit_tensor *value,
                                                      const struct roikit_tensor *spatial_shapes,
                                                      const struct roikit_tensor *sampling_locations,
                                                      const struct roikit_tensor *attention_weights,
                                                      const struct roikit_tensor *output,
                                                      int32_t output_req,
                                                      const struct roikit_options *options);

// The gradients of `roikit_multi_scale_deformable_attention`, each with the shape and dtype of its
// input. Any of them may be NULL, and is then not computed.
roikit_status roikit_multi_scale_deformable_attention_backward(const struct roikit_tensor *grad_output,
                                                               const struct roikit_tensor *value,
                                                               const struct roikit_tensor *spatial_shapes,
                                                               const struct roikit_tensor *sampling_locations,
                                                               const struct roikit_tensor *attention_weights,
                                                               const struct roikit_tensor *grad_value,
                                                               int32_t grad_value_req,
                                                               const struct roikit_tensor *grad_sampling_locations,
                                                               int32_t grad_sampling_locations_req,
                                                               const struct roikit_tensor *grad_attention_weights,
                                                               int32_t grad_attention_weights_req,
                                                               const struct roikit_options *options);

// Sets the defaults: `roikit_box_iou_rotated_params_init(&params, sizeof params)`.
void roikit_box_iou_rotated_params_init(struct roikit_box_iou_rotated_params *params, size_t size);

// The intersection over union of rotated boxes, computed in float64.
//
// `boxes1` is (N, 5) and `boxes2` is (M, 5), with rows of (cx, cy, w, h, angle). `output` is (N, M),
// or (N) if aligned, with the dtype of `boxes1`. A box overlaps nothing if a side is not positive,
// or if a value is not finite.
roikit_status roikit_box_iou_rotated(const struct roikit_tensor *boxes1,
                                     const struct roikit_tensor *boxes2,
                                     const struct roikit_box_iou_rotated_params *params,
                                     const struct roikit_tensor *output,
                                     int32_t output_req,
                                     const struct roikit_options *options);

// ROIAlign with the arguments of Caffe2's `ROIAlignForward`, on dense CPU buffers.
//
// `nthreads` is the number of elements of `top_data`, `roi_cols` is 4 or 5, and `order` is
// `ROIKIT_NCHW` or `ROIKIT_NHWC` for both maps. Boxes are not `aligned`, and as in Caffe2 a
// fractional image index is truncated toward zero.
//
// There is no batch size here, so THE CALLER MUST ENSURE that `bottom_data` has every image that
// `bottom_rois` names. All else is checked as by `roikit_roi_align`, whose names some errors use.
roikit_status roikit_caffe2_roi_align_forward(int64_t nthreads,
                                              const float *bottom_data,
                                              float spatial_scale,
                                              int channels,
                                              int height,
                                              int width,
                                              int pooled_height,
                                              int pooled_width,
                                              int sampling_ratio,
                                              const float *bottom_rois,
                                              int roi_cols,
                                              float *top_data,
                                              int order);

// The gradient, with the arguments of Caffe2's `ROIAlignBackwardFeature`, on dense NCHW buffers.
//
// It ADDS into `bottom_diff`. `nthreads` is the number of elements of `top_diff`. The caller
// must ensure that `bottom_diff` has every image that `bottom_rois` names.
roikit_status roikit_caffe2_roi_align_backward(int64_t nthreads,
                                               const float *top_diff,
                                               int num_rois,
                                               float spatial_scale,
                                               int channels,
                                               int height,
                                               int width,
                                               int pooled_height,
                                               int pooled_width,
                                               int sampling_ratio,
                                               float *bottom_diff,
                                               const float *bottom_rois,
                                               int roi_cols);

// `roikit_caffe2_roi_align_forward` for doubles.
roikit_status roikit_caffe2_roi_align_forward_f64(int64_t nthreads,
                                                  const double *bottom_data,
                                                  double spatial_scale,
                                                  int channels,
                                                  int height,
                                                  int width,
                                                  int pooled_height,
                                                  int pooled_width,
                                                  int sampling_ratio,
                                                  const double *bottom_rois,
                                                  int roi_cols,
                                                  double *top_data,
                                                  int order);

// `roikit_caffe2_roi_align_backward` for doubles.
roikit_status roikit_caffe2_roi_align_backward_f64(int64_t nthreads,
                                                   const double *top_diff,
                                                   int num_rois,
                                                   double spatial_scale,
                                                   int channels,
                                                   int height,
                                                   int width,
                                                   int pooled_height,
                                                   int pooled_width,
                                                   int sampling_ratio,
                                                   double *bottom_diff,
                                                   const double *bottom_rois,
                                                   int roi_cols);

// `roikit_caffe2_roi_align_forward` on the GPU that holds the buffers. It queues the work on
// `stream`, a `cudaStream_t` or `CUstream`, and does not wait for it. A bad row of `bottom_rois`
// therefore gives NaN instead of an error.
roikit_status roikit_caffe2_roi_align_forward_cuda(int64_t nthreads,
                                                   const float *bottom_data,
                                                   float spatial_scale,
                                                   int channels,
                                                   int height,
                                                   int width,
                                                   int pooled_height,
                                                   int pooled_width,
                                                   int sampling_ratio,
                                                   const float *bottom_rois,
                                                   int roi_cols,
                                                   float *top_data,
                                                   int order,
                                                   void *stream);

// `roikit_caffe2_roi_align_backward` on the GPU that holds the buffers, queued on `stream`. It
// touches only images that `bottom_rois` names. A bad row adds nothing.
roikit_status roikit_caffe2_roi_align_backward_cuda(int64_t nthreads,
                                                    const float *top_diff,
                                                    int num_rois,
                                                    float spatial_scale,
                                                    int channels,
                                                    int height,
                                                    int width,
                                                    int pooled_height,
                                                    int pooled_width,
                                                    int sampling_ratio,
                                                    float *bottom_diff,
                                                    const float *bottom_rois,
                                                    int roi_cols,
                                                    void *stream);

// `roikit_caffe2_roi_align_forward_cuda` for doubles.
roikit_status roikit_caffe2_roi_align_forward_f64_cuda(int64_t nthreads,
                                                       const double *bottom_data,
                                                       double spatial_scale,
                                                       int channels,
                                                       int height,
                                                       int width,
                                                       int pooled_height,
                                                       int pooled_width,
                                                       int sampling_ratio,
                                                       const double *bottom_rois,
                                                       int roi_cols,
                                                       double *top_data,
                                                       int order,
                                                       void *stream);

// `roikit_caffe2_roi_align_backward_cuda` for doubles.
roikit_status roikit_caffe2_roi_align_backward_f64_cuda(int64_t nthreads,
                                                        const double *top_diff,
                                                        int num_rois,
                                                        double spatial_scale,
                                                        int channels,
                                                        int height,
                                                        int width,
                                                        int pooled_height,
                                                        int pooled_width,
                                                        int sampling_ratio,
                                                        double *bottom_diff,
                                                        const double *bottom_rois,
                                                        int roi_cols,
                                                        void *stream);

// Sets the defaults: `roikit_crop_and_resize_params_init(&params, sizeof params)`.
void roikit_crop_and_resize_params_init(struct roikit_crop_and_resize_params *params, size_t size);

// Checks `params`, and gives the shape of `roikit_crop_and_resize`'s output. Both shapes
// have four entries.
roikit_status roikit_crop_and_resize_output_shape(const int64_t *image_shape,
                                                  int64_t num_boxes,
                                                  const struct roikit_crop_and_resize_params *params,
                                                  int64_t *output_shape);

// Resamples a box of an image to `crop_size`, for each box, as TensorFlow does.
//
// `image` is (N, C, H, W), in a floating-point type or in an integer type, which gives float32.
// `boxes` is (R, 4) with rows of (y1, x1, y2, x2), where 0 and 1 are the centers of the first and
// last pixels. `box_indices` is (R), of any integer type. Each index must satisfy
// 0 <= index < N, and each coordinate must be finite and within 2^24 pixels, or the row is bad.
roikit_status roikit_crop_and_resize(const struct roikit_tensor *image,
                                     const struct roikit_tensor *boxes,
                                     const struct roikit_tensor *box_indices,
                                     const struct roikit_crop_and_resize_params *params,
                                     const struct roikit_tensor *output,
                                     int32_t output_req,
                                     const struct roikit_options *options);

// The gradients of `roikit_crop_and_resize`. Either of them may be NULL, and is then skipped.
//
// `grad_image` has the dtype of `grad_output`. `grad_boxes` has the shape and dtype of `boxes`, and
// only it needs `image`; as in TensorFlow, it is that of bilinear sampling for either method.
roikit_status roikit_crop_and_resize_backward(const struct roikit_tensor *grad_output,
                                              const struct roikit_tensor *image,
                                              const struct roikit_tensor *boxes,
                                              const struct roikit_tensor *box_indices,
                                              const struct roikit_crop_and_resize_params *params,
                                              const struct roikit_tensor *grad_image,
                                              int32_t grad_image_req,
                                              const struct roikit_tensor *grad_boxes,
                                              int32_t grad_boxes_req,
                                              const struct roikit_options *options);

// Sets the defaults: `roikit_deform_conv2d_params_init(&params, sizeof params)`.
void roikit_deform_conv2d_params_init(struct roikit_deform_conv2d_params *params, size_t size);

// Checks `params`, and gives the shape of `roikit_deform_conv2d`'s output. Each shape has four
// entries.
roikit_status roikit_deform_conv2d_output_shape(const int64_t *data_shape,
                                                const int64_t *weight_shape,
                                                const struct roikit_deform_conv2d_params *params,
                                                int64_t *output_shape);

// Gives the bytes of `options->workspace` that `roikit_deform_conv2d` needs for these inputs, or
// if `backward` is 1 that `roikit_deform_conv2d_backward` does. It is 0 on the CPU. No element is
// read.
roikit_status roikit_deform_conv2d_workspace_size(const struct roikit_tensor *data,
                                                  const struct roikit_tensor *offset,
                                                  const struct roikit_tensor *weight,
                                                  const struct roikit_deform_conv2d_params *params,
                                                  int32_t backward,
                                                  size_t *workspace_size);

// Modulated deformable convolution: each tap is a bilinear sample of `data`, moved by its own
// offset and scaled by its own mask. The map is surrounded by zeros.
//
// `data` is (N, C, H, W), `weight` is (O, C / groups, KH, KW) and `bias` is (O). `offset` is
// (N, offset groups * KH * KW * 2, OH, OW): for each group and tap, a shift in y and then in x.
// `mask` is (N, offset groups * KH * KW, OH, OW). `bias` and `mask` may be NULL. Each input is
// float32, float64, float16 or bfloat16. `output` has the dtype of `data` and the shape from
// `roikit_deform_conv2d_output_shape`.
roikit_status roikit_deform_conv2d(const struct roikit_tensor *data,
                                   const struct roikit_tensor *offset,
                                   const struct roikit_tensor *weight,
                                   const struct roikit_tensor *bias,
                                   const struct roikit_tensor *mask,
                                   const struct roikit_deform_conv2d_params *params,
                                   const struct roikit_tensor *output,
                                   int32_t output_req,
                                   const struct roikit_options *options);

// The gradients of `roikit_deform_conv2d`, each with the shape and dtype of its input. Any of
// them may be NULL, and is then not computed. `bias` may be NULL even if `grad_bias` is not.
roikit_status roikit_deform_conv2d_backward(const struct roikit_tensor *grad_output,
                                            const struct roikit_tensor *data,
                                            const struct roikit_tensor *offset,
                                            const struct roikit_tensor *weight,
                                            const struct roikit_tensor *bias,
                                            const struct roikit_tensor *mask,
                                            const struct roikit_deform_conv2d_params *params,
                                            const struct roikit_tensor *grad_data,
                                            int32_t grad_data_req,
                                            const struct roikit_tensor *grad_offset,
                                            int32_t grad_offset_req,
                                            const struct roikit_tensor *grad_weight,
                                            int32_t grad_weight_req,
                                            const struct roikit_tensor *grad_bias,
                                            int32_t grad_bias_req,
                                            const struct roikit_tensor *grad_mask,
                                            int32_t grad_mask_req,
                                            const struct roikit_options *options);

// Sets the defaults: `roikit_deform_psroi_pool_params_init(&params, sizeof params)`.
void roikit_deform_psroi_pool_params_init(struct roikit_deform_psroi_pool_params *params,
                                          size_t size);

// Checks `params`, and gives the shape of `roikit_deform_psroi_pool`'s output. Both shapes
// have four entries.
roikit_status roikit_deform_psroi_pool_output_shape(const int64_t *data_shape,
                                                    int64_t num_rois,
                                                    const struct roikit_deform_psroi_pool_params *params,
                                                    int64_t *output_shape);

// Averages samples in a grid of bins over each box, with each bin moved by a learned offset, as
// MXNet's `DeformablePSROIPooling`.
//
// `rois` is as for `roikit_roi_align`, but boxes are rounded and include their last pixel. `offset`
// is (R or more, 2 * classes, part rows, part columns), x before y, or NULL to move nothing. Samples
// off the map are left out of the average; a bin with none is 0. `params->aligned` changes these
// rules to mmcv's.
roikit_status roikit_deform_psroi_pool(const struct roikit_tensor *data,
                                       const struct roikit_tensor *rois,
                                       const struct roikit_tensor *offset,
                                       const struct roikit_deform_psroi_pool_params *params,
                                       const struct roikit_tensor *output,
                                       int32_t output_req,
                                       const struct roikit_options *options);

// The gradients of `roikit_deform_psroi_pool`. Any of them may be NULL, and is then skipped.
//
// `grad_offset` has the shape and dtype of `offset`, and only it needs `data`. `grad_rois` is zero.
roikit_status roikit_deform_psroi_pool_backward(const struct roikit_tensor *grad_output,
                                                const struct roikit_tensor *data,
                                                const struct roikit_tensor *rois,
                                                const struct roikit_tensor *offset,
                                                const struct roikit_deform_psroi_pool_params *params,
                                                const struct roikit_tensor *grad_data,
                                                int32_t grad_data_req,
                                                const struct roikit_tensor *grad_rois,
                                                int32_t grad_rois_req,
                                                const struct roikit_tensor *grad_offset,
                                                int32_t grad_offset_req,
                                                const struct roikit_options *options);

// Marks the end of the work that is queued on the stream of `options`, on the GPU `device_id`, and
// sets `*event`. That is NULL if the stream is being captured in a graph. The context that the work
// is in must outlive the event.
roikit_status roikit_gpu_event_record(int32_t device_id,
                                      const struct roikit_options *options,
                                      void **event);

// 1 if the work before the event may yet run, and 0 if it has run or failed, or `event` is NULL. Any
// thread may ask, even while a graph is being captured.
int32_t roikit_gpu_event_is_pending(const void *event);

// Frees an event, pending or not. NULL is ignored.
void roikit_gpu_event_destroy(void *event);

// Sets the defaults: `roikit_nms_params_init(&params, sizeof params)`.
void roikit_nms_params_init(struct roikit_nms_params *params, size_t size);

// Gives the bytes of `options->workspace` that `roikit_nms` needs for these boxes.
// It is 0 on the CPU. No element is read.
roikit_status roikit_nms_workspace_size(const struct roikit_tensor *boxes, size_t *workspace_size);

// Greedy non-maximum suppression: takes the boxes by falling score, with ties by index, and keeps
// each that no kept box of its class suppresses. On a GPU it needs a workspace, and does not wait.
//
// `boxes` is (N, 4) with rows of (x1, y1, x2, y2), and `scores` is (N). Each is float32, float64,
// float16 or bfloat16. `classes` is (N) integers, or NULL.
//
// `indices` is int64 (K), and gets the kept rows, best first, and then -1. No more than K boxes
// are kept, so N is no limit. `count` is int64 (1) on the same device, and gets their number.
//
// No value is an error. A NaN score ranks first. A box with a NaN coordinate is kept, and
// suppresses none. An empty or inverted box overlaps no other.
roikit_status roikit_nms(const struct roikit_tensor *boxes,
                         const struct roikit_tensor *scores,
                         const struct roikit_tensor *classes,
                         const struct roikit_nms_params *params,
                         const struct roikit_tensor *indices,
                         const struct roikit_tensor *count,
                         const struct roikit_options *options);

// Sets the defaults: `roikit_nms_rotated_params_init(&params, sizeof params)`.
void roikit_nms_rotated_params_init(struct roikit_nms_rotated_params *params, size_t size);

// Gives the bytes of `options->workspace` that `roikit_nms_rotated` needs for these boxes.
// It is 0 on the CPU. No element is read.
roikit_status roikit_nms_rotated_workspace_size(const struct roikit_tensor *boxes,
                                                size_t *workspace_size);

// `roikit_nms` of boxes (N, 5) with rows of (cx, cy, w, h, angle), by the IoU that
// `roikit_box_iou_rotated` gives.
roikit_status roikit_nms_rotated(const struct roikit_tensor *boxes,
                                 const struct roikit_tensor *scores,
                                 const struct roikit_tensor *classes,
                                 const struct roikit_nms_rotated_params *params,
                                 const struct roikit_tensor *indices,
                                 const struct roikit_tensor *count,
                                 const struct roikit_options *options);

// Sets the defaults: `roikit_soft_nms_params_init(&params, sizeof params)`.
void roikit_soft_nms_params_init(struct roikit_soft_nms_params *params, size_t size);

// Soft-NMS, as mmcv's: keeps the best box, lowers the scores of those of its class that overlap it,
// and repeats with the rest. It runs on the CPU only.
//
// `new_scores` is (K), with the dtype of `scores`. It gets the score that each box had when it was
// kept, and then zeros. The other tensors are as for `roikit_nms`.
roikit_status roikit_soft_nms(const struct roikit_tensor *boxes,
                              const struct roikit_tensor *scores,
                              const struct roikit_tensor *classes,
                              const struct roikit_soft_nms_params *params,
                              const struct roikit_tensor *indices,
                              const struct roikit_tensor *count,
                              const struct roikit_tensor *new_scores,
                              const struct roikit_options *options);

// Sets the defaults: `roikit_paste_masks_params_init(&params, sizeof params)`.
void roikit_paste_masks_params_init(struct roikit_paste_masks_params *params, size_t size);

// Checks `params`, and gives the shape of `roikit_paste_masks`'s output. Both shapes have three
// entries.
roikit_status roikit_paste_masks_output_shape(const int64_t *masks_shape,
                                              int64_t num_boxes,
                                              const struct roikit_paste_masks_params *params,
                                              int64_t *output_shape);

// Resizes each mask bilinearly to its box, in an image of its own that is zero elsewhere. There is
// no gradient.
//
// `masks` is (N, h, w), with sides from 1 to 16384, and `boxes` is (N, 4), with rows of (x1, y1,
// x2, y2) in the image's pixels. Each is float32, float64, float16 or bfloat16. `output` is
// (N, H, W). It has the dtype of `masks` or, with a threshold, is uint8 and cannot be added to.
//
// A coordinate that is not finite or is beyond 2^24 is an error on the CPU. On a GPU that box's
// image is NaN, or with a threshold zeros.
roikit_status roikit_paste_masks(const struct roikit_tensor *masks,
                                 const struct roikit_tensor *boxes,
                                 const struct roikit_paste_masks_params *params,
                                 const struct roikit_tensor *output,
                                 int32_t output_req,
                                 const struct roikit_options *options);

// Sets the defaults: `roikit_multi_scale_roi_align_params_init(&params, sizeof params)`.
void roikit_multi_scale_roi_align_params_init(struct roikit_multi_scale_roi_align_params *params,
                                              size_t size);

// Checks `params`, and gives the shape of `roikit_multi_scale_roi_align`'s output. `data_shape` is
// that of any of the maps. Both shapes have four entries.
roikit_status roikit_multi_scale_roi_align_output_shape(const int64_t *data_shape,
                                                        int64_t num_rois,
                                                        const struct roikit_multi_scale_roi_align_params *params,
                                                        int64_t *output_shape);

// `roikit_roi_align` with each box on one map of a feature pyramid, in the boxes' order.
//
// `data` lists `num_maps` maps that share their images, channels and dtype. `levels` is (R) in any
// dtype, and gives each box's index into `data`; a row whose level names no map is bad.
//
// If `levels` is NULL a box has the level
// floor(canonical_level + log2(sqrt(area) / canonical_scale) + 1e-6), and takes the map nearest
// that level, or the coarser of two. A map's level is -log2(scale), rounded toward zero, and the
// maps may come in any order. As in torchvision, a single map takes every box, and otherwise a box
// with a negative area gives zeros.
roikit_status roikit_multi_scale_roi_align(const struct roikit_tensor *const *data,
                                           const struct roikit_tensor *rois,
                                           const struct roikit_tensor *levels,
                                           const struct roikit_multi_scale_roi_align_params *params,
                                           const struct roikit_tensor *output,
                                           int32_t output_req,
                                           const struct roikit_options *options);

// The gradients of `roikit_multi_scale_roi_align`.
//
// `grad_data` lists `num_maps` gradients: a NULL one is skipped, and that of a map which no box
// reads gets zeros. `grad_data_req` has an entry for each, or is NULL to write them all. `data`,
// `levels` and `grad_rois` may be NULL. `grad_rois` is zero: boxes count as constants.
roikit_status roikit_multi_scale_roi_align_backward(const struct roikit_tensor *grad_output,
                                                    const struct roikit_tensor *const *data,
                                                    const struct roikit_tensor *rois,
                                                    const struct roikit_tensor *levels,
                                                    const struct roikit_multi_scale_roi_align_params *params,
                                                    const struct roikit_tensor *const *grad_data,
                                                    const int32_t *grad_data_req,
                                                    const struct roikit_tensor *grad_rois,
                                                    int32_t grad_rois_req,
                                                    const struct roikit_options *options);

// Sets the defaults: `roikit_roi_align_params_init(&params, sizeof params)`.
void roikit_roi_align_params_init(struct roikit_roi_align_params *params, size_t size);

// Checks `params`, and gives the shape of `roikit_roi_align`'s output. Both shapes have four
// entries.
roikit_status roikit_roi_align_output_shape(const int64_t *data_shape,
                                            int64_t num_rois,
                                            const struct roikit_roi_align_params *params,
                                            int64_t *output_shape);

// Gives the bytes of `options->workspace` that speed up a pooling call on the map `data`, whose output
// has the four sizes in `output_shape`. No element is read.
//
// On a GPU, rotated boxes, maxima, deformable pooling and the gradients of boxes and offsets read
// NHWC several times faster than NCHW. Given this much, they first copy the map there. They need no
// workspace, and their results have the same bits without one. The size is 0 if a copy would not
// pay, as on the CPU.
roikit_status roikit_pooling_workspace_size(const struct roikit_tensor *data,
                                            const int64_t *output_shape,
                                            size_t *workspace_size);

// ROIAlign: pools bilinear samples of `data` in a grid of bins over each box.
//
// `data` is (N, C, H, W) in float32, float64, float16 or bfloat16. `rois` is (R, 5) with rows of
// (image, x1, y1, x2, y2), or (R, 4) for image 0, in any of those types. `output` has the dtype of
// `data` and the shape from `roikit_roi_align_output_shape`. On the CPU, the mean also takes
// `data` in uint8, and then gives float32.
//
// A negative image marks a padding row, which gives zeros. Any other row is bad unless its
// image is a whole number below N and its scaled coordinates are finite and within 2^24.
roikit_status roikit_roi_align(const struct roikit_tensor *data,
                               const struct roikit_tensor *rois,
                               const struct roikit_roi_align_params *params,
                               const struct roikit_tensor *output,
                               int32_t output_req,
                               const struct roikit_options *options);

// The gradients of `roikit_roi_align`. Either of them may be NULL, and is then skipped.
//
// `grad_data` has the shape and dtype of the forward call's `data`, which may itself be NULL
// unless the mode is a maximum or the boxes' gradient is computed. `grad_rois` has the shape and
// dtype of `rois`, and is zero unless `rois_gradient` is set.
roikit_status roikit_roi_align_backward(const struct roikit_tensor *grad_output,
                                        const struct roikit_tensor *data,
                                        const struct roikit_tensor *rois,
                                        const struct roikit_roi_align_params *params,
                                        const struct roikit_tensor *grad_data,
                                        int32_t grad_data_req,
                                        const struct roikit_tensor *grad_rois,
                                        int32_t grad_rois_req,
                                        const struct roikit_options *options);

// Sets the defaults: `roikit_roi_align_rotated_params_init(&params, sizeof params)`.
void roikit_roi_align_rotated_params_init(struct roikit_roi_align_rotated_params *params,
                                          size_t size);

// Checks `params`, and gives the shape of `roikit_roi_align_rotated`'s output. Both shapes
// have four entries.
roikit_status roikit_roi_align_rotated_output_shape(const int64_t *data_shape,
                                                    int64_t num_rois,
                                                    const struct roikit_roi_align_rotated_params *params,
                                                    int64_t *output_shape);

// `roikit_roi_align` on boxes that are turned about their centers, as Caffe2's `RoIAlignRotated`.
//
// `rois` is (R, 6) with rows of (image, cx, cy, w, h, degrees), or (R, 5) for image 0. A positive
// angle turns the box anticlockwise, with y pointing down. An angle that is not finite makes a bad
// row.
roikit_status roikit_roi_align_rotated(const struct roikit_tensor *data,
                                       const struct roikit_tensor *rois,
                                       const struct roikit_roi_align_rotated_params *params,
                                       const struct roikit_tensor *output,
                                       int32_t output_req,
                                       const struct roikit_options *options);

// The gradients of `roikit_roi_align_rotated`. Either of them may be NULL, and is then skipped.
// `data` may be NULL. `grad_rois` is zero: boxes count as constants.
roikit_status roikit_roi_align_rotated_backward(const struct roikit_tensor *grad_output,
                                                const struct roikit_tensor *data,
                                                const struct roikit_tensor *rois,
                                                const struct roikit_roi_align_rotated_params *params,
                                                const struct roikit_tensor *grad_data,
                                                int32_t grad_data_req,
                                                const struct roikit_tensor *grad_rois,
                                                int32_t grad_rois_req,
                                                const struct roikit_options *options);

// Sets the defaults: `roikit_options_init(&options, sizeof options)`.
void roikit_options_init(struct roikit_options *options, size_t size);

// The library's version, as "major.minor.patch".
const char *roikit_version(void);

// The instruction set in use: "avx512", "avx2", "neon" or "portable". The environment variable
// `ROIKIT_ISA` forces one; if that one is unknown or the CPU lacks it, this returns NULL and
// `roikit_last_error()` says so.
const char *roikit_isa(void);

// A human-readable line that says whether GPU calls can work, and if not, why. The string is
// static: do not free it.
const char *roikit_gpu_state(void);

// Asks the system for huge pages behind CPU memory that was just allocated for a large result.
// Faulting in small pages can take as long as the operator. Contents never change, and outside
// Linux nothing happens.
void roikit_advise_huge_pages(const void *data, size_t bytes);

// Sets the number of threads for calls whose options set no limit. 0 restores the default:
// `ROIKIT_NUM_THREADS`, else `OMP_NUM_THREADS`, else the cores this process may use.
roikit_status roikit_set_num_threads(int64_t num_threads);

// The number of threads for calls whose options set no limit.
int64_t roikit_get_num_threads(void);

// The message of this thread's latest failed call, or "" if none has failed. It names the
// argument at fault, and is valid until the thread's next failure.
const char *roikit_last_error(void);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* ROIKIT_H */
