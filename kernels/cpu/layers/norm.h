// Batch norm in training mode with its SiLU. The rules of cpu/kernels.h hold here too.
#pragma once

#include <cstdint>

#include "dtype.h"

namespace ivyolo::cpu {

// What a batch norm keeps from batch to batch. The pointers are null if it keeps nothing.
struct RunningStatistics {
  void* mean;
  void* variance;
  int64_t* batches;
  double momentum;

  // Takes in the `statistics` [2, channels] of a batch of `rows`.
  template <class T>
  void update(const T* statistics, int64_t rows, int64_t channels) const {
    if (!mean) return;
    T *means = static_cast<T*>(mean), *variances = static_cast<T*>(variance);
    const double unbiasing = double(rows) / (rows > 1 ? rows - 1 : 1);
    for (int64_t c = 0; c < channels; ++c) {
      means[c] += T(momentum * (statistics[c] - means[c]));
      variances[c] += T(momentum * (statistics[channels + c] * unbiasing - variances[c]));
    }
    *batches += 1;
  }
};

// `x` and `out` are [rows, channels]. `statistics` is [2, channels], and gets the batch's mean and
// biased variance. `running` moves towards the mean and the unbiased variance, and counts up.
void batch_norm_silu(int threads, Dtype dtype, const void* x, const void* weight, const void* bias,
                     RunningStatistics running, void* out, void* statistics, int64_t rows,
                     int64_t channels, double eps);

// The rows of `grad` lie `grad_row_stride` elements apart.
void batch_norm_silu_backward(int threads, Dtype dtype, const void* grad, const void* x,
                              const void* weight, const void* bias, const void* statistics,
                              void* grad_x, void* grad_weight, void* grad_bias, int64_t rows,
                              int64_t channels, int64_t grad_row_stride, double eps);

}  // namespace ivyolo::cpu
