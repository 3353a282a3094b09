// A convolution block in training, with all its gradients:
//
//   y = conv(the sources joined)                           padded by kernel_size / 2
//   z = (y - mean) / sqrt(variance + eps) * scale + bias   with the batch's own statistics
//   out = activation(z) + residual
//
// Without a `scale` there is no batch norm, no activation and no residual: out = y + bias.
// The products are the plan's tiles, so plan::supports says where this runs. Results depend on the
// number of threads, and on nothing else. The rules of cpu/kernels.h hold here too.
#pragma once

#include "cpu/layers/norm.h"
#include "cpu/plan/plan.h"

namespace ivyolo::cpu {

// A batch of channels-last maps, or some of their channels. The strides are in bytes.
struct Maps {
  char* data = nullptr;
  int64_t channels = 0, pixel_stride = 0, image_stride = 0;
  bool upsampled = false;  // it is read at twice its size, by nearest neighbour

  char* at(int64_t image, int64_t pixel) const {
    return data + image * image_stride + pixel * pixel_stride;
  }
};

struct ConvBlock {
  plan::Element element;
  std::vector<Maps> sources;
  int64_t batch, height, width;  // of the sources, after upsampling
  int kernel_size, stride;
  bool depthwise;
  const float* weights;  // [outputs, ky, kx, inputs], where inputs is 1 if depthwise
  const float *scale, *bias;
  double eps;
  plan::Activation activation;
  Maps convolved;     // y. The forward pass writes it and `statistics`, and the backward reads them
  float* statistics;  // [2, outputs]: the batch's mean and biased variance
};

// Each is shaped like what it is the gradient of. A source's and the weights' may be null.
struct ConvBlockGradients {
  std::vector<Maps> sources;
  float *weights, *scale, *bias;
};

// `residual` may be null. Without a batch norm the result is `convolved`, and `out` is unused.
void conv_block(int threads, const ConvBlock& block, const Maps& residual,
                const RunningStatistics& running, const Maps& out);

void conv_block_backward(int threads, const ConvBlock& block, const Maps& grad,
                         const ConvBlockGradients& gradients);

// The two functions above, for one instruction set.
struct ConvBlockKernels {
  decltype(conv_block)* forward;
  decltype(conv_block_backward)* backward;
};

extern const ConvBlockKernels kAvx2ConvBlock, kAvx512ConvBlock;

}  // namespace ivyolo::cpu
