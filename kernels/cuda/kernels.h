// The CUDA kernels. Callers check every argument, allocate every output and select the device.
// Nothing here allocates or waits, so any call can be captured in a graph. A failed launch throws.
#pragma once

#include <cstdint>

#include "assignment.h"
#include "dtype.h"

namespace ivyolo::cuda {

using Stream = std::uintptr_t;  // a cudaStream_t

// Launches a kernel that does nothing, to learn whether the driver can run this build.
void probe(Stream stream);

void box_iou(Stream stream, Dtype dtype, const void* boxes1, const void* boxes2, void* out,
             int64_t batch, int64_t rows, int64_t columns);
void paired_box_iou(Stream stream, Dtype dtype, const void* boxes1, const void* boxes2, void* out,
                    int64_t count);
void paired_box_iou_backward(Stream stream, Dtype dtype, const void* grad, const void* boxes1,
                             const void* boxes2, void* grad1, void* grad2, int64_t count);

int64_t nms_workspace_bytes(Dtype dtype, int64_t batch, int64_t count);

// `order` [batch, count] lists each image's boxes best first. The first `candidate_counts` [batch]
// of them take part, or all if that is null. Fills `kept` [batch, limit], padded with -1, and
// `counts`. `labels` may be null.
void nms(Stream stream, Dtype dtype, const void* boxes, const int64_t* order,
         const int64_t* candidate_counts, const int64_t* labels, void* workspace, int64_t* kept,
         int64_t* counts, int64_t batch, int64_t count, int64_t limit, double iou_threshold);

void pick_anchors(Stream stream, const PickArguments& arguments);

}  // namespace ivyolo::cuda
