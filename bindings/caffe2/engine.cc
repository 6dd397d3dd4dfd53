// roikit's operators in Caffe2, under the engine "ROIKIT". A gradient inherits the engine.
//
// `roikit.caffe2.load()` compiles this file. Define ROIKIT_CAFFE2_CUDA for the CUDA context too.

#include <caffe2/core/operator.h>
#ifdef ROIKIT_CAFFE2_CUDA
#include <caffe2/core/context_gpu.h>
#endif

#include <algorithm>
#include <array>
#include <cmath>

#include "roikit.hpp"

namespace caffe2 {
namespace {

roikit::Options OptionsFor(CPUContext&) { return {}; }

#ifdef ROIKIT_CAFFE2_CUDA
roikit::Options OptionsFor(CUDAContext& context) {
  roikit::Options options;
  options.stream = context.cuda_stream();
  return options;
}
#endif

// A pooling operator, (X, RoIs) -> Y, or its gradient, (X, RoIs, dY) -> dX. `Entry` names the
// library's parameters and functions for it.
template <class Entry, class Context, bool kIsGradient>
class PoolingOp final : public Operator<Context> {
 public:
  PoolingOp(const OperatorDef& def, Workspace* workspace)
      : Operator<Context>(def, workspace), built_in_(def), workspace_(workspace) {
    built_in_.clear_engine();
    const auto order = Argument<std::string>("order", "NCHW");
    const StorageOrder parsed = StringToStorageOrder(order);
    CAFFE_ENFORCE(parsed != StorageOrder::UNKNOWN, "order: is ", order, ", expected NCHW or NHWC");
    nhwc_ = parsed == StorageOrder::NHWC;
    params_.pooled_size[0] = Argument("pooled_h", 1);
    params_.pooled_size[1] = Argument("pooled_w", 1);
    params_.spatial_scale = Argument("spatial_scale", 1.0f);
    params_.sampling_ratio = Argument("sampling_ratio", -1);
    params_.aligned = Argument("aligned", false);
  }

  bool RunOnDevice() override {
    roikit::Options options = OptionsFor(this->context_);
    options.truncate_image_index = 1;  // As Caffe2's own operators do.
    try {
      Compute(options);
    } catch (const roikit::Error& error) {
      if (BuiltInCanRun()) return CreateOperator(built_in_, workspace_)->Run();
      // Caffe2 adds the operator's definition to its own exceptions only.
      CAFFE_THROW("roikit: ", error.what());
    }
    return true;
  }

 private:
  void Compute(const roikit::Options& options) {
    const auto data = MapInput(0, "X");
    const auto rois = RoisInput(1);
    if (kIsGradient) {
      const auto grad_output = MapInput(2, "dY");
      Entry::backward(grad_output, data, rois, params_, MapOutput(data.shape()), {}, options);
    } else {
      const auto shape = Entry::output_shape(data.shape(), rois.shape()[0], params_);
      Entry::forward(data, rois, params_, MapOutput(shape), options);
    }
  }

  // Whether a call that roikit has refused is only beyond its limits, such as on coordinates or on
  // `sampling_ratio`. Caffe2's own operator checks little, and would read astray on any other.
  bool BuiltInCanRun() {
    const bool exists = Device().type == ROIKIT_CPU && CPUOperatorRegistry()->Has(built_in_.type());
    if (!exists || (kIsGradient && nhwc_)) return false;  // Its gradient ignores `order`.
    const auto data = MapInput(0, "X").shape();
    const int64_t rows = RoisInput(1).shape()[0];
    const int64_t columns = RoisInput(1).shape()[1];
    const int64_t height = params_.pooled_size[0];
    const int64_t width = params_.pooled_size[1];
    if (rows == 0 || height < 1 || width < 1 || data[2] < 1 || data[3] < 1) return false;
    if (columns != Entry::kCoordinates && columns != Entry::kCoordinates + 1) return false;
    const roikit::Shape<4> pooled = {rows, data[1], height, width};
    if (kIsGradient && MapInput(2, "dY").shape() != pooled) return false;

    const float scale = params_.spatial_scale;
    const auto is_finite = [&](float value) { return std::isfinite(value * scale); };
    const auto samples = [&](double length, int64_t bins) {
      const double ratio = params_.sampling_ratio;
      return ratio > 0 ? ratio * bins : std::abs(length * scale) + bins;
    };
    const float* row = this->Input(1).template data<float>();
    for (const float* end = row + rows * columns; row != end; row += columns) {
      const float image = columns > Entry::kCoordinates ? row[0] : 0;
      if (!(image > -1 && image < data[0]) || !std::all_of(row, row + columns, is_finite)) {
        return false;
      }
      const auto sides = Entry::sides(row + columns - Entry::kCoordinates);
      // It counts a box's samples in an int.
      if (samples(sides[0], width) * samples(sides[1], height) > INT32_MAX) return false;
    }
    return true;
  }

