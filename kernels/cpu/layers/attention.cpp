// Shuffle attention (Zhang and Yang, SA-Net, 2021). With the statistics of each channel's pixels,
//
//   channel gate: out = x * sigmoid(weight * mean + bias)
//   spatial gate: out = x * sigmoid(weight * (x - mean) / sqrt(variance + eps) + bias)
//
// and output channel 2i + j is input channel j * C/2 + i.
//
// Either gate is sigmoid(slope * (x - mean) + offset), with a slope of zero for the channel gate,
// so one loop serves channels of both kinds. A plane of a contiguous map is gated where it lies. A
// channels-last map is copied to tiles, one from each half, because the shuffle interleaves those.
#include <algorithm>

#include "cpu/layers/numbers.h"
#include "cpu/layers/tile.h"

namespace ivyolo::cpu {
namespace {

struct Settings {
  Addresses parameters;
  int64_t gate_width;  // the length of each parameter
  double eps;
};

// Gates an array: a plane, or a tile of kLanes interleaved channels.
template <class T, bool kPlane>
class Gate {
 public:
  Gate(const Settings& settings, int64_t pixels)
      : settings_(settings), pixels_(double(pixels)), size_(kPlane ? pixels : pixels * kLanes) {}

  // For a tile, `out` may be `x`.
  template <class S>
  void apply(int64_t first_channel, const S* x, S* out) const {
    vectorised([&] {
      const Lanes c = measure(first_channel, x);
      with_gate(c, [&](const auto& gate) {
        for_each(x, out, [&](int64_t i, int lane) {
          const T value = widen(x[i]);
          out[i] = narrow<S>(value * gate(value, lane));
        });
      });
    });
  }

  // Also writes the (weight, bias) gradient of each of the `channels` to `plane_grads`. `partial`
  // has room for the array. For a tile, `grad`, `partial` and `grad_x` may all be the same.
  template <class S>
  void differentiate(int64_t first_channel, int64_t channels, const S* x, const S* grad, T* partial,
                     S* grad_x, T* plane_grads) const {
    vectorised([&] {
      const Lanes c = measure(first_channel, x);
      double grad_offset[kLanes], grad_slope[kLanes];
      with_gate(c, [&](const auto& gate_of) {
        sum<1>(grad_offset, grad_slope, [&](int64_t i, int lane) {
          const T value = widen(x[i]), gate = gate_of(value, lane);
          const T direct = widen(grad[i]) * gate, grad_logit = direct * value * (1 - gate);
          partial[i] = direct + c.slope[lane] * grad_logit;
          return std::pair(grad_logit, grad_logit * (value - c.mean[lane]));
        });
      });

      // The gradient that reaches x through its mean and its variance.
      T constant[kLanes], linear[kLanes];
      IVYOLO_FOR_LANES(lane, kLanes) {
        const T through_mean = c.spatial[lane] ? -c.slope[lane] : c.weight[lane];
        const T through_variance = -c.slope[lane] * c.inverse_std[lane] * c.inverse_std[lane];
        constant[lane] = through_mean * T(grad_offset[lane] / pixels_);
        linear[lane] = through_variance * T(grad_slope[lane] / pixels_);
      }
      for_each(x, grad_x, [&](int64_t i, int lane) {
        const T centred = widen(x[i]) - c.mean[lane];
        grad_x[i] = narrow<S>(partial[i] + (constant[lane] + linear[lane] * centred));
      });
      for (int lane = 0; lane < channels; ++lane) {
        plane_grads[2 * lane] = T(c.spatial[lane] ? grad_slope[lane] * c.inverse_std[lane]
                                                  : grad_offset[lane] * c.mean[lane]);
        plane_grads[2 * lane + 1] = T(grad_offset[lane]);
      }
    });
  }

 private:
  // Values to a step of a loop. A plane may be 16-bit, of which it takes 32 to fill a vector.
  static constexpr int kWidth = kPlane ? 2 * kLanes : kLanes;

  // Each lane's channel. In a plane all lanes are alike.
  struct Lanes {
    T mean[kLanes], inverse_std[kLanes], weight[kLanes], slope[kLanes], offset[kLanes];
    int32_t spatial[kLanes];
    bool any_spatial;
  };

