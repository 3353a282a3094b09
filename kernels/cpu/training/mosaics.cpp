// A row of an image is drawn in runs of pixels that show the same sample. Each pixel recolours its
// four neighbours in the atlas and blends them, so no recoloured atlas is ever stored.
#include <memory>

#include "cpu/loops.h"
#include "cpu/training/training.h"

namespace ivyolo::cpu {
namespace {

constexpr int kChannels = 4, kSpan = 128;  // the latter is the most pixels that are drawn at once

// Gives each pixel of the atlas a word, with a byte for each channel.
void interleave(int threads, const Mosaics& mosaics, uint32_t* words) {
  const int64_t area = mosaics.height * mosaics.width, plane = mosaics.count * area;
  parallel_for(threads, mosaics.count * mosaics.height, plane, [&](int64_t begin, int64_t end) {
    vectorised([&, width = mosaics.width] {
      for (int64_t row = begin; row < end; ++row) {
        uint32_t* to = words + row * width;
        IVYOLO_FOR_LANES(x, width) to[x] = 0;
        for (int c = 0; c < mosaics.channels; ++c) {
          const uint8_t* from = mosaics.atlas + c * plane + row * width;
          IVYOLO_FOR_LANES(x, width) to[x] |= uint32_t(from[x]) << 8 * c;
        }
      }
    });
  });
}

// Draws `count` pixels, which show the points (u, v) of one quadrant, into planes `plane` apart.
IVYOLO_INLINE void draw(const Mosaics& mosaics, const uint32_t* words, const float* quadrant,
                        const float* u, const float* v, int count, float* out, int64_t plane) {
  const int64_t sample = int64_t(clamp(quadrant[2], 0.f, float(mosaics.count - 1)));
  const int width = int(mosaics.width), height = int(mosaics.height);
  const float left = quadrant[0], top = quadrant[1];
  int32_t corners[kSpan];
  float right_shares[kSpan], lower_shares[kSpan];
  IVYOLO_FOR_LANES(i, count) {
    // Whatever lies outside a sample is read from its blank border, which is one pixel wide.
    const float x = clamp(u[i] - left + 0.5f, 0.f, float(width - 1));
    const float y = clamp(v[i] - top + 0.5f, 0.f, float(height - 1));
    const int column = at_most(int(x), width - 2), row = at_most(int(y), height - 2);
    corners[i] = row * width + column;
    right_shares[i] = x - column, lower_shares[i] = y - row;
  }
  uint32_t upper[2 * kSpan], lower[2 * kSpan];
  words += sample * height * width;
  for (int i = 0; i < count; ++i) {
    memcpy(upper + 2 * i, words + corners[i], 8);
    memcpy(lower + 2 * i, words + corners[i] + width, 8);
  }

  const int64_t channels = mosaics.channels;
  float gains[kChannels][kChannels] = {}, offsets[kChannels] = {};
  for (int c = 0; c < channels; ++c) {
    const float* colour = mosaics.colours + (sample * channels + c) * (channels + 1);
    for (int from = 0; from < channels; ++from) gains[c][from] = colour[from] / 255;
    offsets[c] = colour[channels];
  }
  float drawn[kChannels][kSpan];
  IVYOLO_FOR_LANES(i, count) {
#pragma GCC unroll 4
    for (int c = 0; c < kChannels; ++c) {
      const auto recoloured = [&](uint32_t word) {
        float level = offsets[c];
#pragma GCC unroll 4
        for (int from = 0; from < kChannels; ++from) {
          level += gains[c][from] * float(int32_t(word >> 8 * from & 255));
        }
        return at_most(1.f, at_least(0.f, level));  // NaN passes through
      };
      const auto blend = [](float a, float b, float share) { return a + (b - a) * share; };
      drawn[c][i] =
          blend(blend(recoloured(upper[2 * i]), recoloured(upper[2 * i + 1]), right_shares[i]),
                blend(recoloured(lower[2 * i]), recoloured(lower[2 * i + 1]), right_shares[i]),
                lower_shares[i]);
    }
  }
  for (int c = 0; c < channels; ++c)
    IVYOLO_FOR_LANES(i, count) out[c * plane + i] = drawn[c][i];
}

}  // namespace

void render_mosaics(int threads, const Mosaics& mosaics, float* out, int64_t height,
                    int64_t width) {
  const std::unique_ptr<uint32_t[]> words(
      new uint32_t[mosaics.count * mosaics.height * mosaics.width]);
  interleave(threads, mosaics, words.get());
  const int64_t rows = mosaics.count * height, plane = height * width;
  parallel_for(threads, rows, 16 * rows * width, [&](int64_t begin, int64_t end) {
    vectorised([&] {
      for (int64_t row = begin; row < end; ++row) {
        const int64_t image = row / height;
        const float *warp = mosaics.warps + 6 * image, y = row % height + 0.5f;
        const float u0 = warp[1] * y + warp[2], v0 = warp[4] * y + warp[5];
        float* pixels = out + image * mosaics.channels * plane + row % height * width;
        for (int first = 0; first < width; first += kSpan) {
          const int count = int(at_most<int64_t>(kSpan, width - first));
          float u[kSpan], v[kSpan];
          int quadrants[kSpan];
          IVYOLO_FOR_LANES(i, count) {
            const float x = first + i + 0.5f;
            u[i] = warp[0] * x + u0, v[i] = warp[3] * x + v0;
            quadrants[i] = (u[i] >= 0) + 2 * (v[i] >= 0);
          }
          for (int start = 0, run; start < count; start += run) {
            // A straight line never comes back to a quadrant, so its pixels there are one run.
            const int quadrant = quadrants[start];
            run = 0;
            for (int i = start; i < count; ++i) run += quadrants[i] == quadrant;
            draw(mosaics, words.get(), mosaics.quadrants + (4 * image + quadrant) * 3, u + start,
                 v + start, run, pixels + first + start, plane);
          }
        }
      }
    });
  });
}

}  // namespace ivyolo::cpu
