// Batch norm in training mode with its SiLU. The rules of cpu/kernels.h hold here too.
#pragma once

#include <cstdint>

#include "dtype.h"

namespace ivyolo::cpu {

// `x` is [rows, channels]. `statistics` is [2, channels], the mean and the biased variance, and
// `grad_parameters` likewise, for the weight and the bias. Rows of `grad` lie `grad_pitch` apart.
void batch_norm_silu(int threads, Dtype dtype, const void* x, const void* weight, const void* bias,
                     void* out, void* statistics, int64_t rows, int64_t channels, double eps);
void batch_norm_silu_backward(int threads, Dtype dtype, const void* grad, const void* x,
                              const void* weight, const void* bias, const void* statistics,
                              void* grad_x, void* grad_parameters, int64_t rows, int64_t channels,
                              int64_t grad_pitch, double eps);

}  // namespace ivyolo::cpu
