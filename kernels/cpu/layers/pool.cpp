// The pyramid max-pool. With pool the maximum over a window of 2 * radius + 1 pixels a side,
//
//   out = cat(x, pool(x), pool(pool(x)), pool(pool(pool(x))))
//
// Each pool is a pass along the rows and a pass down the columns.
//
// Values are compared as integers that sort as the floats do, with NaN on top and the padding
// below minus infinity. A maximum is then one instruction, and 16-bit data needs no conversion.
#include <algorithm>
#include <limits>

#include "cpu/layers/numbers.h"
#include "cpu/layers/tile.h"

namespace ivyolo::cpu {
namespace {

template <class S>
using Key = std::conditional_t<sizeof(S) == 2, int16_t,
                               std::conditional_t<sizeof(S) == 4, int32_t, int64_t>>;

template <class K>
constexpr K kPadding = std::numeric_limits<K>::min();

template <class S>
IVYOLO_INLINE Key<S> to_key(S value) {
  using K = Key<S>;
  const K infinity = bit_cast<K>(narrow<S>(INFINITY));
  const K bits = bit_cast<K>(value), magnitude = bits & std::numeric_limits<K>::max();
  return (bits < 0) & (magnitude <= infinity) ? K(-magnitude) : magnitude;
}

template <class S>
IVYOLO_INLINE S from_key(Key<S> key) {
  return bit_cast<S>(key < 0 ? Key<S>(kPadding<Key<S>> - key) : key);
}

// A pass along one axis of a tile: `step` elements from one tap to the next.
struct Axis {
  int64_t step, radius;

  // Calls visit(tap) in order. The usual window is unrolled.
  template <class K, class Visit>
  IVYOLO_INLINE void for_taps(const Visit& visit) const {
    if (radius == 2) return visit(K(-2)), visit(K(-1)), visit(K(0)), visit(K(1)), visit(K(2));
    for (K tap = K(-radius); tap <= K(radius); ++tap) visit(tap);
  }
};

// The maximum along `axis` for each of a row's `pixels`. `in` is padded wherever a tap may fall.
template <class K>
IVYOLO_INLINE void window_maxima(Axis axis, const K* in, K* out, int64_t pixels) {
  for (int64_t i = 0; i < pixels * kLanes; i += kLanes) {
    K best[kLanes];
    IVYOLO_FOR_LANES(lane, kLanes) best[lane] = kPadding<K>;
    axis.for_taps<K>([&](K tap) {
      IVYOLO_FOR_LANES(lane, kLanes)
        best[lane] = at_least(in[i + tap * axis.step + lane], best[lane]);
    });
    IVYOLO_FOR_LANES(lane, kLanes) out[i + lane] = best[lane];
  }
}

// The passes over a tile. They run in whole blocks, and so into the margin of each buffer.
template <class K>
class Passes {
 public:
  static constexpr int kBlock = 64 / sizeof(K);
  const Axis across, down;
  const int64_t size, margin;

  Passes(int64_t height, int64_t width, int64_t lanes, int64_t radius)
      : across{lanes, at_most(radius, width - 1)},
        down{width * lanes, at_most(radius, height - 1)},
        size(height * width * lanes),
        margin(down.radius * down.step + across.radius * across.step + kBlock),
        first_tap_(size, kBlock, 1),
        last_tap_(size, kBlock, 0) {
    for (int64_t row = 0, i = 0; row < height; ++row) {
      for (int64_t column = 0; column < width; ++column, i += lanes) {
        std::fill_n(first_tap_ + i, lanes, K(-at_most(column, radius)));
        std::fill_n(last_tap_ + i, lanes, K(at_most(width - 1 - column, radius)));
      }
    }
  }

