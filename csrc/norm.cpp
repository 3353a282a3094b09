// The bindings of batch norm with its SiLU.
#include "cpu/layers/norm.h"

#include "bind.h"

namespace ivyolo {

void bind_norm(pybind11::module_& module) {
  bind(module, "batch_norm_silu", cpu::batch_norm_silu);
  bind(module, "batch_norm_silu_backward", cpu::batch_norm_silu_backward);
}

}  // namespace ivyolo