  // Calls body(gate), where gate(value, lane) takes no sigmoid for each value if it need not.
  template <class Body>
  IVYOLO_INLINE static void with_gate(const Lanes& c, const Body& body) {
    if (c.any_spatial) {
      body([&](T value, int lane) {
        return sigmoid(c.slope[lane] * (value - c.mean[lane]) + c.offset[lane]);
      });
    } else {
      T gates[kLanes];
      IVYOLO_FOR_LANES(lane, kLanes) gates[lane] = sigmoid(c.offset[lane]);
      body([&](T, int lane) { return gates[lane]; });
    }
  }

  // Calls body(index, lane) for each element. A plane's last step overlaps the one before it,
  // and meanwhile the next plane of `x`, and the next but one of `out`, are prefetched.
  template <class S, class Body>
  IVYOLO_INLINE void for_each(const S* x, S* out, const Body& body) const {
    const int64_t size = size_;
    if (size < kWidth) {
      for (int i = 0; i < size; ++i) body(i, 0);
      return;
    }
    for (int64_t next = 0; next < size; next += kWidth) {
      const int64_t first = at_most(next, size - kWidth);
      for (int line = 0; kPlane && line < kWidth; line += 64 / sizeof(S)) {
        __builtin_prefetch(x + size + first + line);
        __builtin_prefetch(out + 2 * size + first + line, true, 2);
      }
      IVYOLO_FOR_LANES(i, kWidth) body(first + i, kPlane ? 0 : i);
    }
  }

  // Sums the pairs that terms(index, lane) gives over each lane's channel, in kChains independent
  // sums. Short runs are added in T and the runs in double, so a large plane costs no digits.
  template <int kChains, class Terms>
  IVYOLO_INLINE void sum(double* firsts, double* seconds, const Terms& terms) const {
    constexpr int kStep = kChains * kWidth;
    constexpr int64_t kRun = 64 * kStep;
    const int64_t size = size_, whole = size / kWidth * kWidth;
    IVYOLO_FOR_LANES(lane, kLanes) firsts[lane] = seconds[lane] = 0;
    for (int64_t run = 0; run < whole; run += kRun) {
      T first[kStep] = {}, second[kStep] = {};
      const auto add = [&](int chain, int64_t start) {
        IVYOLO_FOR_LANES(i, kWidth) {
          const std::pair<T, T> term = terms(start + i, kPlane ? 0 : i);
          first[chain * kWidth + i] += term.first;
          second[chain * kWidth + i] += term.second;
        }
      };
      int64_t i = run;
      const int64_t end = at_most(run + kRun, whole);
      for (; i + kStep <= end; i += kStep) {
#pragma GCC unroll 4
        for (int chain = 0; chain < kChains; ++chain) add(chain, i + chain * kWidth);
      }
      for (; kChains > 1 && i < end; i += kWidth) add(0, i);
#pragma GCC unroll 4
      for (int part = 0; part < kStep; part += kLanes) {
        IVYOLO_FOR_LANES(lane, kLanes) {
          firsts[lane] += first[part + lane];
          seconds[lane] += second[part + lane];
        }
      }
    }
    if constexpr (kPlane) {
      T first_rest[kWidth] = {}, second_rest[kWidth] = {};
      IVYOLO_FOR_LANES(i, int(size - whole) & (kWidth - 1)) {
        const std::pair<T, T> term = terms(whole + i, 0);
        first_rest[i] = term.first;
        second_rest[i] = term.second;
      }
      IVYOLO_FOR_LANES(lane, kLanes) {
        firsts[lane] += first_rest[lane] + first_rest[kLanes + lane];
        seconds[lane] += second_rest[lane] + second_rest[kLanes + lane];
      }
      const double first = total(firsts), second = total(seconds);
      IVYOLO_FOR_LANES(lane, kLanes) firsts[lane] = first, seconds[lane] = second;
    }
  }

  IVYOLO_INLINE static double total(const double* sums) {
    double quarter[4];
    for (int i = 0; i < 4; ++i) quarter[i] = (sums[i] + sums[i + 8]) + (sums[i + 4] + sums[i + 12]);
    return (quarter[0] + quarter[2]) + (quarter[1] + quarter[3]);
  }

