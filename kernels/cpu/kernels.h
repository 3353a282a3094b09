// The CPU kernels. Callers check every argument and allocate every output; arrays are dense.
// Weights and their gradients are double for double data, and float otherwise.
#pragma once

#include <cstdint>
#include <vector>

#include "assignment.h"
#include "dtype.h"

namespace ivyolo::cpu {

using Addresses = std::vector<std::uintptr_t>;

enum class Isa { kBaseline = 0, kAvx2 = 1, kAvx512 = 2 };

// From now on use the widest instructions that the processor has, up to `limit`.
void limit_isa(Isa limit);

void weighted_fusion(int threads, Dtype dtype, Addresses inputs, const void* weights, void* out,
                     int64_t size, double eps);
void weighted_fusion_backward(int threads, Dtype dtype, const void* grad, Addresses inputs,
                              const void* weights, Addresses grad_inputs, void* grad_weights,
                              int64_t size, double eps);

// Inputs are (visible, infrared, top-down); outputs and their gradients are (visible, infrared).
void cross_fusion(int threads, Dtype dtype, Addresses inputs, const void* weights, Addresses outs,
                  int64_t size, double eps);
void cross_fusion_backward(int threads, Dtype dtype, Addresses grads, Addresses inputs,
                           const void* weights, Addresses grad_inputs, void* grad_weights,
                           int64_t size, double eps);

// The sizes are those of x; `out` and `grad` have four times its channels.
void pyramid_max_pool(int threads, Dtype dtype, const void* x, void* out, int64_t batch,
                      int64_t channels, int64_t height, int64_t width, bool channels_last,
                      int radius);
void pyramid_max_pool_backward(int threads, Dtype dtype, const void* grad, const void* out,
                               void* grad_x, int64_t batch, int64_t channels, int64_t height,
                               int64_t width, bool channels_last, int radius);

// `parameters` are the channel weight and bias, then the spatial ones, each of length `k`.
// `plane_grads` is [batch, channels, 2]: each plane's term in its weight's and bias's gradient.
void shuffle_attention(int threads, Dtype dtype, const void* x, Addresses parameters, void* out,
                       int64_t batch, int64_t channels, int64_t pixels, bool channels_last,
                       int64_t k, double eps);
void shuffle_attention_backward(int threads, Dtype dtype, const void* grad, const void* x,
                                Addresses parameters, void* grad_x, void* plane_grads,
                                int64_t batch, int64_t channels, int64_t pixels, bool channels_last,
                                int64_t k, double eps);

void box_iou(int threads, Dtype dtype, const void* boxes1, const void* boxes2, void* out,
             int64_t batch, int64_t rows, int64_t columns);
void paired_box_iou(int threads, Dtype dtype, const void* boxes1, const void* boxes2, void* out,
                    int64_t count);
void paired_box_iou_backward(int threads, Dtype dtype, const void* grad, const void* boxes1,
                             const void* boxes2, void* grad1, void* grad2, int64_t count);

// Fills `kept` [batch, limit], padded with -1, and `counts` [batch]. `labels` may be null. Boxes
// whose score is not above `score_threshold` are left out; if that is NaN, none is.
void nms(int threads, Dtype dtype, const void* boxes, Dtype score_dtype, const void* scores,
         const int64_t* labels, int64_t* kept, int64_t* counts, int64_t batch, int64_t count,
         int64_t limit, double iou_threshold, double score_threshold);

void pick_anchors(int threads, const PickArguments& arguments);

}  // namespace ivyolo::cpu
