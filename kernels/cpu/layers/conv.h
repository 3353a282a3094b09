// One convolution on torch's tensors, computed by the plan's kernels.
#pragma once

#include <cstdint>
#include <optional>
#include <tuple>
#include <vector>

#include "cpu/plan/plan.h"

namespace ivyolo::cpu {

// A batch of channels-last maps: its address, its channels, the elements from one pixel to the
// next, and 1 if it is half the size and is to be upsampled.
using Map = std::tuple<std::uintptr_t, int64_t, int64_t, int>;

// out = silu(conv(the maps joined) * scales + biases) + residual, with padding kernel_size / 2.
// The weights, scales and biases are laid out as for plan::Filter. `out` is dense.
void conv_silu(int threads, plan::Element element, const std::vector<Map>& maps,
               std::uintptr_t weights, std::uintptr_t scales, std::uintptr_t biases,
               const std::optional<Map>& residual, const Map& out, int64_t batch, int64_t height,
               int64_t width, int kernel_size, int stride);

}  // namespace ivyolo::cpu
