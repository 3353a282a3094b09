// The plan's kernels for AVX2.
#ifdef __x86_64__
#include "cpu/plan/simd_avx2.h"

namespace ivyolo::cpu::plan {
namespace {

// clang-format off: the order matters
#include "cpu/plan/tiles.h"
#include "cpu/plan/steps.h"
// clang-format on

}  // namespace

const Kernels kAvx2Kernels{kPixels, Simd::kTileGroups, filter, input_row, next_above};

}  // namespace ivyolo::cpu::plan

IVYOLO_END_TARGET
#endif
