// The scalar side of fast normalised fusion: with w = relu(weights),
//
//   share[k] = w[k] / (sum(w) + eps),   out = sum(share[k] * inputs[k]).
#pragma once

#include <array>
#include <cstddef>

namespace ivyolo::cpu {

constexpr int kMostTerms = 4;
using Terms = std::array<double, kMostTerms>;

template <class T>
Terms rectified(const T* weights, size_t count) {
  Terms result{};
  for (size_t i = 0; i < count; ++i) result[i] = weights[i] < 0 ? 0 : weights[i];
  return result;
}

// Takes the gradient of the `rectified` weights back through their ReLU.
template <class T>
void store_weight_gradient(const Terms& gradient, const Terms& rectified, size_t count, T* out) {
  for (size_t i = 0; i < count; ++i) out[i] = rectified[i] == 0 ? 0 : T(gradient[i]);
}

struct Blend {
  Terms share{};
  double total;

  Blend(const Terms& weights, double eps) : total(eps) {
    for (double weight : weights) total += weight;
    for (int i = 0; i < kMostTerms; ++i) share[i] = weights[i] / total;
  }

  // The gradient of the weights, from each input's dot product with the output's gradient.
  Terms gradient(const Terms& dots) const {
    double mean = 0;
    for (int i = 0; i < kMostTerms; ++i) mean += share[i] * dots[i];
    Terms result;
    for (int i = 0; i < kMostTerms; ++i) result[i] = (dots[i] - mean) / total;
    return result;
  }
};

// Cross fusion blends a camera's map and the top-down map by that camera's weight squared and by
// the product of the two cameras' weights.
struct CrossBlend {
  Terms w;
  Blend camera[2];  // visible, infrared

  CrossBlend(const Terms& w, double eps)
      : w(w),
        camera{Blend({w[0] * w[0], w[0] * w[1]}, eps), Blend({w[1] * w[1], w[0] * w[1]}, eps)} {}

  // `dots` are the two of the visible blend, then the two of the infrared one.
  Terms gradient(const Terms& dots) const {
    const Terms visible = camera[0].gradient({dots[0], dots[1]});
    const Terms infrared = camera[1].gradient({dots[2], dots[3]});
    const double grad_product = visible[1] + infrared[1];
    return {2 * w[0] * visible[0] + w[1] * grad_product,
            2 * w[1] * infrared[0] + w[0] * grad_product};
  }
};

}  // namespace ivyolo::cpu
