// Lets a binding take a torch.Tensor without torch's headers, by asking the Python object.
// Everything here needs the GIL, so a binding reads its arguments first and then releases it.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <cstdint>
#include <optional>
#include <vector>

#include "dtype.h"

namespace ivyolo {

namespace py = pybind11;

// What is looked up on each call. It is made once and never freed, since Python may exit first.
struct Torch {
  py::module_ module = py::module_::import("torch");
  py::object data_ptr = module.attr("Tensor").attr("data_ptr");
  py::object get_num_threads = module.attr("get_num_threads");
  py::object dtypes[4] = {module.attr("float32"), module.attr("float64"), module.attr("float16"),
                          module.attr("bfloat16")};  // in the order of Dtype
  py::object dtype = py::reinterpret_steal<py::object>(PyUnicode_InternFromString("dtype"));
  py::object shape = py::reinterpret_steal<py::object>(PyUnicode_InternFromString("shape"));

  static const Torch& get() {
    static const Torch* instance = nullptr;  // guarded by the GIL
    if (!instance) instance = new Torch;
    return *instance;
  }
};

class Tensor {
 public:
  Tensor() = default;
  explicit Tensor(py::handle object) : object_(object) {}

  template <class T = void>
  T* data() const {
    PyObject* address = PyObject_CallOneArg(Torch::get().data_ptr.ptr(), object_.ptr());
    if (!address) throw py::error_already_set();
    return static_cast<T*>(PyLong_AsVoidPtr(py::reinterpret_steal<py::object>(address).ptr()));
  }

  Dtype dtype() const {
    const py::object dtype = py::getattr(object_, Torch::get().dtype);
    for (int code = 0; code < 4; ++code) {
      if (dtype.is(Torch::get().dtypes[code])) return Dtype(code);
    }
    throw py::type_error("the kernels take only floating-point maps and boxes");
  }

  // A negative `dimension` counts from the end.
  int64_t size(int dimension) const {
    return PyLong_AsLongLong(shape()[dimension < 0 ? dimension + rank() : dimension].ptr());
  }

  // The product of the sizes, without the last `skipped` of them.
  int64_t numel(int skipped = 0) const {
    int64_t product = 1;
    for (int dimension = 0; dimension < rank() - skipped; ++dimension) product *= size(dimension);
    return product;
  }

 private:
  int rank() const { return int(shape().size()); }

  const py::tuple& shape() const {
    if (!shape_) shape_ = py::getattr(object_, Torch::get().shape);
    return *shape_;
  }

  py::handle object_;
  mutable std::optional<py::tuple> shape_;
};

using OptionalTensor = std::optional<Tensor>;
using Tensors = std::vector<Tensor>;

template <class T = void>
T* data_or_null(const OptionalTensor& tensor) {
  return tensor ? tensor->data<T>() : nullptr;
}

inline std::vector<std::uintptr_t> addresses(const Tensors& tensors) {
  std::vector<std::uintptr_t> result;
  for (const Tensor& tensor : tensors) result.push_back(std::uintptr_t(tensor.data()));
  return result;
}

template <class Kernel, class... Arguments>
void run_without_gil(Kernel kernel, const Arguments&... arguments) {
  const py::gil_scoped_release released;
  kernel(arguments...);
}

// Runs a CPU kernel, whose first argument is the number of threads, on as many as torch uses.
template <class Kernel, class... Arguments>
void run_on_cpu(Kernel kernel, const Arguments&... arguments) {
  const py::object threads = Torch::get().get_num_threads();
  run_without_gil(kernel, threads.cast<int>(), arguments...);
}

}  // namespace ivyolo

template <>
struct pybind11::detail::type_caster<ivyolo::Tensor> {
  PYBIND11_TYPE_CASTER(ivyolo::Tensor, const_name("torch.Tensor"));

  bool load(handle object, bool) {
    value = ivyolo::Tensor(object);
    return true;
  }
};
