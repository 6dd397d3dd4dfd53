// MXNet's extension protocol, version 11 (MXNet 1.9 and 2.0), for stateless dense operators.
//
// Only C types cross, so no MXNet header is needed. MXNet never calls the "function pointers" that
// it gets from `_opRegGet`; it hands them back to the `_opCall*` entry points. So they are opaque
// handles here, each the address of a table entry.

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <limits>
#include <new>
#include <numeric>
#include <stdexcept>
#include <string>

#include "adapter.h"

#define EXPORT extern "C" __attribute__((visibility("default")))

using namespace roikit::mxnet;

namespace {

constexpr int kProtocolVersion = 11;
constexpr unsigned kUnknownDimension = std::numeric_limits<unsigned>::max();
constexpr int kUnknownType = -1, kFloat32 = 0, kFloat64 = 1;

struct DType {
  const char* name;
  uint8_t code, bits;
};
// In the order of MXNet's numbers. Those that no operator takes have no bits.
constexpr DType kDTypes[] = {
    {"float32", ROIKIT_FLOAT, 32}, {"float64", ROIKIT_FLOAT, 64}, {"float16", ROIKIT_FLOAT, 16},
    {"uint8", ROIKIT_UINT, 8},     {"int32", ROIKIT_INT, 32},     {"int8", ROIKIT_INT, 8},
    {"int64", ROIKIT_INT, 64},     {"bool", 0, 0},                {"int16", 0, 0},
    {"uint16", 0, 0},              {"uint32", 0, 0},              {"uint64", 0, 0},
    {"bfloat16", ROIKIT_BFLOAT, 16},
};

const DType& dtype_of(int number) {
  if (number < 0 || number >= static_cast<int>(std::size(kDTypes))) {
    throw std::invalid_argument("MXNet's dtype number " + std::to_string(number) + " is not known");
  }
  return kDTypes[number];
}

// Names the input with a bad dtype. Otherwise the error would come from one of the built-in
// operators that the Python package puts before it, or would name the output.
void check_dtype(const std::string& name, int number, bool is_features) {
  const DType& dtype = dtype_of(number);
  const bool is_float = dtype.code == ROIKIT_FLOAT || dtype.code == ROIKIT_BFLOAT;
  if (is_float || (dtype.bits != 0 && !is_features)) return;
  throw std::invalid_argument(name + ": has dtype " + dtype.name + ", " +
                              (is_features ? "expected a float" : "which is not supported"));
}

// Whether the node feeds a Reshape, which narrows each size to 32 bits and so turns
// kUnknownDimension back into -1. The Reshape also drops a fifth axis of size 1. That axis keeps it
// from MKL-DNN's kernel, which fails on an empty array.
bool has_output_guard(const Attributes& attributes) {
  return attributes.optional("__output_guard__", false);
}

// The Python package marks each node that it makes or loads. It has then checked the keys, among
// which may be any of the user's `attr=`.
bool is_marked(const Attributes& attributes) {
  bool guarded = false;
  return has_output_guard(attributes) || attributes.get("__guarded__", guarded);
}

// MXNet does not say when a gradient is to be added to, so without guards it could be wrong.
void require_guards(const Entry& entry, const Attributes& attributes) {
  if (has_output_guard(attributes) || attributes.optional("__guarded__", false)) return;
  const std::string name = entry.name;
  const std::string prefix = "roikit_";
  if (name.rfind(prefix, 0) != 0) {
    throw std::logic_error(
        "libroikit_mxnet_inference has replaced this operator, and is for inference only; to "
        "train, load libroikit_mxnet and a graph from roikit.mxnet.convert");
  }
  throw std::logic_error("the bare operator is for inference only; to train, call roikit.mxnet." +
                         name.substr(prefix.size()) +
                         ". A graph that roikit 0.1.0 saved trains once it has been loaded in "
                         "Python, after roikit.mxnet.load()");
}

struct Kernel {
  const Entry* entry;
  bool backward;
};

// One handle for each context, in arrays that must outlive `_opRegGet`.
constexpr int kNumContexts = 2;
const char* contexts[kNumContexts] = {"cpu", "gpu"};
struct Registration {
  Kernel forward, backward;
  const Kernel* forward_handles[kNumContexts];
  const Kernel* backward_handles[kNumContexts];
};

// MXNet reads messages on the calling thread, straight after each call.
thread_local char message[1024];

// Runs `body`; the protocol's result is 1 for success. No exception reaches MXNet.
template <class Body>
int guarded(const Entry& entry, Body body) noexcept {
  message[0] = '\0';
  try {
    body();
    return 1;
  } catch (const std::exception& error) {
    std::snprintf(message, sizeof message, "%s: %s", entry.name, error.what());
    return 0;
  }
}

// MXNet releases these through `_opCallFree`.
template <class T>
T* allocate(size_t count) {
  void* memory = std::calloc(std::max<size_t>(count, 1), sizeof(T));
  if (!memory) throw std::bad_alloc();
  return static_cast<T*>(memory);
}

void hand_over(const std::vector<PartialShape>& shapes, unsigned*** dimensions, int** ranks) {
  *dimensions = allocate<unsigned*>(shapes.size());
  *ranks = allocate<int>(shapes.size());
  for (size_t i = 0; i < shapes.size(); ++i) {
    (*ranks)[i] = static_cast<int>(shapes[i].size());
    (*dimensions)[i] = allocate<unsigned>(shapes[i].size());
    std::copy(shapes[i].begin(), shapes[i].end(), (*dimensions)[i]);
  }
}

std::vector<roikit_tensor> tensors(const int64_t** shapes, const int* ranks, void** data,
                                   const int* types, const char** devices, const int* device_ids,
                                   int count) {
  std::vector<roikit_tensor> result(count);
  for (int i = 0; i < count; ++i) {
    const DType& dtype = dtype_of(types[i]);
    const bool gpu = std::strcmp(devices[i], "gpu") == 0;
    roikit_tensor& tensor = result[i];
    tensor.data = data[i];
    tensor.device_type = gpu ? ROIKIT_CUDA : ROIKIT_CPU;
    tensor.device_id = gpu ? device_ids[i] : 0;  // Every cpu(i) is the same memory.
    tensor.ndim = ranks[i];
    tensor.dtype_code = dtype.code;
    tensor.dtype_bits = dtype.bits;
    tensor.dtype_lanes = 1;
    tensor.shape = shapes[i];
  }
  return result;
}

}  // namespace