  // The maximum of each window and, if kArgmax, the first tap that reaches it. A pass down the
  // columns finds padding in the margin of `in`; one along the rows must skip the next row.
  template <bool kAcross, bool kArgmax>
  void maximum(const K* in, K* out, K* argmax) const {
    vectorised([&] {
      const Axis axis = kAcross ? across : down;
      const K *first = first_tap_, *last = last_tap_;
      for (int64_t i = 0, end = size; i < end; i += kBlock) {
        K best[kBlock], best_tap[kBlock];
        IVYOLO_FOR_LANES(lane, kBlock) best[lane] = kPadding<K>, best_tap[lane] = 0;
        axis.for_taps<K>([&](K tap) {
          const K* source = in + i + tap * axis.step;
          IVYOLO_FOR_LANES(lane, kBlock) {
            const bool inside = !kAcross || (tap >= first[i + lane]) & (tap <= last[i + lane]);
            const K read = source[lane], value = inside ? read : kPadding<K>;
            if constexpr (kArgmax) best_tap[lane] = value > best[lane] ? tap : best_tap[lane];
            best[lane] = at_least(value, best[lane]);
          }
        });
        IVYOLO_FOR_LANES(lane, kBlock) out[i + lane] = best[lane];
        if constexpr (kArgmax)
          IVYOLO_FOR_LANES(lane, kBlock) argmax[i + lane] = best_tap[lane];
      }
    });
  }

  // Gives each element the gradients of the windows whose argmax it is. The margin of `grad` is
  // zero.
  template <class T>
  void route(Axis axis, const K* argmax, const T* grad, T* out) const {
    vectorised([=] {
      for (int64_t i = 0, end = size; i < end; i += kBlock) {
        T sum[kBlock];
        IVYOLO_FOR_LANES(lane, kBlock) sum[lane] = 0;
        axis.for_taps<K>([&](K tap) {
          const int64_t window = i - tap * axis.step;
          IVYOLO_FOR_LANES(lane, kBlock) {
            const T share = grad[window + lane];
            sum[lane] += argmax[window + lane] == tap ? share : T(0);
          }
        });
        IVYOLO_FOR_LANES(lane, kBlock) out[i + lane] = sum[lane];
      }
    });
  }

