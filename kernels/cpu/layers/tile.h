// Pooling and attention work on a cache-sized tile at a time: a few channels of one image, in a
// form for which one set of flat loops serves both layouts. A tile of a contiguous map is one
// plane. A tile of a channels-last map is kLanes planes, interleaved as they were.
#pragma once

#include "cpu/loops.h"

namespace ivyolo::cpu {

// Scratch memory on a cache-line boundary, with `margin` more elements at either end.
template <class T>
class Scratch {
 public:
  explicit Scratch(int64_t size, int64_t margin = 0, T fill = T())
      : storage_(size + 2 * margin + kLine / sizeof(T), fill) {
    const uintptr_t start = uintptr_t(storage_.data() + margin);
    data_ = reinterpret_cast<T*>((start + kLine - 1) / kLine * kLine);
  }
  Scratch(const Scratch&) = delete;
  operator T*() const { return data_; }

 private:
  static constexpr size_t kLine = 64;
  std::vector<T> storage_;
  T* data_;
};

struct Tile {
  int64_t image, first_channel, channels, pixels;
  bool channels_last;

  // Where channel `channel` of this image starts in a map of `total` channels.
  int64_t start(int64_t channel, int64_t total) const {
    return image * total * pixels + (channels_last ? channel : channel * pixels);
  }

  // Calls visit(place in the tile, pixel offset, lane) for each element. In a map of `total`
  // channels the element lies `offset + lane` beyond the start of the tile's first channel.
  template <class Visit>
  IVYOLO_INLINE void for_each(int64_t total, const Visit& visit) const {
    const int64_t count = pixels, lanes = channels;
    if (!channels_last) {
      IVYOLO_FOR_LANES(i, count) visit(i, i, int64_t{0});
    } else if (lanes == kLanes) {
      for (int64_t i = 0; i < count; ++i) {
        IVYOLO_FOR_LANES(lane, int64_t{kLanes}) visit(i * kLanes + lane, i * total, lane);
      }
    } else {
      for (int64_t i = 0; i < count; ++i) {
        IVYOLO_FOR_LANES(lane, lanes & (kLanes - 1)) visit(i * kLanes + lane, i * total, lane);
      }
    }
  }
};

// Cuts a batch of maps into tiles.
struct Tiling {
  int64_t batch, channels, pixels;
  bool channels_last;

  int64_t lanes() const { return channels_last ? kLanes : 1; }
  int64_t per_image() const { return ceil_div(channels, lanes()); }
  int64_t count() const { return pixels ? batch * per_image() : 0; }
  int64_t elements() const { return batch * channels * pixels; }

  Tile operator[](int64_t index) const {
    const int64_t first = index % per_image() * lanes();
    return {index / per_image(), first, at_most(lanes(), channels - first), pixels, channels_last};
  }
};

}  // namespace ivyolo::cpu
