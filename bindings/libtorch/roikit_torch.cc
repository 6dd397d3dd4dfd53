// Loads roikit's kernels into a C++ program that uses libtorch 2.10 or later: `roikit::*` and
// torchvision's roi_align, ps_roi_align, deform_conv2d and nms, on the CPU and CUDA.
//
// MIT or Apache-2.0.

#include <ATen/Context.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/arange.h>
#include <dlfcn.h>

#include "roikit.hpp"

namespace {

// As in the layer's abi.rs. A tensor's handle is an `at::Tensor*`.
struct Host {
  void* (*find)(const char*) = [](const char* name) { return dlsym(RTLD_DEFAULT, name); };
  void (*raise)(int32_t, const char*) = [](int32_t status, const char* message) {
    throw roikit::Error(status > ROIKIT_INTERNAL_ERROR ? ROIKIT_OUT_OF_MEMORY : status, message);
  };
  bool (*allows_tf32)() = [] {
    return at::globalContext().float32Precision(at::Float32Backend::CUDA, at::Float32Op::MATMUL) ==
           at::Float32Precision::TF32;
  };
  at::Tensor* (*fill)(at::Tensor*, bool) = [](at::Tensor* tensor, bool counts) -> at::Tensor* {
    try {
      const at::Tensor rows = counts ? tensor->flatten(1) : tensor->zero_();
      if (counts) rows.copy_(at::arange(rows.size(1), rows.options()));
      return tensor;
    } catch (const std::exception&) {
      delete tensor;
      return nullptr;
    }
  };
  void* only_in_python[2] = {};
};

// The dispatcher warns that torchvision's kernels are overridden, which is this file's purpose.
struct Silence : c10::WarningHandler {
  void process(const c10::Warning&) override {}
};

}  // namespace

extern "C" bool roikit_torch_load(const void* host);
extern "C" int32_t roikit_torch_register(const char* space, const char* device, bool is_wanted);

[[maybe_unused]] static const bool loaded = [] {
  const Host host;
  TORCH_CHECK(roikit_torch_load(&host), "roikit cannot find the C functions of this PyTorch");
  Silence silence;
  const c10::WarningUtils::WarningHandlerGuard guard(&silence);
  for (const std::string space : {"roikit", "torchvision"}) {
    // Python may have defined the first, and torchvision the second.
    const bool is_defined = c10::Dispatcher::singleton().findSchema({space + "::roi_align", ""}).has_value();
    for (const char* device : {static_cast<const char*>(nullptr), "CPU", "CUDA"}) {
      if (device || !is_defined) TORCH_CHECK(roikit_torch_register(space.c_str(), device, true) >= 0);
    }
  }
  return true;
}();