 private:
  Scratch<K> first_tap_, last_tap_;  // the taps that stay within each element's row
};

// Calls visit(place in the tile, element) for the tile's channels in one level of a stack.
template <class S, class Visit>
void visit_level(const Tile& tile, S* stack, int64_t channels, int level, int levels, Visit visit) {
  S* map = stack + tile.start(level * channels + tile.first_channel, levels * channels);
  vectorised([&] {
    tile.for_each(levels * channels, [map, visit](int64_t i, int64_t offset, int64_t lane) {
      visit(i, map[offset + lane]);
    });
  });
}

template <class S>
void forward(int threads, const S* x, S* out, Tiling tiling, int64_t height, int64_t width,
             int radius) {
  using K = Key<S>;
  parallel_for(threads, tiling.count(), 8 * tiling.elements(), [&](int64_t begin, int64_t end) {
    const Passes<K> passes(height, width, tiling.lanes(), radius);
    const Scratch<K> key_tile(passes.size, passes.margin);
    const Scratch<K> rows(passes.size, passes.margin, kPadding<K>);
    K* keys = key_tile;
    for (int64_t index = begin; index < end; ++index) {
      const Tile tile = tiling[index];
      visit_level(tile, x, tiling.channels, 0, 1,
                  [keys](int64_t i, const S& value) { keys[i] = to_key(value); });
      for (int level = 0; level < 4; ++level) {
        if (level > 0) {
          passes.template maximum<true, false>(keys, rows, nullptr);
          passes.template maximum<false, false>(rows, keys, nullptr);
        }
        visit_level(tile, out, tiling.channels, level, 4,
                    [keys](int64_t i, S& value) { value = from_key<S>(keys[i]); });
      }
    }
  });
}

// A channels-last result is written a cache line at a time, far apart, and waiting for those lines
// is what takes the time. So a pool goes row by row, and writes each row as it prefetches another.
template <class S>
void forward_channels_last(int threads, const S* x, S* out, Tiling tiling, int64_t height,
                           int64_t width, int radius) {
  using K = Key<S>;
  const int64_t channels = tiling.channels, row_size = width * kLanes;
  const Axis across{kLanes, at_most<int64_t>(radius, width - 1)};
  const Axis down{row_size, at_most<int64_t>(radius, height - 1)};
  parallel_for(threads, tiling.count(), 8 * tiling.elements(), [&](int64_t begin, int64_t end) {
    const int64_t size = height * row_size, margin = down.radius * row_size;
    const Scratch<K> levels[] = {Scratch<K>(size, margin, kPadding<K>),
                                 Scratch<K>(size, margin, kPadding<K>)};
    const Scratch<K> column_maxima(row_size, across.radius * kLanes, kPadding<K>);
    for (int64_t index = begin; index < end; ++index) {
      const Tile tile = tiling[index];
      const Tile one_row{0, 0, tile.channels, width, true};
      const S* source = x + tile.start(tile.first_channel, channels);
      S* stack = out + tile.start(tile.first_channel, 4 * channels);
      vectorised([&] {
        for (int level = 0; level < 4; ++level) {
          for (int64_t row = 0; row < height; ++row) {
            K* keys = levels[level % 2] + row * row_size;
            const S* from = source + row * width * channels;
            S* to = stack + row * width * 4 * channels + level * channels;
            if (level == 0) {
              one_row.for_each(channels, [=](int64_t i, int64_t offset, int64_t lane) {
                keys[i] = to_key(from[offset + lane]);
              });
            } else {
              window_maxima<K>(down, levels[1 - level % 2] + row * row_size, column_maxima, width);
              window_maxima<K>(across, column_maxima, keys, width);
            }
            for (int64_t column = width; column < 2 * width; ++column) {
              __builtin_prefetch(to + column * 4 * channels, true, 2);
            }
            one_row.for_each(4 * channels, [=](int64_t i, int64_t offset, int64_t lane) {
              to[offset + lane] = from_key<S>(keys[i]);
            });
          }
        }
      });
    }
  });
}

template <class S>
void backward(int threads, const S* grad, const S* out, S* grad_x, Tiling tiling, int64_t height,
              int64_t width, int radius) {
  using T = Sum<S>;
  using K = Key<T>;
  parallel_for(threads, tiling.count(), 16 * tiling.elements(), [&](int64_t begin, int64_t end) {
    const Passes<K> passes(height, width, tiling.lanes(), radius);
    const int64_t size = passes.size, margin = passes.margin;
    const Scratch<K> key_tile(size, margin), rows(size, margin, kPadding<K>);
    const Scratch<K> argmax_across(size, margin), argmax_down(size, margin);
    const Scratch<T> sum_tile(size, margin), row_sums(size, margin);
    K* keys = key_tile;
    T* sums = sum_tile;
    for (int64_t index = begin; index < end; ++index) {
      const Tile tile = tiling[index];
      std::fill_n(sums, size, T(0));
      for (int level = 3; level >= 0; --level) {
        if (level < 3) {
          visit_level(tile, out, tiling.channels, level, 4,
                      [keys](int64_t i, const S& value) { keys[i] = K(to_key(value)); });
          passes.template maximum<true, true>(keys, rows, argmax_across);
          passes.template maximum<false, true>(rows, keys, argmax_down);
          passes.template route<T>(passes.down, argmax_down, sums, row_sums);
          passes.template route<T>(passes.across, argmax_across, row_sums, sums);
        }
        visit_level(tile, grad, tiling.channels, level, 4,
                    [sums](int64_t i, const S& value) { sums[i] += widen(value); });
      }
      visit_level(tile, grad_x, tiling.channels, 0, 1,
                  [sums](int64_t i, S& value) { value = narrow<S>(sums[i]); });
    }
  });
}

}  // namespace

void pyramid_max_pool(int threads, Dtype dtype, const void* x, void* out, int64_t batch,
                      int64_t channels, int64_t height, int64_t width, bool channels_last,
                      int radius) {
  with_stored_type(dtype, [&](auto stored) {
    using S = decltype(stored);
    const auto kernel = channels_last ? forward_channels_last<S> : forward<S>;
    kernel(threads, static_cast<const S*>(x), static_cast<S*>(out),
           {batch, channels, height * width, channels_last}, height, width, radius);
  });
}

void pyramid_max_pool_backward(int threads, Dtype dtype, const void* grad, const void* out,
                               void* grad_x, int64_t batch, int64_t channels, int64_t height,
                               int64_t width, bool channels_last, int radius) {
  with_stored_type(dtype, [&](auto stored) {
    using S = decltype(stored);
    backward(threads, static_cast<const S*>(grad), static_cast<const S*>(out),
             static_cast<S*>(grad_x), {batch, channels, height * width, channels_last}, height,
             width, radius);
  });
}

}  // namespace ivyolo::cpu
