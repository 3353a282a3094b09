// A convolution block works on one band at a time: a few rows of an image, which fit the L2 cache.
// Each thread has a fixed part of the bands and sums of its own, so no result depends on timing.
#pragma once

#include <cmath>
#include <memory>
#include <numeric>
#include <utility>

#include "cpu/layers/conv_block/conv_block.h"
#include "cpu/loops.h"

namespace ivyolo::cpu {

// Uninitialised memory on a cache-line boundary. A vector may be read from its last element.
template <class T>
class Buffer {
 public:
  explicit Buffer(int64_t size) : storage_(new char[size * sizeof(T) + 3 * kLine]) {}
  operator T*() const {
    return reinterpret_cast<T*>((uintptr_t(storage_.get()) + kLine - 1) / kLine * kLine);
  }

 private:
  static constexpr size_t kLine = 64;
  std::unique_ptr<char[]> storage_;
};

// A block with the sizes that follow from it.
struct ConvShape : ConvBlock {
  int64_t inputs = 0, outputs, groups, out_height, out_width, count;
  int padding;
  bool by_row_pairs;  // see row_pairs.h

  explicit ConvShape(const ConvBlock& block)
      : ConvBlock(block),
        outputs(convolved.channels),
        groups(ceil_div(outputs, plan::kGroup)),
        out_height(ceil_div(height, stride)),
        out_width(ceil_div(width, stride)),
        count(batch * out_height * out_width),
        padding(kernel_size / 2) {
    for (const Maps& source : sources) inputs += source.channels;
    const bool is_wide = at_most(inputs, outputs) >= plan::kGroup;  // or its sums cost too much
    by_row_pairs = kernel_size == 3 && stride == 1 && !depthwise && is_wide;
  }

  int64_t weights_per_output() const {
    return kernel_size * kernel_size * (depthwise ? 1 : inputs);
  }
  // What a band keeps in the cache for each of its rows.
  int64_t elements_per_row() const {
    return rows_at_once() * (stride * width * inputs + out_width * outputs);
  }
  int rows_at_once() const { return by_row_pairs ? 2 : 1; }
  // The padded rows of the sources that `rows` rows of the output read.
  int64_t rows_read(int64_t rows) const { return (rows - 1) * stride + kernel_size; }
};

// Rows [top, top + rows) of the output, in `images` images from `image` on.
struct Band {
  int64_t image, images, top, rows;

  int64_t even_rows() const { return rows + rows % 2; }  // only an image's last band can be odd
};

class Bands {
 public:
  int64_t rows;  // of the tallest band. It is even, so that no band splits an upsampled pixel
  int64_t parts;

  Bands(int threads, const ConvShape& shape, int64_t images, int64_t most_rows)
      : threads_(threads),
        batch_(shape.batch),
        height_(shape.out_height),
        images_(images),
        work_(shape.count * (shape.inputs + shape.outputs)) {
    const int64_t stacks = ceil_div(batch_, images);
    const int64_t wanted =
        at_least(ceil_div(height_, at_least<int64_t>(most_rows, 1)), ceil_div(threads, stacks));
    rows = 2 * ceil_div(height_, 2 * wanted);
    per_stack_ = ceil_div(height_, rows);
    count_ = stacks * per_stack_;
    parts = at_most<int64_t>(threads, count_);
  }

  Band operator[](int64_t index) const {
    const int64_t image = index / per_stack_ * images_, top = index % per_stack_ * rows;
    return {image, at_most(images_, batch_ - image), top, at_most(rows, height_ - top)};
  }

  // Calls body(part, its first band, the band after its last) for each part, side by side.
  template <class Body>
  void in_parts(const Body& body) const {
    parallel_for(threads_, parts, work_, [&](int64_t begin, int64_t end) {
      for (int64_t part = begin; part < end; ++part) {
        body(part, count_ * part / parts, count_ * (part + 1) / parts);
      }
    });
  }

 private:
  int threads_;
  int64_t batch_, height_, images_, work_, per_stack_, count_;
};

// Brings the next band into the cache little by little, while the products of this one keep the
// processor busy.
class Prefetcher {
 public:
  // Forgets what is left. What is added next is spread over `work` multiply-add instructions.
  void restart(int64_t work) {
    ranges_.clear();
    work_ = at_least<int64_t>(work, 1);
    bytes_ = 0, next_range_ = 0, next_ = end_ = nullptr;
  }

  // Rows [top, bottom) of an image of `height` by `width` pixels, as far as they lie inside it.
  void add(const Maps& maps, int64_t image, int64_t top, int64_t bottom, int64_t height,
           int64_t width) {
    const int shift = maps.upsampled;
    top = at_least<int64_t>(top, 0) >> shift, bottom = (at_most(bottom, height) + shift) >> shift;
    if (!maps.data || top >= bottom) return;
    width >>= shift;
    ranges_.push_back({maps.at(image, top * width), maps.at(image, bottom * width)});
    bytes_ += ranges_.back().second - ranges_.back().first;
  }

  // The cache lines that are due for each `work` multiply-add instructions.
  int64_t lines_for(int64_t work) const { return ceil_div(bytes_ / kLine * work, work_); }

  IVYOLO_INLINE void fetch(int64_t lines) {
    if (next_ >= end_) {
      if (next_range_ == ranges_.size()) return;
      next_ = ranges_[next_range_].first, end_ = ranges_[next_range_].second;
      ++next_range_;
    }
    const char *line = next_, *stop = line + at_most<int64_t>(lines * kLine, end_ - line);
    for (; line < stop; line += kLine) __builtin_prefetch(line, 0, 2);
    next_ = line;
  }

 private:
  static constexpr int64_t kLine = 64;
  std::vector<std::pair<const char*, const char*>> ranges_;
  size_t next_range_ = 0;
  const char *next_ = nullptr, *end_ = nullptr;
  int64_t work_ = 1, bytes_ = 0;
};

}  // namespace ivyolo::cpu
