/* The C ABI as a C99 caller sees it. The arithmetic has its own tests, in Rust. */
#include <math.h>
#include <string.h>

#include "check.h"
#include "roikit.h"

enum { N = 2, C = 17, H = 6, W = 8, R = 2, P = 4, MAP = N * C * H * W, OUT = R * C * P * P };
static const int64_t MAP_SHAPE[] = {N, C, H, W}, ROI_SHAPE[] = {R, 5}, OUT_SHAPE[] = {R, C, P, P};
static const float BOXES[R * 5] = {1, 1, 1, 3, 3, 0, 2, 0, 6, 4};

static float map[MAP], out[OUT], grad[MAP], boxes[R * 5];
static roikit_tensor data, rois, output, grad_data;
static roikit_roi_align_params params;

static roikit_tensor tensor(void *values, int ndim, const int64_t *shape) {
  roikit_tensor t = {values, ROIKIT_CPU, 0, ndim, ROIKIT_FLOAT, 32, 1, shape, NULL, 0};
  return t;
}

static void fill(float *values, int count, float value) {
  for (int i = 0; i < count; i++) values[i] = value;
}

static int all_equal(const float *values, int count, float value) {
  for (int i = 0; i < count; i++)
    if (values[i] != value) return 0;
  return 1;
}

static double sum(const float *values, int count) {
  double total = 0;
  for (int i = 0; i < count; i++) total += values[i];
  return total;
}

static int near(double got, double expected) {
  return fabs(got - expected) <= 1e-5 * (1 + fabs(expected));
}

/* Every channel is a plane, so the mean of a bin is the value at its centre. */
static double plane(double n, double c, double y, double x) { return 500 * n - 20 * c + 10 * y + x; }

static double pixel(int i) { return plane(i / (C * H * W), i / (H * W) % C, i / W % H, i % W); }

static double bin(int i) {
  const float *b = BOXES + 5 * (i / (C * P * P));
  return plane(b[0], i / (P * P) % C, b[2] + (b[4] - b[2]) * (i / P % P + 0.5) / P,
               b[1] + (b[3] - b[1]) * (i % P + 0.5) / P);
}

/* Where element i of a dense NCHW array stands in NHWC. */
static int nhwc(int i, int area) { return (i / (C * area) * area + i % area) * C + i / area % C; }

static void reset(void) {
  for (int i = 0; i < MAP; i++) map[i] = pixel(i);
  memcpy(boxes, BOXES, sizeof boxes);
  fill(out, OUT, 7);
  fill(grad, MAP, 7);
  data = tensor(map, 4, MAP_SHAPE);
  rois = tensor(boxes, 2, ROI_SHAPE);
  output = tensor(out, 4, OUT_SHAPE);
  grad_data = tensor(grad, 4, MAP_SHAPE);
  roikit_roi_align_params_init(&params, sizeof params);
  params.pooled_size[0] = params.pooled_size[1] = P;
}

static roikit_status forward(int req) {
  return roikit_roi_align(&data, &rois, &params, &output, req, NULL);
}

static void forward_writes_adds_and_skips(void) {
  int64_t shape[4];
  CHECK(roikit_roi_align_output_shape(MAP_SHAPE, R, &params, shape) == ROIKIT_OK);
  CHECK(memcmp(shape, OUT_SHAPE, sizeof shape) == 0);
  CHECK(forward(ROIKIT_SKIP) == ROIKIT_OK && all_equal(out, OUT, 7));
  CHECK(forward(ROIKIT_ADD) == ROIKIT_OK);
  for (int i = 0; i < OUT; i++) CHECK(near(out[i], 7 + bin(i)));
  CHECK(forward(ROIKIT_WRITE) == ROIKIT_OK);
  for (int i = 0; i < OUT; i++) CHECK(near(out[i], bin(i)));
}

