// Shuffle attention. Either kind of gate is sigmoid(slope * (x - mean) + offset), with a slope of
// zero for the channel gate, so one loop serves a tile that holds channels of both kinds.
// A task takes a tile from each half of the channels, because the shuffle interleaves the two.
#include <algorithm>

#include "cpu/layers/numbers.h"
#include "cpu/layers/tile.h"

namespace ivyolo::cpu {
namespace {

struct Settings {
  Addresses parameters;
  int64_t k;
  double eps;
};

// A tile in the summing type, as rows of kLanes. In a contiguous map all lanes are one channel.
template <class T>
class Gate {
  const int64_t size_, padded_size_;

 public:
  const Scratch<T> x, grad;  // `apply` leaves its result in x, `differentiate` in grad

  Gate(const Tiling& tiling, const Settings& settings, bool backward)
      : size_(tiling.pixels * tiling.lanes()),
        padded_size_(ceil_div(size_, kLanes) * kLanes),
        x(padded_size_),
        grad(backward ? padded_size_ : 0),
        settings_(settings),
        pixels_(double(tiling.pixels)),
        one_channel_(!tiling.channels_last) {}

  void apply(int64_t first_channel) {
    vectorised([&] {
      const Lanes c = measure(first_channel);
      T* values = x;
      if (c.any_spatial) {
        for_rows([&](int64_t i, int lane) { values[i] *= c.gate(values[i], lane); });
      } else {
        const T gate = sigmoid(c.offset[0]);
        T gates[kLanes];
        IVYOLO_FOR_LANES(lane, kLanes) gates[lane] = gate;
        if (!one_channel_)
          IVYOLO_FOR_LANES(lane, kLanes) gates[lane] = sigmoid(c.offset[lane]);
        for_rows([&](int64_t i, int lane) { values[i] *= gates[lane]; });
      }
    });
  }

  // Also writes the (weight, bias) gradient of each of the tile's `channels` to `shares`.
  void differentiate(int64_t first_channel, int64_t channels, T* shares) {
    vectorised([&] {
      const Lanes c = measure(first_channel);
      T *values = x, *grads = grad;
      std::fill(grads + size_, grads + padded_size_, T(0));
      double by_offset[kLanes], by_slope[kLanes];
      sum_rows(by_offset, by_slope, [&](int64_t i, int lane) {
        const T centred = values[i] - c.mean[lane], gate = c.gate(values[i], lane);
        const T direct = grads[i] * gate, by_logit = direct * values[i] * (1 - gate);
        grads[i] = direct + c.slope[lane] * by_logit;
        return std::pair(by_logit, by_logit * centred);
      });

      // What reaches x through its mean and its variance.
      T constant[kLanes], linear[kLanes];
      IVYOLO_FOR_LANES(lane, kLanes) {
        const T through_mean = c.spatial[lane] ? -c.slope[lane] : c.weight[lane];
        const T through_variance = -c.slope[lane] * c.inverse_std[lane] * c.inverse_std[lane];
        constant[lane] = through_mean * T(by_offset[lane] / pixels_);
        linear[lane] = through_variance * T(by_slope[lane] / pixels_);
      }
      for_rows([&](int64_t i, int lane) {
        grads[i] += constant[lane] + linear[lane] * (values[i] - c.mean[lane]);
      });
      for (int lane = 0; lane < channels; ++lane) {
        shares[2 * lane] = T(c.spatial[lane] ? by_slope[lane] * c.inverse_std[lane]
                                             : by_offset[lane] * c.mean[lane]);
        shares[2 * lane + 1] = T(by_offset[lane]);
      }
    });
  }

 private:
  struct Lanes {
    T mean[kLanes], inverse_std[kLanes], weight[kLanes], slope[kLanes], offset[kLanes];
    int32_t spatial[kLanes];
    bool any_spatial;

    IVYOLO_INLINE T gate(T value, int lane) const {
      return sigmoid(slope[lane] * (value - mean[lane]) + offset[lane]);
    }
  };

