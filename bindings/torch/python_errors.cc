// Makes a kernel's failure a Python exception of the right class.
//
// PyTorch turns any standard C++ exception into RuntimeError, but lets pybind11's own set their
// class. A C++ exception is caught by the name of its type, so that base is declared again here.

#include <cstdint>
#include <stdexcept>

extern "C" {
void* PyList_GetItem(void* list, intptr_t index);
void PyErr_SetString(void* kind, const char* message);

// A Python list with the exception class of each status.
void* roikit_exception_classes;
}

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
}  // namespace

extern "C" void roikit_throw(int32_t status, const char* text) { throw PythonError(status, text); }
