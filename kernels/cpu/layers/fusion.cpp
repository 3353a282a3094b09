// Weighted and cross fusion. Each works through chunks that fit the first-level cache, so every
// tensor crosses the memory bus once however many loops visit it.
#include <array>

#include "cpu/layers/numbers.h"
#include "cpu/loops.h"

namespace ivyolo::cpu {
namespace {

constexpr int64_t kChunk = 2048;
constexpr int kMostTerms = 4;
using Terms = std::array<double, kMostTerms>;

// Fast normalised fusion of non-negative weights.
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

template <class S>
Terms rectified(const void* weights, size_t count) {
  Terms result{};
  for (size_t i = 0; i < count; ++i) {
    const double weight = static_cast<const Sum<S>*>(weights)[i];
    result[i] = weight < 0 ? 0 : weight;
  }
  return result;
}

template <class S>
void store_weight_gradient(const Terms& gradient, const Terms& weights, size_t count, void* out) {
  for (size_t i = 0; i < count; ++i) {
    static_cast<Sum<S>*>(out)[i] = weights[i] == 0 ? 0 : Sum<S>(gradient[i]);
  }
}

// Elements [begin, begin + size) of every tensor of a call.
template <class S>
struct Chunk {
  int64_t begin, size;

  S* of(uintptr_t tensor) const { return reinterpret_cast<S*>(tensor) + begin; }

  template <int kCount>
  void mix(uintptr_t out, const uintptr_t* inputs, const double* shares) const {
    vectorised([&] {
      S* result = of(out);
      const S* source[kCount];
      Sum<S> share[kCount];
      for (int k = 0; k < kCount; ++k) source[k] = of(inputs[k]), share[k] = Sum<S>(shares[k]);
      const int64_t count = size;
      IVYOLO_FOR_LANES(i, count) {
        Sum<S> sum = share[0] * widen(source[0][i]);
#pragma GCC unroll 4
        for (int k = 1; k < kCount; ++k) sum += share[k] * widen(source[k][i]);
        result[i] = narrow<S>(sum);
      }
    });
  }

  double dot(uintptr_t first, uintptr_t second) const {
    double total = 0;
    vectorised([&] {
      constexpr int kWidth = 2 * kLanes;
      const S *a = of(first), *b = of(second);
      Sum<S> sums[kWidth] = {};
      int64_t i = 0;
      for (; i + kWidth <= size; i += kWidth) {
        IVYOLO_FOR_LANES(lane, kWidth) sums[lane] += widen(a[i + lane]) * widen(b[i + lane]);
      }
      IVYOLO_FOR_LANES(lane, size - i) sums[lane] += widen(a[i + lane]) * widen(b[i + lane]);
      double quarter[8];
      IVYOLO_FOR_LANES(lane, 8) {
        quarter[lane] = (sums[lane] + sums[lane + 8]) + (sums[lane + 16] + sums[lane + 24]);
      }
      for (double part : quarter) total += part;
    });
    return total;
  }
};

template <class S, class Body>
void for_chunks(int threads, int64_t size, const Body& body) {
  parallel_for(threads, ceil_div(size, kChunk), size, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin * kChunk; i < end * kChunk; i += kChunk) {
      body(Chunk<S>{i, at_most(kChunk, size - i)});
    }
  });
}

// Adds up what `body` returns in the chunks' order, so the thread count leaves no trace.
template <class S, class Body>
Terms sum_chunks(int threads, int64_t size, const Body& body) {
  std::vector<Terms> parts(ceil_div(size, kChunk));
  for_chunks<S>(threads, size, [&](Chunk<S> chunk) { parts[chunk.begin / kChunk] = body(chunk); });
  Terms total{};
  for (const Terms& part : parts) {
    for (int i = 0; i < kMostTerms; ++i) total[i] += part[i];
  }
  return total;
}

