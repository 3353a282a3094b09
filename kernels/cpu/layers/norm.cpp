// out = silu((x - mean) / sqrt(variance + eps) * weight + bias), with the batch's own statistics.
// x is a channels-last map, seen as rows of channels.
//
// Each per-channel number is repeated to the length of a run of whole rows, so that the loops are
// flat and fill their vectors whatever the number of channels.
#include "cpu/layers/norm.h"

#include <numeric>

#include "cpu/layers/numbers.h"
#include "cpu/layers/tile.h"

namespace ivyolo::cpu {
namespace {

template <class T>
class Rows {
 public:
  const int64_t rows, channels, run_rows, run;

  Rows(int threads, int64_t rows, int64_t channels)
      : rows(rows),
        channels(channels),
        run_rows(rows_to_fill_vectors(channels)),
        run(run_rows * channels),
        threads_(threads),
        chunks_(ceil_div(rows, kRunsPerChunk * run_rows)) {}

  // Fills `run` elements with value(channel).
  template <class Value>
  void repeat(T* out, const Value& value) const {
    for (int64_t c = 0; c < channels; ++c) out[c] = T(value(c));
    for (int64_t i = channels; i < run; ++i) out[i] = out[i - channels];
  }

  // Calls body(first row, elements) for each run.
  template <class Body>
  void each(const Body& body) const {
    parallel_for(threads_, chunks_, 2 * rows * channels, [&](int64_t begin, int64_t end) {
      vectorised([&] { runs_of(begin, end, body); });
    });
  }

  // body(first row, elements, first sums, second sums, room for a run of Stored) adds to both
  // sums. Returns them by channel, as [2, channels], added in an order that threads do not change.
  template <class Stored, class Body>
  std::vector<double> sum(const Body& body) const {
    std::vector<T> parts(chunks_ * 2 * channels);
    parallel_for(threads_, chunks_, 2 * rows * channels, [&](int64_t begin, int64_t end) {
      const Scratch<T> first(run), second(run);
      const Scratch<Stored> room(run);
      vectorised([&] {
        for (int64_t chunk = begin; chunk < end; ++chunk) {
          runs_of(chunk, chunk + 1,
                  [&](int64_t row, int64_t size) { body(row, size, first, second, room); });
          drain(first, &parts[2 * chunk * channels]);
          drain(second, &parts[(2 * chunk + 1) * channels]);
        }
      });
    });
    std::vector<double> totals(2 * channels);
    for (int64_t chunk = 0; chunk < chunks_; ++chunk) {
      for (int64_t i = 0; i < 2 * channels; ++i) totals[i] += parts[chunk * 2 * channels + i];
    }
    return totals;
  }

 private:
  static constexpr int64_t kRunsPerChunk = 32;

  static int64_t rows_to_fill_vectors(int64_t channels) {
    const int64_t whole = 32 / std::gcd(channels, int64_t{32});
    return whole * ceil_div(256, whole * channels);
  }

  template <class Body>
  IVYOLO_INLINE void runs_of(int64_t begin, int64_t end, const Body& body) const {
    const int64_t last = at_most(rows, end * kRunsPerChunk * run_rows);
    for (int64_t row = begin * kRunsPerChunk * run_rows; row < last; row += run_rows) {
      body(row, at_most(run_rows, last - row) * channels);
    }
  }

  IVYOLO_INLINE void drain(T* sums, T* by_channel) const {
    for (int64_t start = 0; start < run; start += channels) {
      IVYOLO_FOR_LANES(c, channels) by_channel[c] += sums[start + c], sums[start + c] = 0;
    }
  }

  const int threads_;
  const int64_t chunks_;
};

// The normalised value is (x - mean) * gain + bias.
template <class T>
struct Affine {
  Scratch<T> mean, gain, bias;

