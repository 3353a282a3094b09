// A pixel tile holds all the channels of a few pixels as float, one pixel to a row, in the cache.
// Each row is padded with zeros to whole vectors. A 1x1 convolution of it is a matrix product.
#pragma once

#include "cpu/loops.h"

namespace ivyolo::cpu {

constexpr int64_t kTilePixels = 48;

inline int64_t padded(int64_t channels) { return ceil_div(channels, kLanes) * kLanes; }

// The pixels of one tile.
struct PixelSpan {
  int64_t image, first, count;
};

// Some of the channels of a dense batch of float32, float16 or bfloat16 maps.
struct MapView {
  void* data;
  Dtype dtype;
  bool channels_last;
  int64_t pixels, total_channels, first_channel, channels;

  MapView slice(int64_t first, int64_t count) const {
    return {data, dtype, channels_last, pixels, total_channels, first, count};
  }

  // Both also prefetch the pixels that follow `span`.
  void load(const PixelSpan& span, float* tile) const;
  void store(const PixelSpan& span, const float* tile) const;
};

}  // namespace ivyolo::cpu
