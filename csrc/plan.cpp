// The bindings of the CPU's inference convolution.
#include "bind.h"
#include "cpu/kernels.h"

namespace ivyolo {

void bind_plan(pybind11::module_& module) {
  bind(module, "conv_silu", cpu::conv_silu);
  module.def("convolves_bfloat16", cpu::convolves_bfloat16);
}

}  // namespace ivyolo