  template <class S>
  IVYOLO_INLINE Lanes measure(int64_t first_channel, const S* x) const {
    Lanes c;
    T bias[kLanes];
    int64_t index = first_channel % settings_.gate_width;
    bool spatial = first_channel / settings_.gate_width % 2;
    const auto parameter = [&](int which) {
      return reinterpret_cast<const T*>(settings_.parameters[2 * spatial + which])[index];
    };
    c.any_spatial = spatial;
    if constexpr (kPlane) {
      const T weight = parameter(0), offset = parameter(1);
      IVYOLO_FOR_LANES(i, kLanes) c.weight[i] = weight, bias[i] = offset, c.spatial[i] = spatial;
    } else {
      for (int i = 0; i < kLanes; ++i) {
        c.weight[i] = parameter(0), bias[i] = parameter(1), c.spatial[i] = spatial;
        c.any_spatial |= spatial;
        if (++index == settings_.gate_width) index = 0, spatial = !spatial;
      }
    }

    // The second pass takes the variance about the first one's mean, and corrects that mean.
    const double per_pixel = 1 / pixels_;
    double sums[kLanes], squares[kLanes];
    sum<4 * kLanes / kWidth>(sums, squares,
                             [&](int64_t i, int) { return std::pair(widen(x[i]), T(0)); });
    IVYOLO_FOR_LANES(lane, kLanes) {
      c.mean[lane] = T(sums[lane] * per_pixel);
      c.inverse_std[lane] = 0;
    }
    if (c.any_spatial) {
      sum<4 * kLanes / kWidth>(sums, squares, [&](int64_t i, int lane) {
        const T centred = widen(x[i]) - c.mean[lane];
        return std::pair(centred, centred * centred);
      });
      IVYOLO_FOR_LANES(lane, kLanes) {
        const double correction = sums[lane] * per_pixel;
        const double variance = at_least(0.0, squares[lane] * per_pixel - correction * correction);
        c.mean[lane] += T(correction);
        const T inverse_std = 1 / std::sqrt(T(variance + settings_.eps));
        c.inverse_std[lane] = c.spatial[lane] ? inverse_std : T(0);
      }
    }
    IVYOLO_FOR_LANES(lane, kLanes) {
      c.slope[lane] = c.weight[lane] * c.inverse_std[lane];
      c.offset[lane] = c.spatial[lane] ? bias[lane] : c.weight[lane] * c.mean[lane] + bias[lane];
    }
    return c;
  }

  const Settings& settings_;
  const double pixels_;
  const int64_t size_;
};

// The tiles of one task: the same channels of the first half and of the second.
template <class T>
struct TilePair {
  const Scratch<T> half[2];

  explicit TilePair(int64_t pixels)
      : half{Scratch<T>(pixels * kLanes), Scratch<T>(pixels * kLanes)} {}

  template <bool kShuffled, class S>
  void load(const Tile& tile, const S* map, int64_t channels) const {
    visit<kShuffled>(tile, map, channels, [](T& to, const S& from) { to = widen(from); });
  }

  template <bool kShuffled, class S>
  void store(const Tile& tile, S* map, int64_t channels) const {
    visit<kShuffled>(tile, map, channels, [](const T& from, S& to) { to = narrow<S>(from); });
  }

