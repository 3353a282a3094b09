#include "cpu/layers/bi_fusion/pixel_tile.h"

#include <algorithm>

#include "cpu/layers/numbers.h"

namespace ivyolo::cpu {
namespace {

template <class Body>
void with_narrow_type(Dtype dtype, const Body& body) {
  if (dtype == Dtype::kFloat16) return body(Half{});
  if (dtype == Dtype::kBFloat16) return body(BFloat16{});
  body(float{});
}

// Calls body(lane) for the first `count` lanes, with a loop of fixed length where that is all.
template <class Body>
IVYOLO_INLINE void for_first_lanes(int64_t count, const Body& body) {
  if (count >= kLanes) {
    IVYOLO_FOR_LANES(lane, kLanes) body(lane);
  } else {
    IVYOLO_FOR_LANES(lane, int(count) & (kLanes - 1)) body(lane);
  }
}

struct alignas(64) Square {
  float values[kLanes][kLanes];

  // Interleaving the upper half with the lower rotates the bits of each element's index by one.
  // Four times exchange its row and its column.
  IVYOLO_INLINE void transpose() {
    Square other;
    other.interleave(*this), interleave(other), other.interleave(*this), interleave(other);
  }

  IVYOLO_INLINE void interleave(const Square& source) {
    constexpr int kHalf = kLanes * kLanes / 2;
    const float* from = &source.values[0][0];
    float* to = &values[0][0];
#pragma GCC unroll 8
    for (int first = 0; first < kHalf; first += kLanes) {
      IVYOLO_FOR_LANES(lane, kLanes) {
        to[2 * (first + lane)] = from[first + lane];
        to[2 * (first + lane) + 1] = from[kHalf + first + lane];
      }
    }
  }
};

// Calls copy(map element, tile element) for each element of a channels-last span.
template <bool kStoring, class S, class T, class Copy>
IVYOLO_INLINE void for_pixel_rows(const MapView& map, PixelSpan span, T* tile, const Copy& copy) {
  const int64_t channels = map.channels, stride = map.total_channels, width = padded(channels);
  S* row = static_cast<S*>(map.data) + (span.image * map.pixels + span.first) * stride +
           map.first_channel;
  if (stride == channels && channels == width) {
    // One long loop gets whole vectors, where kLanes 16-bit values would get half ones.
    const int64_t size = span.count * width;
    for (int64_t i = 0; i < size; i += 64 / sizeof(S)) {
      __builtin_prefetch(row + kTilePixels * stride + i, kStoring, 2);
    }
    IVYOLO_FOR_LANES(i, size) copy(row[i], tile[i]);
    return;
  }
  for (int64_t pixel = 0; pixel < span.count; ++pixel, row += stride, tile += width) {
    for (int64_t c = 0; c < channels; c += kLanes) {
      __builtin_prefetch(row + kTilePixels * stride + c, kStoring, 2);
      if constexpr (!kStoring) {
        if (c + kLanes > channels) std::fill_n(tile + c, kLanes, 0.f);
      }
      for_first_lanes(channels - c, [&](int lane) { copy(row[c + lane], tile[c + lane]); });
    }
  }
}

// Calls visit(first element in the map, in the tile, channels, pixels) for each square of kLanes
// channels by kLanes pixels of a contiguous span.
template <class S, class T, class Visit>
IVYOLO_INLINE void for_squares(const MapView& map, PixelSpan span, T* tile, const Visit& visit) {
  S* start = static_cast<S*>(map.data) +
             (span.image * map.total_channels + map.first_channel) * map.pixels + span.first;
  for (int64_t c = 0; c < map.channels; c += kLanes) {
    for (int64_t pixel = 0; pixel < span.count; pixel += kLanes) {
      visit(start + c * map.pixels + pixel, tile + pixel * padded(map.channels) + c,
            at_most<int64_t>(map.channels - c, kLanes), span.count - pixel);
    }
  }
}

}  // namespace

void MapView::load(const PixelSpan& span, float* tile) const {
  with_narrow_type(dtype, [&](auto stored) {
    using S = decltype(stored);
    vectorised([&] {
      if (channels_last) {
        return for_pixel_rows<false, S>(*this, span, tile,
                                        [](const S& from, float& to) { to = widen(from); });
      }
      const int64_t plane = pixels, width = padded(channels);
      for_squares<S>(*this, span, tile, [&](const S* from, float* to, int64_t rows, int64_t count) {
        Square square;
        if (rows < kLanes || count < kLanes) square = {};
        for (int64_t c = 0; c < rows; ++c, from += plane) {
          __builtin_prefetch(from + kTilePixels, false, 2);
          for_first_lanes(count, [&](int lane) { square.values[c][lane] = widen(from[lane]); });
        }
        square.transpose();
        for (int pixel = 0; pixel < kLanes; ++pixel) {
          IVYOLO_FOR_LANES(lane, kLanes) to[pixel * width + lane] = square.values[pixel][lane];
        }
      });
    });
  });
}

void MapView::store(const PixelSpan& span, const float* tile) const {
  with_narrow_type(dtype, [&](auto stored) {
    using S = decltype(stored);
    vectorised([&] {
      if (channels_last) {
        return for_pixel_rows<true, S>(*this, span, tile,
                                       [](S& to, const float& from) { to = narrow<S>(from); });
      }
      const int64_t plane = pixels, width = padded(channels);
      for_squares<S>(*this, span, tile, [&](S* to, const float* from, int64_t rows, int64_t count) {
        Square square;
        for (int pixel = 0; pixel < kLanes; ++pixel) {
          IVYOLO_FOR_LANES(lane, kLanes) square.values[pixel][lane] = from[pixel * width + lane];
        }
        square.transpose();
        for (int64_t c = 0; c < rows; ++c, to += plane) {
          __builtin_prefetch(to + kTilePixels, true, 2);
          for_first_lanes(count, [&](int lane) { to[lane] = narrow<S>(square.values[c][lane]); });
        }
      });
    });
  });
}

}  // namespace ivyolo::cpu