  roikit::View<const float, 4> MapInput(int index, const char* name) {
    const auto shape = InputShape<4>(index, name);
    return Map(this->Input(index).template data<float>(), shape);
  }

  roikit::View<const float, 2> RoisInput(int index) {
    // Caffe2 takes an empty blob of any shape and type for no boxes.
    // Five columns are valid for upright and for rotated boxes.
    if (this->Input(index).numel() == 0) return {nullptr, {0, 5}, Device()};
    const auto shape = InputShape<2>(index, "RoIs");
    return {this->Input(index).template data<float>(), shape, Device()};
  }

  // `shape` is (N, C, H, W) in either order.
  roikit::View<float, 4> MapOutput(roikit::Shape<4> shape) {
    if (nhwc_) std::rotate(shape.begin() + 1, shape.begin() + 2, shape.end());
    Tensor* output = this->Output(0, shape, at::dtype<float>());
    float* data = output->template mutable_data<float>();
    if (Device().type == ROIKIT_CPU) roikit_advise_huge_pages(data, output->nbytes());
    return Map(data, shape);
  }

  template <class T>
  T Argument(const char* name, T fallback) const {
    return this->template GetSingleArgument<T>(name, fallback);
  }

  roikit::Device Device() const {
    const auto device = this->context_.device();
    return device.is_cuda() ? roikit::Device::cuda(device.index()) : roikit::Device::cpu();
  }

  template <size_t Rank>
  roikit::Shape<Rank> InputShape(int index, const char* name) {
    const Tensor& tensor = this->Input(index);
    CAFFE_ENFORCE(tensor.dim() == Rank, name, ": has shape ", tensor.sizes(), ", expected ", Rank,
                  " dimensions");
    CAFFE_ENFORCE(tensor.IsType<float>(), name, ": is ", tensor.dtype(), ", expected float");
    roikit::Shape<Rank> shape;
    std::copy_n(tensor.sizes().begin(), Rank, shape.begin());
    return shape;
  }

  template <class T>
  roikit::View<T, 4> Map(T* data, const roikit::Shape<4>& stored) const {
    using View = roikit::View<T, 4>;
    return nhwc_ ? View::nhwc(data, stored, Device()) : View(data, stored, Device());
  }

  typename Entry::Params params_;
  bool nhwc_;
  OperatorDef built_in_;
  Workspace* workspace_;
};

#ifdef ROIKIT_CAFFE2_CUDA
#define REGISTER_ON_CUDA(name, ...) REGISTER_CUDA_OPERATOR_WITH_ENGINE(name, ROIKIT, __VA_ARGS__)
#else
#define REGISTER_ON_CUDA(name, ...)
#endif

// Registers the Caffe2 operator `name` and its gradient. roikit/caffe2.py lists the same names.
#define REGISTER(name)                                                                         \
  REGISTER_CPU_OPERATOR_WITH_ENGINE(name, ROIKIT, PoolingOp<name, CPUContext, false>)          \
  REGISTER_CPU_OPERATOR_WITH_ENGINE(name##Gradient, ROIKIT, PoolingOp<name, CPUContext, true>) \
  REGISTER_ON_CUDA(name, PoolingOp<name, CUDAContext, false>)                                  \
  REGISTER_ON_CUDA(name##Gradient, PoolingOp<name, CUDAContext, true>)

struct RoIAlign {
  using Params = roikit::RoiAlignParams;
  static constexpr auto output_shape = roikit::roi_align_output_shape;
  static constexpr auto forward = roikit::roi_align;
  static constexpr auto backward = roikit::roi_align_backward;
  static constexpr int64_t kCoordinates = 4;
  static std::array<float, 2> sides(const float* box) { return {box[2] - box[0], box[3] - box[1]}; }
};
REGISTER(RoIAlign)

struct RoIAlignRotated {
  using Params = roikit::RoiAlignRotatedParams;
  static constexpr auto output_shape = roikit::roi_align_rotated_output_shape;
  static constexpr auto forward = roikit::roi_align_rotated;
  static constexpr auto backward = roikit::roi_align_rotated_backward;
  static constexpr int64_t kCoordinates = 5;
  static std::array<float, 2> sides(const float* box) { return {box[2], box[3]}; }
};
REGISTER(RoIAlignRotated)

}  // namespace
}  // namespace caffe2
