// The whole Bi-Fusion layer, for float32, float16 and bfloat16 maps. The rules of cpu/kernels.h
// hold.
#pragma once

#include <cstdint>

#include "dtype.h"

namespace ivyolo::cpu {

// The three Convs are stacked as 2C output channels: C top-down, C / 2 visible, the rest infrared.
struct BiFusionParameters {
  int64_t channels;           // C
  const float* weights;       // [2], of the blends
  const float* conv_weights;  // [2C, C]
  const float* norm_scale;    // [2C]
  const float* norm_bias;     // [2C]
  double eps, norm_eps;
};

struct BiFusionInputs {
  Dtype dtype;
  bool channels_last;
  int64_t batch, pixels;
  void* visible;
  void* infrared;
};

struct BiFusionGradients {
  void* visible;
  void* infrared;
  float* weights;
  float* conv_weights;
  float* norm_scale;
  float* norm_bias;
};

// `statistics` [2, 2C] are the batch norms' means and biased variances. bi_fusion is given them.
void bi_fusion(int threads, const BiFusionParameters& parameters, const BiFusionInputs& inputs,
               const float* statistics, void* out);

// This measures `statistics` on the batch. It also fills `convolved` [2, batch, pixels, C] with the
// results of the top-down convolution and of the cameras' two, for the backward pass.
void bi_fusion_train(int threads, const BiFusionParameters& parameters,
                     const BiFusionInputs& inputs, float* statistics, void* convolved, void* out);

// `workspace` has the size of one map.
void bi_fusion_backward(int threads, const BiFusionParameters& parameters,
                        const BiFusionInputs& inputs, const float* statistics, void* convolved,
                        void* grad, void* workspace, const BiFusionGradients& gradients);

}  // namespace ivyolo::cpu