EXPORT int initialize(int /*mxnet_version*/) { return 1; }
EXPORT int _opVersion() { return kProtocolVersion; }
EXPORT int _msgSize() { return message[0] != '\0'; }
EXPORT void _msgGet(int, const char** text) { *text = message; }
EXPORT void _opCallFree(void* memory) { std::free(memory); }
EXPORT int _opRegSize() { return static_cast<int>(entries().size()); }

EXPORT void _opRegGet(int index, const char** name, int* is_subgraph,
                      const char*** forward_contexts, const Kernel*** forward, int* num_forward,
                      const char*** backward_contexts, const Kernel*** backward, int* num_backward,
                      const char*** state_contexts, void*** state, int* num_state,
                      const Entry** parse, const Entry** infer_type, void** infer_storage,
                      const Entry** infer_shape, void** mutate) {
  static std::vector<Registration> registrations(entries().size());
  const Entry* entry = &entries()[index];
  Registration& r = registrations[index];
  r = {{entry, false}, {entry, true}, {&r.forward, &r.forward}, {&r.backward, &r.backward}};
  *name = entry->name;
  *parse = *infer_type = *infer_shape = entry;
  *forward_contexts = *backward_contexts = contexts;
  *num_forward = *num_backward = kNumContexts;
  *forward = r.forward_handles;
  *backward = r.backward_handles;
  *is_subgraph = *num_state = 0;
  *state_contexts = nullptr;
  *state = nullptr;
  *infer_storage = *mutate = nullptr;  // MXNet then admits dense arrays only.
}

EXPORT int _opCallParseAttrs(const Entry* entry, const char* const* keys, const char* const* values,
                             int count, int* num_inputs, int* num_outputs) {
  return guarded(*entry, [&] {
    const Attributes attributes(keys, values, count);
    const auto op = entry->create(attributes);
    if (!is_marked(attributes)) attributes.refuse_unread();
    // The library checks the attributes' ranges here, so that they fail when the graph is built.
    std::vector<PartialShape> unknown(op->input_names.size());
    op->infer_shape(unknown);
    *num_inputs = static_cast<int>(unknown.size());
    *num_outputs = 1;
  });
}

// MXNet zero-extends the dimensions that it gets back, so an unknown one (-1) would become a size.
// It goes back as 0, which is how MXNet shows an unknown dimension to users, unless a guard will
// restore it.
EXPORT int _opCallInferShape(const Entry* entry, const char* const* keys, const char* const* values,
                             int count, unsigned** input_shapes, int* input_ranks, int num_inputs,
                             unsigned*** new_input_shapes, int** new_input_ranks,
                             unsigned*** output_shapes, int** output_ranks, int /*num_outputs*/) {
  return guarded(*entry, [&] {
    std::vector<PartialShape> inputs(num_inputs);
    bool is_partial = false;
    for (int i = 0; i < num_inputs; ++i) {
      is_partial |= input_ranks[i] < 0;
      for (int axis = 0; axis < input_ranks[i]; ++axis) {
        const unsigned size = input_shapes[i][axis];
        is_partial |= size == kUnknownDimension;
        inputs[i].push_back(size == kUnknownDimension ? 0 : size);
      }
    }
    const Attributes attributes(keys, values, count);
    const auto shape = entry->create(attributes)->infer_shape(inputs);
    PartialShape output(shape.begin(), shape.end());
    if (has_output_guard(attributes)) {
      if (is_partial) std::replace(output.begin(), output.end(), 0u, kUnknownDimension);
      output.push_back(1);
    }
    hand_over(inputs, new_input_shapes, new_input_ranks);
    hand_over({output}, output_shapes, output_ranks);
  });
}

