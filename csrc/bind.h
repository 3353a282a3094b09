// Exposes a kernel to Python with its pointers and enums as plain integers, and the GIL released.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <cstdint>
#include <type_traits>

namespace ivyolo {

template <class T>
using Passed = std::conditional_t<std::is_pointer_v<T> || std::is_enum_v<T>, std::uintptr_t, T>;

template <class... Arguments>
void bind(pybind11::module_& module, const char* name, void (*kernel)(Arguments...)) {
  module.def(
      name, [kernel](Passed<Arguments>... arguments) { kernel(Arguments(arguments)...); },
      pybind11::call_guard<pybind11::gil_scoped_release>());
}

}  // namespace ivyolo