  Affine(const Rows<T>& map, const T* weights, const T* biases, const T* statistics, double eps)
      : mean(map.run), gain(map.run), bias(map.run) {
    const T* variance = statistics + map.channels;
    map.repeat(mean, [&](int64_t c) { return statistics[c]; });
    map.repeat(gain, [&](int64_t c) { return weights[c] / std::sqrt(variance[c] + eps); });
    map.repeat(bias, [&](int64_t c) { return biases[c]; });
  }
};

template <class S, class T>
void forward(const Rows<T>& map, const S* x, const T* weights, const T* biases, S* out,
             T* statistics, double eps) {
  const int64_t channels = map.channels;
  // The mean of eight rows is subtracted before summing, so that a large mean costs no digits.
  const Scratch<T> origins(map.run);
  map.repeat(origins, [&](int64_t c) {
    T total = 0;
    for (int64_t i = 0; i < 8; ++i) total += widen(x[map.rows * (2 * i + 1) / 17 * channels + c]);
    return total / 8;
  });
  const auto sums = map.template sum<S>([&](int64_t row, int64_t size, T* first, T* second, S*) {
    const S* source = x + row * channels;
    const T* origin = origins;
    IVYOLO_FOR_LANES(i, size) {
      const T value = widen(source[i]) - origin[i];
      first[i] += value, second[i] += value * value;
    }
  });
  for (int64_t c = 0; c < channels; ++c) {
    const double mean_from_origin = sums[c] / map.rows;
    statistics[c] = T(origins[c] + mean_from_origin);
    statistics[channels + c] =
        T(at_least(0.0, sums[channels + c] / map.rows - mean_from_origin * mean_from_origin));
  }

  const Affine<T> affine(map, weights, biases, statistics, eps);
  map.each([&](int64_t row, int64_t size) {
    const T *mean = affine.mean, *gain = affine.gain, *bias = affine.bias;
    const S* source = x + row * channels;
    S* result = out + row * channels;
    IVYOLO_FOR_LANES(i, size) {
      const T z = (widen(source[i]) - mean[i]) * gain[i] + bias[i];
      result[i] = narrow<S>(z * sigmoid(z));
    }
  });
}

template <class S, class T>
void backward(const Rows<T>& map, const S* grad, int64_t row_stride, const S* x, const T* weights,
              const T* biases, const T* statistics, S* grad_x, T* grad_weight, T* grad_bias,
              double eps) {
  const int64_t channels = map.channels;
  const Affine<T> affine(map, weights, biases, statistics, eps);
  // The first pass leaves the gradient before the SiLU in grad_x.
  const auto sums =
      map.template sum<S>([&](int64_t row, int64_t size, T* first, T* second, S* room) {
        const S *upstream = grad + row * row_stride, *source = x + row * channels;
        if (row_stride != channels) {
          for (int64_t i = 0; i < size; i += channels, upstream += row_stride) {
            IVYOLO_FOR_LANES(c, channels) room[i + c] = upstream[c];
          }
          upstream = room;
        }
        const T *mean = affine.mean, *gain = affine.gain, *bias = affine.bias;
        S* result = grad_x + row * channels;
        IVYOLO_FOR_LANES(i, size) {
          const T centred = widen(source[i]) - mean[i], z = centred * gain[i] + bias[i];
          const T gate = sigmoid(z), grad_z = widen(upstream[i]) * gate * (1 + z * (1 - gate));
          first[i] += grad_z * centred, second[i] += grad_z;
          result[i] = narrow<S>(grad_z);
        }
      });

  const T* variance = statistics + channels;
  for (int64_t c = 0; c < channels; ++c) {
    grad_weight[c] = T(sums[c] / std::sqrt(variance[c] + eps));
    grad_bias[c] = T(sums[channels + c]);
  }
  const Scratch<T> slopes(map.run), offsets(map.run);
  map.repeat(slopes, [&](int64_t c) { return sums[c] / (variance[c] + eps) / map.rows; });
  map.repeat(offsets, [&](int64_t c) { return sums[channels + c] / map.rows; });
  map.each([&](int64_t row, int64_t size) {
    const T *mean = affine.mean, *gain = affine.gain, *slope = slopes, *offset = offsets;
    const S* source = x + row * channels;
    S* result = grad_x + row * channels;
    IVYOLO_FOR_LANES(i, size) {
      const T through_statistics = offset[i] + slope[i] * (widen(source[i]) - mean[i]);
      result[i] = narrow<S>(gain[i] * (widen(result[i]) - through_statistics));
    }
  });
}

}  // namespace

void batch_norm_silu(int threads, Dtype dtype, const void* x, const void* weight, const void* bias,
                     RunningStatistics running, void* out, void* statistics, int64_t rows,
                     int64_t channels, double eps) {
  with_stored_type(dtype, [&](auto stored) {
    using S = decltype(stored);
    using T = Sum<S>;
    forward(Rows<T>(threads, rows, channels), static_cast<const S*>(x),
            static_cast<const T*>(weight), static_cast<const T*>(bias), static_cast<S*>(out),
            static_cast<T*>(statistics), eps);
    running.update(static_cast<const T*>(statistics), rows, channels);
  });
}

void batch_norm_silu_backward(int threads, Dtype dtype, const void* grad, const void* x,
                              const void* weight, const void* bias, const void* statistics,
                              void* grad_x, void* grad_weight, void* grad_bias, int64_t rows,
                              int64_t channels, int64_t grad_row_stride, double eps) {
  with_stored_type(dtype, [&](auto stored) {
    using S = decltype(stored);
    using T = Sum<S>;
    backward(Rows<T>(threads, rows, channels), static_cast<const S*>(grad), grad_row_stride,
             static_cast<const S*>(x), static_cast<const T*>(weight), static_cast<const T*>(bias),
             static_cast<const T*>(statistics), static_cast<S*>(grad_x),
             static_cast<T*>(grad_weight), static_cast<T*>(grad_bias), eps);
  });
}

}  // namespace ivyolo::cpu
