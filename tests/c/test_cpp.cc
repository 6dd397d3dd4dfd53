// roikit.hpp as a C++14 caller sees it: each argument must reach its place in the C call.
#include <cmath>
#include <cstring>
#include <numeric>

#include "check.h"
#include "roikit.hpp"

using roikit::View;

static_assert(std::is_convertible<View<const float, 4>, roikit::Input<4>>::value, "");
static_assert(!std::is_convertible<View<const float, 4>, roikit::Output<4>>::value, "read-only");
static_assert(!std::is_convertible<View<float, 2>, roikit::Input<4>>::value, "the wrong rank");

namespace {

constexpr int C = 3, H = 6, W = 8, PH = 2, PW = 4, BINS = C * PH * PW;

// Every channel is a plane, so the mean of a bin is the value at its centre.
double plane(int c, double y, double x) { return 100 * c + 10 * y + x; }

// One box, from (2, 1) to (6, 3) on the map.
template <class T>
struct Problem {
  explicit Problem(bool nhwc = false) : nhwc(nhwc) {
    for (int i = 0; i < C * H * W; i++) map[at(i, H * W)] = plane(i / (H * W), i / W % H, i % W);
    params.pooled_size[0] = PH;
    params.pooled_size[1] = PW;
    params.spatial_scale = 0.5;
  }

  int at(int i, int area) const { return nhwc ? i % area * C + i / area : i; }

  View<T, 4> view(std::vector<T>& values, int height, int width) const {
    return nhwc ? View<T, 4>::nhwc(values.data(), {1, height, width, C})
                : View<T, 4>(values.data(), {1, C, height, width});
  }
  View<T, 4> data() { return view(map, H, W); }
  View<T, 4> output() { return view(out, PH, PW); }
  View<T, 4> grad_data() { return view(grad, H, W); }
  View<T, 2> rois() { return {box, {1, 5}}; }

  bool output_is_right(double before = 0) const {
    for (int i = 0; i < BINS; i++) {
      const double bin = plane(i / (PH * PW), 1.5 + i / PW % PH, 2.5 + i % PW);
      if (std::abs(out[at(i, PH * PW)] - before - bin) > 1e-3) return false;
    }
    return true;
  }

  // `out` starts as ones, whose gradient sums to the number of bins.
  bool gradient_is_right(double before = 0) const {
    const double inside = grad[at(2 * W + 4, H * W)] - before, outside = grad[0] - before;
    const double sum = std::accumulate(grad.begin(), grad.end(), 0.0) - before * grad.size();
    return inside == 1 && outside == 0 && sum == BINS;
  }