static void backward_writes_adds_and_skips(void) {
  float box_grad[R * 5];
  const roikit_tensor grad_rois = tensor(box_grad, 2, ROI_SHAPE);
  const int reqs[] = {ROIKIT_SKIP, ROIKIT_ADD, ROIKIT_WRITE};
  const double totals[] = {7 * MAP, 7 * MAP + 7 * OUT, 7 * OUT}, box_values[] = {3, 3, 0};
  roikit_options options;
  roikit_options_init(&options, sizeof options);
  options.num_threads = 2;
  fill(box_grad, R * 5, 3);
  for (int i = 0; i < 3; i++) {
    CHECK(roikit_roi_align_backward(&output, NULL, &rois, &params, &grad_data, reqs[i], &grad_rois,
                                    reqs[i], &options) == ROIKIT_OK);
    CHECK(near(sum(grad, MAP), totals[i]) && all_equal(box_grad, R * 5, box_values[i]));
  }
}

static void strides_and_byte_offset(void) {
  static float shifted[3 + MAP];
  const int64_t strides[] = {H * W * C, 1, W * C, C};
  for (int i = 0; i < MAP; i++) shifted[3 + nhwc(i, H * W)] = map[i];
  data.data = shifted;
  data.byte_offset = 3 * sizeof(float);
  data.strides = strides;
  CHECK(forward(ROIKIT_WRITE) == ROIKIT_OK);
  for (int i = 0; i < OUT; i++) CHECK(near(out[i], bin(i)));
}

static void no_boxes_need_no_memory(void) {
  const int64_t roi_shape[] = {0, 5}, out_shape[] = {0, C, P, P};
  rois = tensor(NULL, 2, roi_shape);
  output = tensor(NULL, 4, out_shape);
  CHECK(forward(ROIKIT_WRITE) == ROIKIT_OK);
  CHECK(roikit_roi_align_backward(&output, &data, &rois, &params, &grad_data, ROIKIT_WRITE, NULL,
                                  ROIKIT_SKIP, NULL) == ROIKIT_OK);
  CHECK(all_equal(grad, MAP, 0));
}

#define REFUSED(change, word)                             \
  do {                                                    \
    reset();                                              \
    change;                                               \
    CHECK(forward(ROIKIT_WRITE) != ROIKIT_OK);            \
    CHECK(strstr(roikit_last_error(), word) != NULL);     \
    CHECK(all_equal(out, OUT, 7));                        \
  } while (0)

static void bad_arguments_are_named_and_write_nothing(void) {
  CHECK(forward(3) == ROIKIT_INVALID_ARGUMENT);
  CHECK(roikit_roi_align(NULL, &rois, &params, &output, 0, NULL) == ROIKIT_INVALID_ARGUMENT);
  CHECK(roikit_roi_align(&data, &rois, NULL, &output, 0, NULL) == ROIKIT_INVALID_ARGUMENT);
  output.dtype_bits = 16;
  CHECK(forward(ROIKIT_WRITE) == ROIKIT_INVALID_TYPE);
  REFUSED(boxes[5] = N, "row 1");
  REFUSED(boxes[8] = NAN, "row 1");
  REFUSED(data.data = NULL, "data");
  REFUSED(data.shape = NULL, "data");
  REFUSED(data.byte_offset = 1, "data");
  REFUSED(data.ndim = 3, "data");
  REFUSED(data.dtype_code = 9, "data");
  REFUSED(rois.device_type = ROIKIT_CUDA, "rois");
  REFUSED(output.data = map, "output");
  REFUSED(params.pooled_size[0] = P + 1, "output");
  REFUSED(params.pooled_size[1] = 0, "pooled_size");
  REFUSED(params.sampling_ratio = 257, "sampling_ratio");
  REFUSED(params.size = 0, "params");
  REFUSED(params.size -= 1, "params");
}