EXPORT int _opCallInferType(const Entry* entry, const char* const* keys, const char* const* values,
                            int count, int* input_types, int num_inputs, int* output_types, int) {
  return guarded(*entry, [&] {
    const auto op = entry->create({keys, values, count});
    for (int i = 0; i < num_inputs; ++i) {
      if (input_types[i] == kUnknownType) continue;
      check_dtype(op->input_names.at(i), input_types[i], i == 0);
    }
    const int features = output_types[0] = input_types[0];
    if (features == kUnknownType) return;
    // Coordinates never default to a half.
    std::replace(input_types + 1, input_types + num_inputs, kUnknownType,
                 features == kFloat64 ? kFloat64 : kFloat32);
  });
}

// The arguments after the stream describe sparse arrays and random states, and are not read.
EXPORT int _opCallFCompute(const Kernel* kernel, const char* const* keys, const char* const* values,
                           int count, const int64_t** in_shapes, int* in_ranks, void** in_data,
                           int* in_types, size_t*, const char** in_devices, int* in_device_ids,
                           int num_in, const int64_t** out_shapes, int* out_ranks, void** out_data,
                           int* out_types, size_t*, const char** out_devices, int* out_device_ids,
                           int num_out, void* /*cpu_malloc*/, void* /*cpu_allocator*/,
                           void* (*gpu_malloc)(void*, int), void* gpu_allocator, void* stream,
                           void*, void*, int*, int*, void**, void**, void**, void**, int64_t*,
                           int64_t*, int64_t*, int64_t*, void*, void*) {
  return guarded(*kernel->entry, [&] {
    auto in = tensors(in_shapes, in_ranks, in_data, in_types, in_devices, in_device_ids, num_in);
    auto out =
        tensors(out_shapes, out_ranks, out_data, out_types, out_devices, out_device_ids, num_out);
    for (int i = 0; i < num_out; ++i) {
      if (out[i].ndim >= 0) continue;
      // Where a size of 0 means unknown, the gradient of an empty input comes with no shape.
      if (!kernel->backward) throw std::invalid_argument("output: its shape is unknown");
      out[i].ndim = in[1 + i].ndim;
      out[i].shape = in[1 + i].shape;
    }
    // MXNet mmaps a large result anew for each imperative call, so page faults would dominate.
    for (const roikit_tensor& tensor : out) {
      if (tensor.device_type != ROIKIT_CPU) continue;
      const size_t bytes = std::accumulate(tensor.shape, tensor.shape + tensor.ndim,
                                           size_t{tensor.dtype_bits} / 8, std::multiplies<>());
      roikit_advise_huge_pages(tensor.data, bytes);
    }
    const Attributes attributes(keys, values, count);
    if (kernel->backward) require_guards(*kernel->entry, attributes);
    if (has_output_guard(attributes)) (kernel->backward ? in : out).front().ndim = 4;
    // Backward receives the output's gradient, the inputs, then the output.
    Call call = kernel->backward ? Call{&in[1], &in[0], out.data(), {}}
                                 : Call{in.data(), out.data(), nullptr, {}};
    call.options.stream = stream;
    call.options.truncate_image_index = 1;  // As MXNet's own operators do.
    const auto op = kernel->entry->create(attributes);
    Restated restated = op->restate(call.inputs);
    if (!restated.empty()) in[kernel->backward ? 2 : 1].data = restated.data();
    if (const size_t bytes = op->workspace_size(call)) {
      if (bytes > static_cast<size_t>(std::numeric_limits<int>::max())) {
        throw std::length_error("needs a workspace of " + std::to_string(bytes) +
                                " bytes, but MXNet lends less than 2 GB");
      }
      call.options.workspace = gpu_malloc(gpu_allocator, static_cast<int>(bytes));
      call.options.workspace_size = bytes;
    }
    kernel->backward ? op->backward(call) : op->forward(call);
  });
}

// No partitioners and no graph passes.
EXPORT int _partRegSize() { return 0; }
EXPORT int _passRegSize() { return 0; }

// MXNet looks these up on loading, but calls them only for features that are not registered above.
#define NEVER_CALLED(name) \
  EXPORT int name() { return 0; }
NEVER_CALLED(_opCallInferSType)
NEVER_CALLED(_opCallMutateInputs)
NEVER_CALLED(_opCallCreateOpState)
NEVER_CALLED(_opCallDestroyOpState)
NEVER_CALLED(_opCallFStatefulCompute)
NEVER_CALLED(_partRegGetCount)
NEVER_CALLED(_partRegGet)
NEVER_CALLED(_partCallSupportedOps)
NEVER_CALLED(_partCallCreateSelector)
NEVER_CALLED(_partCallSelect)
NEVER_CALLED(_partCallSelectInput)
NEVER_CALLED(_partCallSelectOutput)
NEVER_CALLED(_partCallFilter)
NEVER_CALLED(_partCallReset)
NEVER_CALLED(_partCallReviewSubgraph)
NEVER_CALLED(_passRegGet)
NEVER_CALLED(_passCallGraphPass)
