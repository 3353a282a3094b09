// The convolution block for AVX-512.
#ifdef __x86_64__
// clang-format off: the order matters
#include "cpu/layers/conv_block/bands.h"
#include "cpu/plan/simd_avx512.h"
#include "cpu/layers/conv_block/kernels.h"
// clang-format on

const ivyolo::cpu::ConvBlockKernels ivyolo::cpu::kAvx512ConvBlock{plan::forward, plan::backward};

IVYOLO_END_TARGET
#endif