  template <class Body>
  IVYOLO_INLINE void for_rows(const Body& body) const {
    for (int64_t row = 0, end = padded_size_; row < end; row += kLanes) {
      IVYOLO_FOR_LANES(lane, kLanes) body(row + lane, lane);
    }
  }

  // Sums the pairs that `terms` gives over each lane's channel. Short runs are added in T and
  // the runs in double, so that a large plane costs no digits.
  template <class Terms>
  IVYOLO_INLINE void sum_rows(double* firsts, double* seconds, const Terms& terms) const {
    constexpr int64_t kRun = 64 * kLanes;
    IVYOLO_FOR_LANES(lane, kLanes) firsts[lane] = seconds[lane] = 0;
    for (int64_t run = 0; run < padded_size_; run += kRun) {
      T first[kLanes], second[kLanes];
      IVYOLO_FOR_LANES(lane, kLanes) first[lane] = second[lane] = 0;
      for (int64_t row = run, end = at_most(run + kRun, padded_size_); row < end; row += kLanes) {
        IVYOLO_FOR_LANES(lane, kLanes) {
          const std::pair<T, T> term = terms(row + lane, lane);
          first[lane] += term.first, second[lane] += term.second;
        }
      }
      IVYOLO_FOR_LANES(lane, kLanes) firsts[lane] += first[lane], seconds[lane] += second[lane];
    }
    if (one_channel_) share_total(firsts), share_total(seconds);
  }

  IVYOLO_INLINE static void share_total(double* sums) {
    double quarter[4];
    for (int i = 0; i < 4; ++i) quarter[i] = (sums[i] + sums[i + 8]) + (sums[i + 4] + sums[i + 12]);
    const double total = (quarter[0] + quarter[2]) + (quarter[1] + quarter[3]);
    IVYOLO_FOR_LANES(lane, kLanes) sums[lane] = total;
  }