  bool nhwc;
  std::vector<T> map = std::vector<T>(C * H * W), grad = std::vector<T>(C * H * W, 7);
  std::vector<T> out = std::vector<T>(BINS, 1);
  T box[5] = {0, 4, 2, 12, 6};
  roikit::RoiAlignParams params;
};

template <class Call>
bool refused(roikit_status status, const char* name, Call call) {
  try {
    call();
  } catch (const roikit::Error& error) {
    return error.status() == status && std::strstr(error.what(), name);
  }
  return false;
}

template <class T>
void views(bool nhwc) {
  Problem<T> p(nhwc);
  CHECK(roikit::roi_align_output_shape(p.data().shape(), 1, p.params) == p.output().shape());
  CHECK(roikit::pooling_workspace_size(p.data(), p.output().shape()) == 0);
  roikit::roi_align_backward(p.output(), {}, p.rois(), p.params, accumulate(p.grad_data()));
  CHECK(p.gradient_is_right(7));
  T grad_box[5] = {7, 7, 7, 7, 7};
  roikit::roi_align_backward(p.output(), p.data(), p.rois(), p.params, p.grad_data(),
                             View<T, 2>(grad_box, {1, 5}));
  CHECK(p.gradient_is_right() && grad_box[4] == 0);
  roikit::roi_align(p.data(), p.rois(), p.params, accumulate(p.output()));
  CHECK(p.output_is_right(1));
  roikit::roi_align(p.data(), p.rois(), p.params, p.output());
  CHECK(p.output_is_right());
}

template <class T>
void caffe2_parameter_lists(bool nhwc) {
  enum StorageOrder { NHWC = 1, NCHW = 2 };
  Problem<T> p(nhwc), q;
  roikit::ROIAlignForward<T>(BINS, p.map.data(), 0.5, C, H, W, PH, PW, 2, p.box, 5, p.out.data(),
                             nhwc ? NHWC : NCHW);
  CHECK(p.output_is_right());
  roikit::ROIAlignBackward(BINS, q.out.data(), 1, 0.5, C, H, W, PH, PW, 1, q.grad.data(), q.box + 1,
                           4);
  CHECK(q.gradient_is_right(7));
  CHECK(refused(ROIKIT_INVALID_ARGUMENT, "order", [&] {
    roikit::ROIAlignForward(BINS, p.map.data(), 1, C, H, W, PH, PW, 2, p.box, 5, p.out.data(), 0);
  }));
}

// With a trailing stream. These arguments are refused before any GPU is looked for.
template <class T>
void caffe2_parameter_lists_on_a_stream() {
  Problem<T> p;
  CHECK(refused(ROIKIT_INVALID_ARGUMENT, "height", [&] {
    roikit::ROIAlignForward(BINS, p.map.data(), 1, C, -1, W, PH, PW, 2, p.box, 5, p.out.data(),
                            ROIKIT_NCHW, nullptr);
  }));
  CHECK(refused(ROIKIT_INVALID_ARGUMENT, "width", [&] {
    roikit::ROIAlignBackward(BINS, p.out.data(), 1, 1, C, H, -1, PH, PW, 2, p.grad.data(), p.box, 5,
                             nullptr);
  }));
}

// The average of 1 and 3, broadcast over a map by its strides.
template <class Half>
void halves(uint16_t one, uint16_t three, uint16_t two) {
  const Half map[] = {{one}, {three}};
  const float box[] = {0, 0, 1, 1};
  Half out{0};
  roikit::roi_align(View<const Half, 4>::strided(map, {1, 1, 5, 2}, {0, 0, 0, 1}),
                    View<const float, 2>(box, {1, 4}), {}, View<Half, 4>(&out, {1, 1, 1, 1}));
  CHECK(out.bits == two);
}

void multi_scale() {
  Problem<float> p, other;
  other.map.assign(other.map.size(), -1);
  const double scales[] = {1, 0.5};
  const int64_t level = 1;
  const View<const int64_t, 1> levels(&level, {1});
  roikit::MultiScaleRoiAlignParams params;
  params.spatial_scales = scales;
  params.num_maps = 2;
  params.pooled_size[0] = PH;
  params.pooled_size[1] = PW;
  const auto shape = roikit::multi_scale_roi_align_output_shape(p.data().shape(), 1, params);
  CHECK(shape == p.output().shape());
  roikit::multi_scale_roi_align_backward(p.output(), {}, p.rois(), levels, params,
                                         {{}, accumulate(p.grad_data())});
  CHECK(p.gradient_is_right(7));
  roikit::multi_scale_roi_align({other.data(), p.data()}, p.rois(), levels, params, p.output());
  CHECK(p.output_is_right());
  CHECK(refused(ROIKIT_INVALID_ARGUMENT, "data: has 1 tensors, expected 2", [&] {
    roikit::multi_scale_roi_align({p.data()}, p.rois(), {}, params, p.output());
  }));
}

// The problem's box, with no angle.
void rotated() {
  Problem<float> p;
  const float box[] = {0, 8, 4, 8, 4, 0};
  const View<const float, 2> rois(box, {1, 6});
  roikit::RoiAlignRotatedParams params;
  params.pooled_size[0] = PH;
  params.pooled_size[1] = PW;
  params.spatial_scale = 0.5;
  CHECK(roikit::roi_align_rotated_output_shape(p.data().shape(), 1, params) == p.output().shape());
  roikit::roi_align_rotated_backward(p.output(), {}, rois, params, accumulate(p.grad_data()));
  CHECK(p.gradient_is_right(7));
  roikit::roi_align_rotated(p.data(), rois, params, p.output());
  CHECK(p.output_is_right());
}

// The centres of the problem's outermost bins.
void crop() {
  Problem<double> p;
  double box[] = {1.5 / (H - 1), 2.5 / (W - 1), 2.5 / (H - 1), 5.5 / (W - 1)}, grad[4];
  const View<double, 2> boxes(box, {1, 4});
  const uint8_t image = 0;
  const View<const uint8_t, 1> indices(&image, {1});
  roikit::CropAndResizeParams params;
  params.crop_size[0] = PH;
  params.crop_size[1] = PW;
  CHECK(roikit::crop_and_resize_output_shape(p.data().shape(), 1, params) == p.output().shape());
  roikit::crop_and_resize_backward(p.output(), p.data(), boxes, indices, params, p.grad_data(),
                                   View<double, 2>(grad, {1, 4}));
  CHECK(std::abs(std::accumulate(p.grad.begin(), p.grad.end(), 0.0) - BINS) < 1e-9);
  CHECK(std::abs(grad[0] - 10 * (H - 1) * BINS / 2) < 1e-9);
  roikit::crop_and_resize(p.data(), boxes, indices, params, p.output());
  CHECK(p.output_is_right());
}

// One sample, half way between the pixels 1 and 5.
void deformable_convolution() {
  float data[] = {1, 5}, offset[] = {0, 0.5}, weight = 2, bias = 10, mask = 0.25, out = 0;
  const auto view = [](float* values, int channels = 1, int width = 1) {
    return View<float, 4>(values, {1, channels, 1, width});
  };
  const roikit::DeformConv2dInputs inputs{view(data, 1, 2), view(offset, 2), view(&weight),
                                          View<float, 1>(&bias, {1}), view(&mask)};
  roikit::DeformConv2dParams params;
  params.stride[1] = 2;
  const auto shape = roikit::deform_conv2d_output_shape({1, 1, 1, 2}, {1, 1, 1, 1}, params);
  CHECK(shape == view(&out).shape());
  CHECK(roikit::deform_conv2d_workspace_size(inputs, params, true) == 0);
  roikit::deform_conv2d(inputs, params, view(&out));
  CHECK(out == 11.5);

  float one = 1;
  std::vector<float> grads(7, 100);
  roikit::deform_conv2d_backward(view(&one), inputs, params,
                                 {view(&grads[0], 1, 2), view(&grads[2], 2), view(&grads[4]),
                                  accumulate(View<float, 1>(&grads[5], {1})), view(&grads[6])});
  CHECK((grads == std::vector<float>{0.25, 0.25, -1.5, 2, 0.75, 101, 6}));
}

// One sample, at the box's corner (3.5, 1.5), moved right by a quarter of its 4 pixels.
void deformable_pooling() {
  Problem<float> p;
  float box[] = {0, 4, 2, 7, 3}, offset[] = {1, 0}, grad_offset[] = {1, 1};
  const View<float, 2> rois(box, {1, 5});
  const View<float, 4> moves(offset, {1, 2, 1, 1}), grad_moves(grad_offset, {1, 2, 1, 1});
  roikit::DeformPsroiPoolParams params;
  params.trans_std = 0.25;
  const View<float, 4> output(p.out.data(),
                              roikit::deform_psroi_pool_output_shape(p.data().shape(), 1, params));
  roikit::deform_psroi_pool_backward(output, p.data(), rois, moves, params, p.grad_data(), {},
                                     accumulate(grad_moves));
  CHECK(p.grad[W + 4] == 0.25 && grad_offset[0] == 1 + C && grad_offset[1] == 1 + 5 * C);
  roikit::deform_psroi_pool(p.data(), rois, moves, params, output);
  CHECK(p.out[2] == plane(2, 1.5, 4.5));
}

// One point, a quarter of the way from the first pixel's centre to the second's.
void deformable_attention() {
  const float value[] = {2, 6}, location[] = {0.375f, 0.5f}, weight = 3;
  int32_t shapes[] = {1, 2};
  const roikit::DeformableAttentionInputs inputs{
      View<const float, 4>(value, {1, 2, 1, 1}), View<int32_t, 2>(shapes, {1, 2}),
      View<const float, 6>(location, {1, 1, 1, 1, 1, 2}),
      View<const float, 5>(&weight, {1, 1, 1, 1, 1})};
  CHECK((roikit::multi_scale_deformable_attention_output_shape({2, 9, 3, 5}, {2, 7, 3, 1, 4, 2}) ==
         roikit::Shape<3>{2, 7, 15}));
  CHECK(roikit::multi_scale_deformable_attention_workspace_size(
            inputs.value, inputs.sampling_locations, true) == 0);
  float out = 0;
  const View<float, 3> output(&out, {1, 1, 1});
  roikit::multi_scale_deformable_attention(inputs, output);
  CHECK(out == 9);

  out = 1;
  std::vector<float> grads(5, 100);
  roikit::multi_scale_deformable_attention_backward(
      output, inputs,
      {View<float, 4>(&grads[0], {1, 2, 1, 1}), View<float, 6>(&grads[2], {1, 1, 1, 1, 1, 2}),
       accumulate(View<float, 5>(&grads[4], {1, 1, 1, 1, 1}))});
  CHECK((grads == std::vector<float>{2.25, 0.75, 24, -9, 103}));

  shapes[0] = 2;
  CHECK(refused(ROIKIT_INVALID_ARGUMENT, "4 pixels, expected the 2",
                [&] { roikit::multi_scale_deformable_attention(inputs, output); }));
}

// The second box is half of the first, and the third is the first in another class.
void detection() {
  const float corners[] = {0, 0, 2, 1, 0, 0, 1, 1, 0, 0, 2, 1}, scores[] = {0.75f, 0.5f, 1};
  const float turned[] = {1, 0, 2, 1, 0, 0.5f, 0, 1, 1, 90, 1, 0, 1, 2, 90};
  const int32_t classes[] = {4, 4, -1};
  roikit::NmsInputs inputs{View<const float, 2>(corners, {3, 4}), View<const float, 1>(scores, {3}),
                           View<const int32_t, 1>(classes, {3})};
  std::vector<int64_t> kept(4);
  const View<int64_t, 1> indices(&kept[0], {3}), count(&kept[3], {1});
  roikit::NmsParams params;
  params.inclusive = 1;
  CHECK(roikit::nms_workspace_size(inputs.boxes) == 0);
  roikit::nms(inputs, params, {indices, count});
  CHECK((kept == std::vector<int64_t>{2, 0, -1, 2}));
  CHECK(refused(ROIKIT_INVALID_ARGUMENT, "count: is to be added to",
                [&] { roikit::nms(inputs, params, {indices, accumulate(count)}); }));

  std::vector<float> out(3);
  roikit::soft_nms(inputs, {}, {indices, count}, View<float, 1>(out.data(), {3}));
  CHECK((kept == std::vector<int64_t>{2, 0, 1, 3} && out == std::vector<float>{1, 0.75, 0.25}));

  const View<const float, 2> boxes(turned, {3, 5}), first(turned, {1, 5});
  CHECK(roikit::nms_rotated_workspace_size(boxes) == 0);
  roikit::nms_rotated({boxes, inputs.scores}, {}, {indices, count});
  CHECK((kept == std::vector<int64_t>{2, 1, -1, 2}));

  roikit::BoxIouRotatedParams pairing;
  roikit::box_iou_rotated(first, boxes, pairing, View<float, 2>(out.data(), {1, 3}));
  pairing.aligned = 1;
  roikit::box_iou_rotated(boxes, boxes, pairing, accumulate(View<float, 1>(out.data(), {3})));
  CHECK((out == std::vector<float>{2, 1.5, 2}));
}

void pasting() {
  const float mask[] = {1, 3}, box[] = {1, 0, 5, 1};
  std::array<bool, 6> set{};
  roikit::PasteMasksParams params;
  params.image_size[1] = 6;
  params.rule = ROIKIT_PASTE_DETECTRON2;
  params.threshold = 1.5;
  const View<const float, 3> masks(mask, {1, 1, 2});
  const View<bool, 3> output(set.data(), roikit::paste_masks_output_shape(masks.shape(), 1, params));
  roikit::paste_masks(masks, View<const float, 2>(box, {1, 4}), params, output);
  CHECK((set == std::array<bool, 6>{{false, false, true, true, true, false}}));
}

void errors_and_settings() {
  Problem<float> p;
  roikit::Options options;
  const auto forward = [&] { roikit::roi_align(p.data(), p.rois(), p.params, p.output(), options); };
  options.num_threads = -1;
  CHECK(refused(ROIKIT_INVALID_ARGUMENT, "num_threads", forward));
  options = {};
  p.box[0] = 1;
  CHECK(refused(ROIKIT_INVALID_ARGUMENT, "row 0", forward));
  CHECK(refused(ROIKIT_INVALID_TYPE, "output", [&] {
    roikit::roi_align(p.data(), p.rois(), p.params, Problem<double>().output());
  }));
  CHECK(p.out == std::vector<float>(BINS, 1));
  roikit::set_num_threads(3);
  CHECK(roikit::get_num_threads() == 3);
}

}  // namespace

int main() {
  for (const bool nhwc : {false, true}) {
    views<float>(nhwc);
    views<double>(nhwc);
    caffe2_parameter_lists<float>(nhwc);
    caffe2_parameter_lists<double>(nhwc);
  }
  caffe2_parameter_lists_on_a_stream<float>();
  caffe2_parameter_lists_on_a_stream<double>();
  halves<roikit::f16>(0x3c00, 0x4200, 0x4000);
  halves<roikit::bf16>(0x3f80, 0x4040, 0x4000);
  multi_scale();
  rotated();
  crop();
  deformable_convolution();
  deformable_pooling();
  deformable_attention();
  detection();
  pasting();
  errors_and_settings();
}
