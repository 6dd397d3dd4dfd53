// The layer's `Host` under Python: it calls the functions of _layer.py, and makes a kernel's failure
// a Python exception of the right class. It uses Python's stable ABI alone.

#include <cstdint>
#include <stdexcept>

extern "C" {
int PyGILState_Ensure();
void PyGILState_Release(int state);
void* PyList_GetItem(void* list, intptr_t index);
void* PyObject_CallFunction(void* function, const char* format, ...);
unsigned long long PyLong_AsUnsignedLongLong(void* number);
void Py_DecRef(void* object);
void PyErr_SetString(void* kind, const char* message);
void PyErr_Fetch(void** kind, void** value, void** traceback);
void PyErr_Restore(void* kind, void* value, void* traceback);
int Py_MakePendingCalls();
int Py_AddPendingCall(int (*function)(void*), void* argument);

// Python lists: the exception class of each status, and a function for each `Callback`.
void* roikit_exception_classes;
void* roikit_callbacks;
}

// PyTorch turns any standard C++ exception into RuntimeError, but lets pybind11's own set their
// class. A C++ exception is caught by the name of its type, so that base is declared again here.
namespace pybind11 {
struct builtin_exception : std::runtime_error {
  using std::runtime_error::runtime_error;
  virtual void set_error() const = 0;  // It is called with the GIL held.
};
}  // namespace pybind11

namespace {

struct PythonError : pybind11::builtin_exception {
  int32_t status;
  PythonError(int32_t code, const char* message) : builtin_exception(message), status(code) {}
  void set_error() const override {
    PyErr_SetString(PyList_GetItem(roikit_exception_classes, status), what());
  }
};

// Takes the current exception, which is a signal handler's, and has Python raise it once more when
// this object is gone.
class Postponed {
  struct Exception {
    void *kind, *value, *traceback;
  }* exception = nullptr;

  static int raise(void* argument) {
    const auto* taken = static_cast<Exception*>(argument);
    PyErr_Restore(taken->kind, taken->value, taken->traceback);
    delete taken;
    return -1;
  }

 public:
  explicit Postponed(bool has_raised) {
    if (!has_raised) return;
    exception = new Exception;
    PyErr_Fetch(&exception->kind, &exception->value, &exception->traceback);
  }
  ~Postponed() {
    if (exception) Py_AddPendingCall(raise, exception);
  }
};

enum Callback { FIND, ALLOWS_TF32, FILL, REUSE_MEMORY, RUN_ORIGINAL };

// Each function takes two integers and gives one. No exception can pass through the layer, and a
// signal that came during a kernel, such as Ctrl-C, would raise one before the function's first line.
template <class First = int, class Second = int>
uint64_t call(Callback index, uint64_t failure, First first = 0, Second second = 0) {
  using Word = unsigned long long;
  const int gil = PyGILState_Ensure();
  uint64_t value = failure;
  {
    const Postponed before(Py_MakePendingCalls() < 0);
    void* function = PyList_GetItem(roikit_callbacks, index);
    void* result = PyObject_CallFunction(function, "KK", Word(first), Word(second));
    const Postponed during(!result);
    if (result) value = PyLong_AsUnsignedLongLong(result);
    Py_DecRef(result);
  }
  PyGILState_Release(gil);
  return value;
}

constexpr int32_t RUNTIME_ERROR = 6;

}  // namespace

// As in the layer's abi.rs.
struct Host {
  uint64_t (*find)(const char*) = [](const char* name) { return call(FIND, 0, name); };
  void (*raise)(int32_t, const char*) = [](int32_t status, const char* message) {
    throw PythonError(status, message);
  };
  bool (*allows_tf32)() = [] { return call(ALLOWS_TF32, false) != 0; };
  uint64_t (*fill)(void*, bool) = [](void* tensor, bool counts) {
    return call(FILL, 0, tensor, counts);
  };
  uint64_t (*reuse_memory)(void*) = [](void* tensor) { return call(REUSE_MEMORY, 0, tensor); };
  int32_t (*run_original)(size_t, uint64_t*) = [](size_t index, uint64_t* stack) {
    return int32_t(call(RUN_ORIGINAL, RUNTIME_ERROR, index, stack));
  };
} roikit_host;
