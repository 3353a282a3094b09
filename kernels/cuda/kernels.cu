#include "cuda/kernels.h"

#include "cuda/assign.cuh"
#include "cuda/iou.cuh"
#include "cuda/nms.cuh"

namespace ivyolo::cuda {

__global__ void probe_kernel() {}

void probe(void* stream) { launch(probe_kernel, 1, 1, stream); }

void box_iou(void* stream, Dtype dtype, const void* boxes1, const void* boxes2, void* out,
             int64_t batch, int64_t rows, int64_t columns) {
  const int64_t row_tiles = ceil_div(rows, kWarp), column_tiles = ceil_div(columns, kIouThreads);
  with_box_type(dtype, [&](auto type) {
    launch(iou_matrix_kernel<decltype(type)>, batch * row_tiles * column_tiles, kIouThreads, stream,
           boxes1, boxes2, out, rows, columns, row_tiles, column_tiles);
  });
}

void paired_box_iou(void* stream, Dtype dtype, const void* boxes1, const void* boxes2, void* out,
                    int64_t count) {
  with_box_type(dtype, [&](auto type) {
    launch(paired_iou_kernel<decltype(type)>, ceil_div(count, kIouThreads), kIouThreads, stream,
           boxes1, boxes2, out, count);
  });
}

void paired_box_iou_backward(void* stream, Dtype dtype, const void* grad, const void* boxes1,
                             const void* boxes2, void* grad1, void* grad2, int64_t count) {
  with_box_type(dtype, [&](auto type) {
    launch(paired_iou_backward_kernel<decltype(type)>, ceil_div(count, kIouThreads), kIouThreads,
           stream, grad, boxes1, boxes2, grad1, grad2, count);
  });
}

int64_t nms_workspace_bytes(Dtype dtype, int64_t batch, int64_t count) {
  int64_t candidate = 0;
  with_box_type(dtype, [&](auto type) { candidate = sizeof(Candidate<decltype(type)>); });
  return batch * (count * candidate + int64_t(sizeof(int64_t)));
}

void nms(void* stream, Dtype dtype, const void* boxes, const int64_t* order,
         const int64_t* candidates, const int64_t* labels, void* workspace, int64_t* kept,
         int64_t* counts, int64_t batch, int64_t count, int64_t limit, double iou_threshold) {
  with_box_type(dtype, [&](auto type) {
    using T = decltype(type);
    auto* ranked = static_cast<Candidate<T>*>(workspace);
    auto* span_survivors = reinterpret_cast<int64_t*>(ranked + batch * count);
    const Nms<T> state{ranked, span_survivors, order, candidates,      kept,
                       counts, count,          limit, T(iou_threshold)};
    const int64_t blocks = at_least(ceil_div(at_least(count, limit), kChunk), int64_t{1});
    launch(nms_gather_kernel<T>, batch * blocks, kChunk, stream, state, boxes, labels, blocks);
    for (int64_t span = 0; span < count; span += kSpan) {
      launch(nms_settle_kernel<T>, batch, kChunk, stream, state, span);
      const int64_t later = ceil_div(at_least(count - span - kSpan, int64_t{0}), kChunk);
      launch(nms_strike_kernel<T>, batch * later, kChunk, stream, state, span, later);
    }
  });
}

void pick_anchors(void* stream, Dtype, const float* scores, const float* boxes,
                  const float* targets, const int64_t* labels, int64_t* anchors, float* ious,
                  float* alignments, int32_t* ignored, int64_t batch, int64_t anchor_count,
                  int64_t classes, int64_t target_count, int top_k, int height, int width,
                  int first_stride, int levels, float min_side) {
  launch(pick_anchors_kernel, ceil_div(batch * target_count * kWarp, kPickThreads), kPickThreads,
         stream, scores, boxes, targets, labels, anchors, ious, alignments, ignored, batch,
         anchor_count, classes, target_count, top_k,
         AnchorGrid{height, width, first_stride, levels}, min_side);
}

}  // namespace ivyolo::cuda