 private:
  // Calls copy(tile element, map element). In a shuffled map the two halves alternate.
  template <bool kShuffled, class S, class Copy>
  void visit(const Tile& tile, S* map, int64_t channels, Copy copy) const {
    constexpr int kStep = kShuffled ? 2 : 1;
    S* start = map + tile.start(kStep * tile.first_channel, channels);
    T *first = half[0], *second = half[1];
    vectorised([&] {
      tile.for_each(channels, [=](int64_t i, int64_t offset, int64_t lane) {
        copy(first[i], start[offset + kStep * lane]);
        copy(second[i], start[offset + kStep * lane + (kShuffled ? 1 : channels / 2)]);
      });
    });
  }
};

// The plane of the output that plane `plane` of a batch of inputs becomes.
int64_t shuffled_plane(int64_t plane, int64_t channels) {
  const int64_t channel = plane % channels, half = channels / 2;
  return plane - channel + (channel < half ? 2 * channel : 2 * (channel - half) + 1);
}

template <class S, class T = Sum<S>>
void forward(int threads, const S* x, S* out, const Tiling& map, const Settings& settings) {
  const int64_t channels = map.channels, pixels = map.pixels, work = 4 * map.elements();
  if (!map.channels_last) {
    const Gate<T, true> gate(settings, pixels);
    return parallel_for(threads, map.count(), work, [&](int64_t begin, int64_t end) {
      for (int64_t plane = begin; plane < end; ++plane) {
        gate.apply(plane % channels, x + plane * pixels,
                   out + shuffled_plane(plane, channels) * pixels);
      }
    });
  }
  const Gate<T, false> gate(settings, pixels);
  const Tiling first_half{map.batch, channels / 2, pixels, true};
  parallel_for(threads, first_half.count(), work, [&](int64_t begin, int64_t end) {
    const TilePair<T> values(pixels);
    for (int64_t index = begin; index < end; ++index) {
      const Tile tile = first_half[index];
      values.template load<false>(tile, x, channels);
      for (int j : {0, 1}) {
        gate.template apply<T>(tile.first_channel + j * channels / 2, values.half[j],
                               values.half[j]);
      }
      values.template store<true>(tile, out, channels);
    }
  });
}

template <class S, class T = Sum<S>>
void backward(int threads, const S* grad, const S* x, S* grad_x, T* plane_grads, const Tiling& map,
              const Settings& settings) {
  const int64_t channels = map.channels, pixels = map.pixels, work = 4 * map.elements();
  if (!map.channels_last) {
    const Gate<T, true> gate(settings, pixels);
    return parallel_for(threads, map.count(), work, [&](int64_t begin, int64_t end) {
      const Scratch<T> partial(pixels);
      for (int64_t plane = begin; plane < end; ++plane) {
        gate.differentiate(plane % channels, 1, x + plane * pixels,
                           grad + shuffled_plane(plane, channels) * pixels, partial,
                           grad_x + plane * pixels, plane_grads + 2 * plane);
      }
    });
  }
  const Gate<T, false> gate(settings, pixels);
  const Tiling first_half{map.batch, channels / 2, pixels, true};
  parallel_for(threads, first_half.count(), work, [&](int64_t begin, int64_t end) {
    const TilePair<T> values(pixels), grads(pixels);
    for (int64_t index = begin; index < end; ++index) {
      const Tile tile = first_half[index];
      values.template load<false>(tile, x, channels);
      grads.template load<true>(tile, grad, channels);
      for (int j : {0, 1}) {
        const int64_t channel = tile.first_channel + j * channels / 2;
        T* in_place = grads.half[j];
        gate.template differentiate<T>(channel, tile.channels, values.half[j], in_place, in_place,
                                       in_place,
                                       plane_grads + 2 * (tile.image * channels + channel));
      }
      grads.template store<false>(tile, grad_x, channels);
    }
  });
}

}  // namespace

void shuffle_attention(int threads, Dtype dtype, const void* x, Addresses parameters, void* out,
                       int64_t batch, int64_t channels, int64_t pixels, bool channels_last,
                       int64_t k, double eps) {
  with_stored_type(dtype, [&](auto stored) {
    using S = decltype(stored);
    forward(threads, static_cast<const S*>(x), static_cast<S*>(out),
            {batch, channels, pixels, channels_last}, {parameters, k, eps});
  });
}

void shuffle_attention_backward(int threads, Dtype dtype, const void* grad, const void* x,
                                Addresses parameters, void* grad_x, void* plane_grads,
                                int64_t batch, int64_t channels, int64_t pixels, bool channels_last,
                                int64_t k, double eps) {
  with_stored_type(dtype, [&](auto stored) {
    using S = decltype(stored);
    backward(threads, static_cast<const S*>(grad), static_cast<const S*>(x),
             static_cast<S*>(grad_x), static_cast<Sum<S>*>(plane_grads),
             {batch, channels, pixels, channels_last}, {parameters, k, eps});
  });
}

}  // namespace ivyolo::cpu
