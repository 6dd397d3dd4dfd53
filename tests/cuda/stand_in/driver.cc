// A stand-in for libcuda with two devices, for tests only. It is built against NVIDIA's cuda.h,
// runs the host build of the kernels, and refuses what the real driver refuses. Work waits on its
// stream until that stream is synchronised, so work on the wrong stream is never seen to happen.
//
//   STAND_IN_VERSION=n     the driver's version
//   STAND_IN_INIT_STATUS=n what cuInit returns, which may be a code that cuda.h lacks
//   STAND_IN_MAX_GRID=n    the widest grid
//   STAND_IN_SWAP=a,b      swaps the 4 bytes at these offsets of a kernel's argument
//   STAND_IN_NUDGE=n       adds n to the address that starts a kernel's argument
//   STAND_IN_MODULES=dir   the folder of the fatbins that may be loaded, and of their PTX
#include <cuda.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <functional>
#include <iterator>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

#include "threads.h"

using Work = std::vector<std::function<CUresult()>>;

struct CUstream_st {
  CUcontext context;
  Work waiting;
  CUgraph capture = nullptr;
};

struct CUgraph_st {
  Work work;
};

struct CUevent_st {
  CUcontext context;
  std::shared_ptr<bool> is_pending = std::make_shared<bool>(false);
};

struct CUctx_st {
  CUdevice device;
  unsigned long long id;
  CUstream_st default_stream{this, {}};
  // As on a GPU, a fault spoils its context for good.
  CUresult fault = CUDA_SUCCESS;
};

struct CUmod_st {
  CUcontext context;
  // What the real build made of the same source.
  std::string ptx;
};

struct CUfunc_st {
  CUcontext context;
  stand_in::Kernel kernel;
  // From the real PTX.
  size_t args_size = 0;
  unsigned max_threads = 0;
};

namespace {

constexpr int DEVICES = 2;

long setting(const char* name, long otherwise) {
  const char* text = std::getenv(name);
  return text ? std::atol(text) : otherwise;
}

const unsigned max_grid = setting("STAND_IN_MAX_GRID", INT32_MAX);

std::mutex mutex;
bool initialised;
unsigned long long contexts_made;
int launches;
int modules;
CUcontext primaries[DEVICES];
// From the end of each allocation to its start and device.
std::map<CUdeviceptr, std::pair<CUdeviceptr, CUdevice>> allocations;
thread_local std::vector<CUcontext> context_stack;
thread_local bool capturing;
// In all threads. A call that waits or polls spoils them, unless its thread's mode is relaxed.
int captures;
bool captures_are_spoiled;
thread_local CUstreamCaptureMode capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

std::map<std::string, stand_in::Kernel>& kernels() {
  static std::map<std::string, stand_in::Kernel> all;
  return all;
}

CUcontext current() { return context_stack.empty() ? nullptr : context_stack.back(); }

CUstream resolve(CUstream stream) {
  return stream == nullptr || stream == CU_STREAM_LEGACY ? &current()->default_stream : stream;
}

CUresult enqueue(CUstream stream, std::function<CUresult()> work) {
  stream = resolve(stream);
  (stream->capture ? stream->capture->work : stream->waiting).push_back(work);
  return stream->context->fault;
}

CUresult enqueue_copy(CUstream stream, void* to, const void* from, size_t bytes) {
  return enqueue(stream, [=] { return std::memcpy(to, from, bytes), CUDA_SUCCESS; });
}

std::string contents(const std::filesystem::path& path) {
  std::ifstream file(path, std::ios::binary);
  return {std::istreambuf_iterator<char>(file), {}};
}

// Reads a kernel's one parameter and its bound on threads.
bool read_ptx(const std::string& ptx, const std::string& name, CUfunc_st& function) {
  const std::string entry = ".visible .entry " + name + "(";
  const size_t found = ptx.find(entry);
  if (found == ptx.npos) return false;
  const size_t start = found + entry.size();
  const std::string declaration = ptx.substr(start, ptx.find('{', start) - start);
  return std::sscanf(declaration.c_str(), " .param .align 8 .b8 %*[^[][%zu] ) .maxntid %u",
                     &function.args_size, &function.max_threads) == 2;
}

void tamper(std::vector<char>& args) {
  size_t a, b;
  const char* swap = std::getenv("STAND_IN_SWAP");
  if (swap && std::sscanf(swap, "%zu,%zu", &a, &b) == 2 && std::max(a, b) + 4 <= args.size()) {
    std::swap_ranges(&args[a], &args[a] + 4, &args[b]);
  }
  *reinterpret_cast<uint64_t*>(args.data()) += setting("STAND_IN_NUDGE", 0);
}

}  // namespace