static void caffe2_signature(void) {
  CHECK(roikit_caffe2_roi_align_forward(OUT, map, 1, C, H, W, P, P, 2, boxes, 5, out,
                                        ROIKIT_NCHW) == ROIKIT_OK);
  for (int i = 0; i < OUT; i++) CHECK(near(out[i], bin(i)));

  for (int i = 0; i < MAP; i++) map[nhwc(i, H * W)] = pixel(i);
  CHECK(roikit_caffe2_roi_align_forward(OUT, map, 1, C, H, W, P, P, -1, boxes, 5, out,
                                        ROIKIT_NHWC) == ROIKIT_OK);
  for (int i = 0; i < OUT; i++) CHECK(near(out[nhwc(i, P * P)], bin(i)));
  CHECK(roikit_caffe2_roi_align_forward(OUT, map, 1, C, H, W, P, P, 2, boxes, 5, out, 0) ==
        ROIKIT_INVALID_ARGUMENT);

  fill(out, OUT, 1);
  CHECK(roikit_caffe2_roi_align_backward(OUT, out, R, 1, C, H, W, P, P, 2, grad, boxes, 5) ==
        ROIKIT_OK);
  CHECK(near(sum(grad, MAP), 7 * MAP + OUT));
}

static void caffe2_signature_f64_with_four_columns(void) {
  double square[] = {1, 2, 3, 4}, box[] = {0, 0, 1, 1}, mean = 0;
  CHECK(roikit_caffe2_roi_align_forward_f64(1, square, 1, 1, 2, 2, 1, 1, 2, box, 4, &mean,
                                            ROIKIT_NCHW) == ROIKIT_OK);
  CHECK(mean == 2.5);
  CHECK(roikit_caffe2_roi_align_backward_f64(1, &mean, 1, 1, 1, 2, 2, 1, 1, 2, square, box, 4) ==
        ROIKIT_OK);
  for (int i = 0; i < 4; i++) CHECK(square[i] == i + 1.625);
}

static void settings(void) {
  const int64_t initial = roikit_get_num_threads();
  CHECK(strchr(roikit_version(), '.') && roikit_isa() && *roikit_gpu_state());
  CHECK(roikit_set_num_threads(7) == ROIKIT_OK && roikit_get_num_threads() == 7);
  CHECK(roikit_set_num_threads(-1) == ROIKIT_INVALID_ARGUMENT && roikit_get_num_threads() == 7);
  CHECK(roikit_set_num_threads(0) == ROIKIT_OK && roikit_get_num_threads() == initial);
}

/* Each struct ends where its allocation does, so that the sanitizer sees a step past it. */
static void older_and_shorter_structs(void) {
  const size_t params_size = offsetof(roikit_roi_align_params, spatial_scale);
  const size_t options_size = offsetof(roikit_options, num_threads);
  void *old_params = malloc(params_size), *old_options = malloc(options_size);
  roikit_roi_align_params_init(old_params, params_size);
  roikit_options_init(old_options, options_size);
  memcpy((char *)old_params + offsetof(roikit_roi_align_params, pooled_size), params.pooled_size,
         sizeof params.pooled_size);
  CHECK(roikit_roi_align(&data, &rois, old_params, &output, ROIKIT_WRITE, old_options) == ROIKIT_OK);
  for (int i = 0; i < OUT; i++) CHECK(near(out[i], bin(i)));
  free(old_params);
  free(old_options);
}

static void a_newer_struct_works_until_it_sets_a_new_field(void) {
  struct {
    roikit_roi_align_params known;
    int64_t added;
  } newer;
  roikit_roi_align_params_init(&newer.known, sizeof newer);
  newer.known.pooled_size[0] = newer.known.pooled_size[1] = P;
  CHECK(roikit_roi_align(&data, &rois, &newer.known, &output, ROIKIT_WRITE, NULL) == ROIKIT_OK);
  newer.added = 1;
  CHECK(roikit_roi_align(&data, &rois, &newer.known, &output, ROIKIT_WRITE, NULL) ==
        ROIKIT_UNSUPPORTED);
}

int main(void) {
  void (*const tests[])(void) = {
      forward_writes_adds_and_skips,
      backward_writes_adds_and_skips,
      strides_and_byte_offset,
      no_boxes_need_no_memory,
      bad_arguments_are_named_and_write_nothing,
      caffe2_signature,
      caffe2_signature_f64_with_four_columns,
      settings,
      older_and_shorter_structs,
      a_newer_struct_works_until_it_sets_a_new_field,
  };
  for (size_t i = 0; i < sizeof tests / sizeof *tests; i++) {
    reset();
    tests[i]();
  }
  return 0;
}
