#include "cpu/layers/conv_block/conv_block.h"

#include <stdexcept>

#include "cpu/loops.h"

namespace ivyolo::cpu {
namespace {

const ConvBlockKernels& kernels() {
#ifdef __x86_64__
  return active_isa == Isa::kAvx512 ? kAvx512ConvBlock : kAvx2ConvBlock;
#else
  throw std::logic_error("this processor has no convolution kernel");
#endif
}

}  // namespace

void conv_block(int threads, const ConvBlock& block, const Maps& residual,
                const RunningStatistics& running, const Maps& out) {
  kernels().forward(threads, block, residual, running, out);
}

void conv_block_backward(int threads, const ConvBlock& block, const Maps& grad,
                         const ConvBlockGradients& gradients) {
  kernels().backward(threads, block, grad, gradients);
}

}  // namespace ivyolo::cpu