bool stand_in::add_kernel(const char* name, Kernel kernel) {
  return kernels().emplace(name, kernel).second;
}

// For the stand-in for cuBLAS, whose work takes its turn among the kernels.
__attribute__((visibility("default"))) CUresult enqueue_library_work(CUstream stream,
                                                                     std::function<void()> work) {
  const std::lock_guard lock(mutex);
  if (resolve(stream)->context != current()) return CUDA_ERROR_INVALID_HANDLE;
  return enqueue(stream, [=] { return work(), CUDA_SUCCESS; });
}

#define EXPORT extern "C" __attribute__((visibility("default"))) CUresult
#define REQUIRE(condition, error) \
  if (!(condition)) return CUDA_ERROR_##error
#define ENTER                        \
  const std::lock_guard lock(mutex); \
  REQUIRE(initialised, NOT_INITIALIZED)
#define IN_CONTEXT \
  ENTER;           \
  REQUIRE(current(), INVALID_CONTEXT)
// For calls that allocate or wait.
#define OUTSIDE_CAPTURE \
  IN_CONTEXT;           \
  REQUIRE(!capturing || capture_mode == CU_STREAM_CAPTURE_MODE_RELAXED, STREAM_CAPTURE_UNSUPPORTED)

template <class T, class Value>
static CUresult give(T* to, Value value) {
  *to = value;
  return CUDA_SUCCESS;
}

// How many kernels have been launched in this process.
EXPORT stand_in_count_launches(int* count) {
  ENTER;
  return give(count, launches);
}

EXPORT stand_in_count_barriers(int* count) {
  ENTER;
  return give(count, stand_in::barriers);
}

// How many modules have been loaded.
EXPORT stand_in_count_modules(int* count) {
  ENTER;
  return give(count, modules);
}

EXPORT cuDriverGetVersion(int* version) {
  return give(version, setting("STAND_IN_VERSION", CUDA_VERSION));
}

EXPORT cuGetErrorName(CUresult error, const char** name) {
#define NAME(code) \
  if (error == CUDA_ERROR_##code) return give(name, "CUDA_ERROR_" #code)
  NAME(INVALID_VALUE);
  NAME(INVALID_CONTEXT);
  NAME(INVALID_HANDLE);
  NAME(MISALIGNED_ADDRESS);
  NAME(LAUNCH_FAILED);
  return CUDA_ERROR_INVALID_VALUE;
}

EXPORT cuGetErrorString(CUresult error, const char** text) { return cuGetErrorName(error, text); }

EXPORT cuInit(unsigned) {
  const std::lock_guard lock(mutex);
  initialised = true;
  return CUresult(setting("STAND_IN_INIT_STATUS", CUDA_SUCCESS));
}

EXPORT cuDeviceGetCount(int* count) {
  ENTER;
  return give(count, DEVICES);
}

EXPORT cuDeviceGet(CUdevice* device, int ordinal) {
  ENTER;
  REQUIRE(0 <= ordinal && ordinal < DEVICES, INVALID_DEVICE);
  return give(device, ordinal);
}

// So few multiprocessors that small cases reach both split and unsplit channels.
EXPORT cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice) {
  ENTER;
  if (attribute == CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT) return give(value, 1);
  REQUIRE(attribute == CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X, INVALID_VALUE);
  return give(value, max_grid);
}

EXPORT cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  ENTER;
  REQUIRE(0 <= device && device < DEVICES, INVALID_DEVICE);
  if (!primaries[device]) primaries[device] = new CUctx_st{device, ++contexts_made};
  return give(context, primaries[device]);
}

// cuda.h has moved on to a later version of this function.
EXPORT cuCtxCreate_v2(CUcontext* context, unsigned, CUdevice device) {
  ENTER;
  context_stack.push_back(new CUctx_st{device, ++contexts_made});
  return give(context, current());
}

EXPORT cuCtxPushCurrent(CUcontext context) {
  ENTER;
  REQUIRE(context, INVALID_VALUE);
  context_stack.push_back(context);
  return CUDA_SUCCESS;
}

EXPORT cuCtxPopCurrent(CUcontext* context) {
  IN_CONTEXT;
  *context = current();
  context_stack.pop_back();
  return CUDA_SUCCESS;
}

