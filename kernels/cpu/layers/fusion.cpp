// Weighted and cross fusion. With w = relu(weights), and (v, i) those of the two cameras,
//
//   weighted: out = sum(w[k] * inputs[k]) / (sum(w) + eps)
//   cross:    visible_out = (v * visible + i * top_down) * v / ((v + i) * v + eps)
//
// and infrared_out likewise. Each works through chunks that fit the first-level cache, so every
// tensor crosses the memory bus once however many loops visit it.
#include "cpu/layers/blend.h"
#include "cpu/layers/numbers.h"
#include "cpu/loops.h"

namespace ivyolo::cpu {
namespace {

constexpr int64_t kChunk = 2048;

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

// Adds up what `body` returns in the chunks' order, so the total is the same on any threads.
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

}  // namespace

void weighted_fusion(int threads, Dtype dtype, Addresses inputs, const void* weights, void* out,
                     int64_t size, double eps) {
  with_stored_type(dtype, [&](auto stored) {
    using S = decltype(stored);
    const Blend blend(rectified(static_cast<const Sum<S>*>(weights), inputs.size()), eps);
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
    const Terms w = rectified(static_cast<const Sum<S>*>(weights), inputs.size());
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
    store_weight_gradient(blend.gradient(dots), w, inputs.size(),
                          static_cast<Sum<S>*>(grad_weights));
  });
}

void cross_fusion(int threads, Dtype dtype, Addresses inputs, const void* weights, Addresses outs,
                  int64_t size, double eps) {
  with_stored_type(dtype, [&](auto stored) {
    using S = decltype(stored);
    const CrossBlend blend(rectified(static_cast<const Sum<S>*>(weights), 2), eps);
    for_chunks<S>(threads, size, [&](Chunk<S> chunk) {
      for (int camera = 0; camera < 2; ++camera) {
        const uintptr_t terms[] = {inputs[camera], inputs[2]};
        chunk.template mix<2>(outs[camera], terms, blend.camera[camera].share.data());
      }
    });
  });
}

void cross_fusion_backward(int threads, Dtype dtype, Addresses grads, Addresses inputs,
                           const void* weights, Addresses grad_inputs, void* grad_weights,
                           int64_t size, double eps) {
  with_stored_type(dtype, [&](auto stored) {
    using S = decltype(stored);
    const Terms w = rectified(static_cast<const Sum<S>*>(weights), 2);
    const CrossBlend blend(w, eps);
    const double top_down_shares[] = {blend.camera[0].share[1], blend.camera[1].share[1]};
    const Terms dots = sum_chunks<S>(threads, size, [&](Chunk<S> chunk) {
      Terms part;
      for (int camera = 0; camera < 2; ++camera) {
        part[2 * camera] = chunk.dot(grads[camera], inputs[camera]);
        part[2 * camera + 1] = chunk.dot(grads[camera], inputs[2]);
        chunk.template mix<1>(grad_inputs[camera], &grads[camera],
                              blend.camera[camera].share.data());
      }
      chunk.template mix<2>(grad_inputs[2], grads.data(), top_down_shares);
      return part;
    });
    store_weight_gradient(blend.gradient(dots), w, 2, static_cast<Sum<S>*>(grad_weights));
  });
}

}  // namespace ivyolo::cpu
