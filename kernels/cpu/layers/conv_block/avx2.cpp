// The convolution block for AVX2.
#ifdef __x86_64__
// clang-format off: the order matters
#include "cpu/layers/conv_block/bands.h"
#include "cpu/plan/simd_avx2.h"
#include "cpu/layers/conv_block/kernels.h"
// clang-format on

const ivyolo::cpu::ConvBlockKernels ivyolo::cpu::kAvx2ConvBlock{plan::forward, plan::backward};

IVYOLO_END_TARGET
#endif