// One camera's bracket blends its own map and the top-down map by (own * own, own * other).
std::array<Blend, 2> cross_blends(const Terms& w, double eps) {
  return {Blend({w[0] * w[0], w[0] * w[1]}, eps), Blend({w[1] * w[1], w[0] * w[1]}, eps)};
}

}  // namespace

void weighted_fusion(int threads, Dtype dtype, Addresses inputs, const void* weights, void* out,
                     int64_t size, double eps) {
  with_stored_type(dtype, [&](auto stored) {
    using S = decltype(stored);
    const Blend blend(rectified<S>(weights, inputs.size()), eps);
    const auto mix = inputs.size() == 2   ? &Chunk<S>::template mix<2>
                     : inputs.size() == 3 ? &Chunk<S>::template mix<3>
                                          : &Chunk<S>::template mix<4>;
    for_chunks<S>(threads, size, [&](Chunk<S> chunk) {
      (chunk.*mix)(uintptr_t(out), inputs.data(), blend.share.data());
    });
  });
}

void weighted_fusion_backward(int threads, Dtype dtype, const void* grad, Addresses inputs,
                              const void* weights, Addresses grad_inputs, void* grad_weights,
                              int64_t size, double eps) {
  with_stored_type(dtype, [&](auto stored) {
    using S = decltype(stored);
    const Terms w = rectified<S>(weights, inputs.size());
    const Blend blend(w, eps);
    const uintptr_t upstream = uintptr_t(grad);
    const Terms dots = sum_chunks<S>(threads, size, [&](Chunk<S> chunk) {
      Terms part{};
      for (size_t i = 0; i < inputs.size(); ++i) {
        part[i] = chunk.dot(upstream, inputs[i]);
        chunk.template mix<1>(grad_inputs[i], &upstream, &blend.share[i]);
      }
      return part;
    });
    store_weight_gradient<S>(blend.gradient(dots), w, inputs.size(), grad_weights);
  });
}

void cross_fusion(int threads, Dtype dtype, Addresses inputs, const void* weights, Addresses outs,
                  int64_t size, double eps) {
  with_stored_type(dtype, [&](auto stored) {
    using S = decltype(stored);
    const auto blends = cross_blends(rectified<S>(weights, 2), eps);
    for_chunks<S>(threads, size, [&](Chunk<S> chunk) {
      for (int camera = 0; camera < 2; ++camera) {
        const uintptr_t terms[] = {inputs[camera], inputs[2]};
        chunk.template mix<2>(outs[camera], terms, blends[camera].share.data());
      }
    });
  });
}

void cross_fusion_backward(int threads, Dtype dtype, Addresses grads, Addresses inputs,
                           const void* weights, Addresses grad_inputs, void* grad_weights,
                           int64_t size, double eps) {
  with_stored_type(dtype, [&](auto stored) {
    using S = decltype(stored);
    const Terms w = rectified<S>(weights, 2);
    const auto blends = cross_blends(w, eps);
    const double top_down_shares[] = {blends[0].share[1], blends[1].share[1]};
    const Terms dots = sum_chunks<S>(threads, size, [&](Chunk<S> chunk) {
      Terms part;
      for (int camera = 0; camera < 2; ++camera) {
        part[2 * camera] = chunk.dot(grads[camera], inputs[camera]);
        part[2 * camera + 1] = chunk.dot(grads[camera], inputs[2]);
        chunk.template mix<1>(grad_inputs[camera], &grads[camera], blends[camera].share.data());
      }
      chunk.template mix<2>(grad_inputs[2], grads.data(), top_down_shares);
      return part;
    });
    const Terms visible = blends[0].gradient({dots[0], dots[1]});
    const Terms infrared = blends[1].gradient({dots[2], dots[3]});
    const double by_product = visible[1] + infrared[1];
    const Terms gradient = {2 * w[0] * visible[0] + w[1] * by_product,
                            2 * w[1] * infrared[0] + w[0] * by_product};
    store_weight_gradient<S>(gradient, w, 2, grad_weights);
  });
}

}  // namespace ivyolo::cpu
