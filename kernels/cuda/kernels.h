// The CUDA kernels. Callers check every argument, allocate every output and select the device.
// Nothing here allocates or waits, so any call can be captured in a graph. A failed launch throws.
#pragma once

#include <cstdint>

#include "dtype.h"

namespace ivyolo::cuda {

// Launches a kernel that does nothing, to learn whether the driver can run this build.
void probe(void* stream);

void box_iou(void* stream, Dtype dtype, const void* boxes1, const void* boxes2, void* out,
             int64_t batch, int64_t rows, int64_t columns);
void paired_box_iou(void* stream, Dtype dtype, const void* boxes1, const void* boxes2, void* out,
                    int64_t count);
void paired_box_iou_backward(void* stream, Dtype dtype, const void* grad, const void* boxes1,
                             const void* boxes2, void* grad1, void* grad2, int64_t count);

int64_t nms_workspace_bytes(Dtype dtype, int64_t batch, int64_t count);

// `order` [batch, count] lists each image's boxes best first, and its first `candidates` [batch]
// take part. Fills `kept` [batch, limit], padded with -1, and `counts`. `labels` may be null, and
// so may `candidates`, for all.
void nms(void* stream, Dtype dtype, const void* boxes, const int64_t* order,
         const int64_t* candidates, const int64_t* labels, void* workspace, int64_t* kept,
         int64_t* counts, int64_t batch, int64_t count, int64_t limit, double iou_threshold);

// As in cpu/kernels.h.
void pick_anchors(void* stream, Dtype, const float* scores, const float* boxes,
                  const float* targets, const int64_t* labels, int64_t* anchors, float* ious,
                  float* alignments, int32_t* ignored, int64_t batch, int64_t anchor_count,
                  int64_t classes, int64_t target_count, int top_k, int height, int width,
                  int first_stride, int levels, float min_side);

}  // namespace ivyolo::cuda
