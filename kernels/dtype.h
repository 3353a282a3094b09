// The element types that the kernels take.
#pragma once

namespace ivyolo {

enum class Dtype { kFloat32 = 0, kFloat64 = 1, kFloat16 = 2, kBFloat16 = 3 };

// Calls `body` with a value of the type that `dtype` names. Boxes are never narrower than float.
template <class Body>
void with_box_type(Dtype dtype, const Body& body) {
  dtype == Dtype::kFloat64 ? body(double{}) : body(float{});
}

}  // namespace ivyolo