EXPORT cuCtxGetCurrent(CUcontext* context) {
  ENTER;
  return give(context, current());
}

EXPORT cuCtxGetDevice(CUdevice* device) {
  IN_CONTEXT;
  return give(device, current()->device);
}

EXPORT cuCtxGetId(CUcontext context, unsigned long long* id) {
  ENTER;
  return give(id, context->id);
}

EXPORT cuMemAlloc(CUdeviceptr* address, size_t bytes) {
  OUTSIDE_CAPTURE;
  REQUIRE(bytes != 0, INVALID_VALUE);
  void* memory;
  REQUIRE(posix_memalign(&memory, 256, bytes) == 0, OUT_OF_MEMORY);
  const auto start = reinterpret_cast<CUdeviceptr>(memory);
  allocations[start + bytes] = {start, current()->device};
  return give(address, start);
}

EXPORT cuMemFree(CUdeviceptr address) {
  OUTSIDE_CAPTURE;
  const auto found = allocations.upper_bound(address);
  REQUIRE(found != allocations.end() && found->second.first == address, INVALID_VALUE);
  allocations.erase(found);
  std::free(reinterpret_cast<void*>(address));
  return CUDA_SUCCESS;
}

EXPORT cuPointerGetAttribute(void* value, CUpointer_attribute attribute, CUdeviceptr address) {
  ENTER;
  const auto found = allocations.upper_bound(address);
  REQUIRE(attribute == CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, INVALID_VALUE);
  REQUIRE(found != allocations.end() && found->second.first <= address, INVALID_VALUE);
  return give(static_cast<int*>(value), found->second.second);
}

EXPORT cuMemcpyHtoDAsync(CUdeviceptr to, const void* from, size_t bytes, CUstream stream) {
  IN_CONTEXT;
  return enqueue_copy(stream, reinterpret_cast<void*>(to), from, bytes);
}

EXPORT cuMemcpyDtoHAsync(void* to, CUdeviceptr from, size_t bytes, CUstream stream) {
  IN_CONTEXT;
  return enqueue_copy(stream, to, reinterpret_cast<void*>(from), bytes);
}

EXPORT cuStreamCreate(CUstream* stream, unsigned) {
  IN_CONTEXT;
  return give(stream, new CUstream_st{current(), {}});
}

EXPORT cuStreamGetCtx(CUstream stream, CUcontext* context) {
  ENTER;
  return give(context, stream->context);
}

EXPORT cuStreamSynchronize(CUstream stream) {
  OUTSIDE_CAPTURE;
  stream = resolve(stream);
  CUresult& fault = stream->context->fault;
  for (const auto& work : stream->waiting) fault = fault == CUDA_SUCCESS ? work() : fault;
  stream->waiting.clear();
  return fault;
}

EXPORT cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode) {
  OUTSIDE_CAPTURE;
  capturing = true;
  if (captures++ == 0) captures_are_spoiled = false;
  return give(&stream->capture, new CUgraph_st);
}

EXPORT cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  ENTER;
  std::swap(*mode, capture_mode);
  return CUDA_SUCCESS;
}

EXPORT cuStreamEndCapture(CUstream stream, CUgraph* graph) {
  IN_CONTEXT;
  // Whoever relaxed the mode must have restored it.
  REQUIRE(capture_mode == CU_STREAM_CAPTURE_MODE_GLOBAL, ILLEGAL_STATE);
  capturing = false;
  --captures;
  *graph = std::exchange(stream->capture, nullptr);
  return captures_are_spoiled ? CUDA_ERROR_STREAM_CAPTURE_INVALIDATED : CUDA_SUCCESS;
}

EXPORT cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* status) {
  IN_CONTEXT;
  return give(status, resolve(stream)->capture ? CU_STREAM_CAPTURE_STATUS_ACTIVE
                                               : CU_STREAM_CAPTURE_STATUS_NONE);
}

EXPORT cuEventCreate(CUevent* event, unsigned) {
  IN_CONTEXT;
  return give(event, new CUevent_st{current()});
}

EXPORT cuEventRecord(CUevent event, CUstream stream) {
  IN_CONTEXT;
  REQUIRE(resolve(stream)->context == event->context, INVALID_HANDLE);
  // An event in a graph is not modelled.
  REQUIRE(!resolve(stream)->capture, NOT_SUPPORTED);
  *event->is_pending = true;
  return enqueue(stream, [flag = event->is_pending] { return give(flag.get(), false); });
}

