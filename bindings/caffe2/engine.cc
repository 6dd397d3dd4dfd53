// roikit's operators in Caffe2, under the engine "ROIKIT". A gradient inherits its operator's engine.
//
// `roikit.caffe2.load()` compiles this file. Define ROIKIT_CAFFE2_CUDA for the CUDA context too.

#include <caffe2/core/operator.h>
#ifdef ROIKIT_CAFFE2_CUDA
#include <caffe2/core/context_gpu.h>
#endif

#include <algorithm>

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

// What the pooling operators share: their arguments, and tensors as views. `Kind` names the
// library's parameters and functions for one of them.
template <class Kind, class Context>
class PoolingOp : public Operator<Context> {
 public:
  PoolingOp(const OperatorDef& def, Workspace* workspace) : Operator<Context>(def, workspace) {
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

  bool RunOnDevice() final {
    try {
      Compute(OptionsFor(this->context_));
    } catch (const roikit::Error& error) {
      // Caffe2 adds the operator's definition to its own exceptions only.
      CAFFE_THROW("roikit: ", error.what());
    }
    return true;
  }

 protected:
  virtual void Compute(const roikit::Options& options) = 0;

  roikit::View<const float, 4> MapInput(int index, const char* name) {
    const auto shape = InputShape<4>(index, name);
    return Map(this->Input(index).template data<float>(), shape);
  }

  roikit::View<const float, 2> RoisInput(int index) {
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

  typename Kind::Params params_;

 private:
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

  bool nhwc_;
};

// (X, RoIs) -> Y
template <class Kind, class Context>
class ForwardOp final : public PoolingOp<Kind, Context> {
 public:
  using PoolingOp<Kind, Context>::PoolingOp;

 private:
  void Compute(const roikit::Options& options) override {
    const auto data = this->MapInput(0, "X");
    const auto rois = this->RoisInput(1);
    const auto shape = Kind::output_shape(data.shape(), rois.shape()[0], this->params_);
    Kind::forward(data, rois, this->params_, this->MapOutput(shape), options);
  }
};

// (X, RoIs, dY) -> dX
template <class Kind, class Context>
class GradientOp final : public PoolingOp<Kind, Context> {
 public:
  using PoolingOp<Kind, Context>::PoolingOp;

 private:
  void Compute(const roikit::Options& options) override {
    const auto data = this->MapInput(0, "X"), grad_output = this->MapInput(2, "dY");
    const auto rois = this->RoisInput(1);
    Kind::backward(grad_output, data, rois, this->params_, this->MapOutput(data.shape()), {},
                   options);
  }
};

#ifdef ROIKIT_CAFFE2_CUDA
#define REGISTER_ON_CUDA(name, ...) REGISTER_CUDA_OPERATOR_WITH_ENGINE(name, ROIKIT, __VA_ARGS__)
#else
#define REGISTER_ON_CUDA(name, ...)
#endif

// Registers the Caffe2 operator `name` and its gradient. roikit/caffe2.py lists the same names.
#define REGISTER(name)                                                                      \
  REGISTER_CPU_OPERATOR_WITH_ENGINE(name, ROIKIT, ForwardOp<name, CPUContext>)              \
  REGISTER_CPU_OPERATOR_WITH_ENGINE(name##Gradient, ROIKIT, GradientOp<name, CPUContext>)   \
  REGISTER_ON_CUDA(name, ForwardOp<name, CUDAContext>)                                      \
  REGISTER_ON_CUDA(name##Gradient, GradientOp<name, CUDAContext>)

struct RoIAlign {
  using Params = roikit::RoiAlignParams;
  static constexpr auto output_shape = roikit::roi_align_output_shape;
  static constexpr auto forward = roikit::roi_align;
  static constexpr auto backward = roikit::roi_align_backward;
};
REGISTER(RoIAlign)

struct RoIAlignRotated {
  using Params = roikit::RoiAlignRotatedParams;
  static constexpr auto output_shape = roikit::roi_align_rotated_output_shape;
  static constexpr auto forward = roikit::roi_align_rotated;
  static constexpr auto backward = roikit::roi_align_rotated_backward;
};
REGISTER(RoIAlignRotated)

}  // namespace
}  // namespace caffe2
