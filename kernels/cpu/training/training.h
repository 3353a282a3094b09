// The parts of a training step that lie outside the network. The rules of cpu/kernels.h hold here
// too. Each function's reference in ivyolo/ops/ states what it computes.
#pragma once

#include <cstdint>
#include <vector>

#include "dtype.h"

namespace ivyolo::cpu {

struct Mosaics {
  const uint8_t* atlas;    // [channels, count, height, width], with at most four channels
  const float* colours;    // [count, channels, channels + 1]
  const float* warps;      // [count, 2, 3]
  const float* quadrants;  // [count, 4, 3]
  int64_t channels, count, height, width;
};

// `out` is [count, channels, height, width].
void render_mosaics(int threads, const Mosaics& mosaics, float* out, int64_t height, int64_t width);

// `logits` is [rows, row_length], and each row starts with 4 * bins of them. `out` is [rows, 4].
void mean_bins(int threads, Dtype dtype, const void* logits, float* out, int64_t rows,
               int64_t row_length, int64_t bins);

struct NewtonSchulz {
  float a, b, c;
  int steps;
  bool bfloat16;  // whether the factors of products may be rounded to it
};

// `flat` holds matrices of `rows` by `columns`, one after another. Each is replaced by its
// orthogonalised form times its entry of `scales`.
void orthogonalise(int threads, float* flat, const std::vector<int64_t>& rows,
                   const std::vector<int64_t>& columns, const std::vector<float>& scales,
                   NewtonSchulz iteration);

}  // namespace ivyolo::cpu