EXPORT cuEventQuery(CUevent event) {
  IN_CONTEXT;
  const bool spoils = captures > 0 && capture_mode != CU_STREAM_CAPTURE_MODE_RELAXED;
  captures_are_spoiled |= spoils;
  REQUIRE(!spoils, STREAM_CAPTURE_UNSUPPORTED);
  if (event->context->fault != CUDA_SUCCESS) return event->context->fault;
  return *event->is_pending ? CUDA_ERROR_NOT_READY : CUDA_SUCCESS;
}

EXPORT cuEventDestroy(CUevent event) {
  IN_CONTEXT;
  delete event;
  return CUDA_SUCCESS;
}

EXPORT cuGraphInstantiateWithFlags(CUgraphExec* runnable, CUgraph graph, unsigned long long) {
  return give(runnable, reinterpret_cast<CUgraphExec>(graph));
}

EXPORT cuGraphLaunch(CUgraphExec runnable, CUstream stream) {
  IN_CONTEXT;
  for (const auto& work : reinterpret_cast<CUgraph>(runnable)->work) enqueue(stream, work);
  return CUDA_SUCCESS;
}

EXPORT cuModuleLoadData(CUmodule* module, const void* image) {
  OUTSIDE_CAPTURE;
  constexpr uint32_t FATBIN_MAGIC = 0xba55ed50;
  REQUIRE(reinterpret_cast<uintptr_t>(image) % 8 == 0, INVALID_IMAGE);
  REQUIRE(*static_cast<const uint32_t*>(image) == FATBIN_MAGIC, INVALID_IMAGE);
  const char* other = std::getenv("STAND_IN_MODULES");
  for (std::filesystem::path path : std::filesystem::directory_iterator(other ? other : MODULES)) {
    if (path.extension() != ".fatbin") continue;
    const std::string fatbin = contents(path);
    // This stops at the first difference. The header has the size, so that is inside the image.
    const char* bytes = static_cast<const char*>(image);
    if (std::mismatch(fatbin.begin(), fatbin.end(), bytes).first != fatbin.end()) continue;
    ++modules;
    return give(module, new CUmod_st{current(), contents(path.replace_extension(".ptx"))});
  }
  return CUDA_ERROR_INVALID_IMAGE;
}

EXPORT cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  OUTSIDE_CAPTURE;
  REQUIRE(kernels().count(name), NOT_FOUND);
  CUfunc_st found{module->context, kernels()[name]};
  REQUIRE(read_ptx(module->ptx, name, found), NOT_FOUND);
  REQUIRE(found.args_size == found.kernel.args_size, INVALID_IMAGE);
  return give(function, new CUfunc_st(found));
}

EXPORT cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                      unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared_bytes,
                      CUstream stream, void** params, void** extra) {
  IN_CONTEXT;
  REQUIRE(function->context == current() && resolve(stream)->context == current(), INVALID_HANDLE);
  REQUIRE(grid_x != 0 && grid_x <= max_grid && grid_y != 0 && grid_y <= 65535, INVALID_VALUE);
  REQUIRE(block_x != 0 && block_x <= function->max_threads, INVALID_VALUE);
  REQUIRE(shared_bytes <= stand_in::MAX_SHARED_BYTES, INVALID_VALUE);
  // What the kernels do not use is not modelled.
  REQUIRE(grid_z == 1 && block_y == 1 && block_z == 1 && block_x % 32 == 0, NOT_SUPPORTED);
  REQUIRE(!params && extra, NOT_SUPPORTED);
  REQUIRE(extra[0] == CU_LAUNCH_PARAM_BUFFER_POINTER && extra[2] == CU_LAUNCH_PARAM_BUFFER_SIZE &&
              extra[4] == CU_LAUNCH_PARAM_END,
          INVALID_VALUE);
  REQUIRE(*static_cast<size_t*>(extra[3]) == function->args_size, INVALID_VALUE);
  const char* bytes = static_cast<char*>(extra[1]);
  std::vector<char> args(bytes, bytes + function->args_size);
  tamper(args);
  ++launches;
  return enqueue(stream, [=] {
    const stand_in::Index grid{grid_x, grid_y, 1};
    switch (stand_in::run(function->kernel, args.data(), grid, block_x, shared_bytes)) {
      case stand_in::Fault::NONE:
        return CUDA_SUCCESS;
      case stand_in::Fault::MISALIGNED:
        return CUDA_ERROR_MISALIGNED_ADDRESS;
      default:
        return CUDA_ERROR_LAUNCH_FAILED;
    }
  });
}
