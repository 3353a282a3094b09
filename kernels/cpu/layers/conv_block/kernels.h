// The parts of the convolution block that are compiled for each instruction set. The including file
// has defined `Simd`.
#pragma once

namespace ivyolo::cpu::plan {
namespace {

// clang-format off: the order matters
#include "cpu/plan/tiles.h"
#include "cpu/layers/conv_block/staging.h"
#include "cpu/layers/conv_block/row_pairs.h"
#include "cpu/layers/conv_block/products.h"
#include "cpu/layers/conv_block/silu_slope.h"
#include "cpu/layers/conv_block/batch_norm.h"
#include "cpu/layers/conv_block/forward.h"
#include "cpu/layers/conv_block/source_gradient.h"
#include "cpu/layers/conv_block/weight_gradient.h"
#include "cpu/layers/conv_block/backward.h"
// clang-format on

}  // namespace
}  // namespace ivyolo::cpu::plan