  IVYOLO_INLINE Lanes measure(int64_t first_channel) const {
    Lanes c;
    T bias[kLanes];
    int64_t place = first_channel % settings_.k;
    bool spatial = first_channel / settings_.k % 2;
    c.any_spatial = false;
    const auto parameter = [&](int which) {
      return reinterpret_cast<const T*>(settings_.parameters[2 * spatial + which])[place];
    };
    if (one_channel_) {
      const T weight = parameter(0), offset = parameter(1);
      IVYOLO_FOR_LANES(i, kLanes) c.weight[i] = weight, bias[i] = offset, c.spatial[i] = spatial;
      c.any_spatial = spatial;
    } else {
      for (int i = 0; i < kLanes; ++i) {
        c.weight[i] = parameter(0), bias[i] = parameter(1), c.spatial[i] = spatial;
        c.any_spatial |= spatial;
        if (++place == settings_.k) place = 0, spatial = !spatial;
      }
    }

    // The second pass takes the variance about the first one's mean, and corrects that mean.
    T* values = x;
    const double per_pixel = 1 / pixels_;
    double sums[kLanes], squares[kLanes];
    std::fill(values + size_, values + padded_size_, T(0));
    sum_rows(sums, squares, [&](int64_t i, int) { return std::pair(values[i], T(0)); });
    IVYOLO_FOR_LANES(lane, kLanes)
      c.mean[lane] = T(sums[lane] * per_pixel), c.inverse_std[lane] = 0;
    if (c.any_spatial) {
      std::fill(values + size_, values + padded_size_, c.mean[0]);
      sum_rows(sums, squares, [&](int64_t i, int lane) {
        const T centred = values[i] - c.mean[lane];
        return std::pair(centred, centred * centred);
      });
      IVYOLO_FOR_LANES(lane, kLanes) {
        const double drift = sums[lane] * per_pixel;
        const double variance = at_least(0.0, squares[lane] * per_pixel - drift * drift);
        c.mean[lane] += T(drift);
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
  const bool one_channel_;
};

// Calls visit(tile element, map element) for a task's two tiles. `tile` describes the one in the
// first half of the channels; in a shuffled map the two halves alternate.
template <bool kShuffled, class S, class T, class Visit>
void visit_halves(const Tile& tile, S* map, int64_t channels, T* first, T* second, Visit visit) {
  S* a = map + tile.start(kShuffled ? 2 * tile.first_channel : tile.first_channel, channels);
  const int64_t gap = tile.start(kShuffled ? 1 : channels / 2, channels) - tile.start(0, channels);
  vectorised([&] {
    if (kShuffled && tile.channels_last) {
      tile.for_each(channels, [=](int64_t i, int64_t offset, int64_t lane) {
        visit(first[i], a[offset + 2 * lane]), visit(second[i], a[offset + 2 * lane + 1]);
      });
    } else {
      tile.for_each(channels, [=](int64_t i, int64_t offset, int64_t lane) {
        visit(first[i], a[offset + lane]), visit(second[i], a[offset + lane + gap]);
      });
    }
  });
}

template <bool kShuffled, class S>
void load(const Tile& tile, const S* map, int64_t channels, Sum<S>* first, Sum<S>* second) {
  visit_halves<kShuffled>(tile, map, channels, first, second,
                          [](Sum<S>& to, const S& from) { to = widen(from); });
}

template <bool kShuffled, class S>
void store(const Tile& tile, S* map, int64_t channels, Sum<S>* first, Sum<S>* second) {
  visit_halves<kShuffled>(tile, map, channels, first, second,
                          [](const Sum<S>& from, S& to) { to = narrow<S>(from); });
}

template <class T, class Task>
void for_tasks(int threads, const Tiling& half, const Settings& settings, bool backward,
               const Task& task) {
  parallel_for(threads, half.count(), 8 * half.elements(), [&](int64_t begin, int64_t end) {
    Gate<T> first(half, settings, backward), second(half, settings, backward);
    for (int64_t index = begin; index < end; ++index) task(half[index], first, second);
  });
}

}  // namespace

void shuffle_attention(int threads, Dtype dtype, const void* x, Addresses parameters, void* out,
                       int64_t batch, int64_t channels, int64_t pixels, bool channels_last,
                       int64_t k, double eps) {
  with_stored_type(dtype, [&](auto stored) {
    using S = decltype(stored);
    using T = Sum<S>;
    for_tasks<T>(threads, {batch, channels / 2, pixels, channels_last}, {parameters, k, eps}, false,
                 [&](const Tile& tile, Gate<T>& first, Gate<T>& second) {
                   load<false>(tile, static_cast<const S*>(x), channels, first.x, second.x);
                   first.apply(tile.first_channel);
                   second.apply(tile.first_channel + channels / 2);
                   store<true>(tile, static_cast<S*>(out), channels, first.x, second.x);
                 });
  });
}

void shuffle_attention_backward(int threads, Dtype dtype, const void* grad, const void* x,
                                Addresses parameters, void* grad_x, void* shares, int64_t batch,
                                int64_t channels, int64_t pixels, bool channels_last, int64_t k,
                                double eps) {
  with_stored_type(dtype, [&](auto stored) {
    using S = decltype(stored);
    using T = Sum<S>;
    for_tasks<T>(
        threads, {batch, channels / 2, pixels, channels_last}, {parameters, k, eps}, true,
        [&](const Tile& tile, Gate<T>& first, Gate<T>& second) {
          load<false>(tile, static_cast<const S*>(x), channels, first.x, second.x);
          load<true>(tile, static_cast<const S*>(grad), channels, first.grad, second.grad);
          T* share = static_cast<T*>(shares) + 2 * (tile.image * channels + tile.first_channel);
          first.differentiate(tile.first_channel, tile.channels, share);
          second.differentiate(tile.first_channel + channels / 2, tile.channels, share + channels);
          store<false>(tile, static_cast<S*>(grad_x), channels, first.grad, second.grad);
        });
  });
}

}  // namespace ivyolo::cpu
