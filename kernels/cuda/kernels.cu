#include "cuda/kernels.h"

#include "cuda/assign.cuh"
#include "cuda/iou.cuh"
#include "cuda/nms.cuh"

namespace ivyolo::cuda {

__global__ void probe_kernel() {}

void probe(Stream stream) { launch(probe_kernel, 1, 1, stream); }

void box_iou(Stream stream, Dtype dtype, const void* boxes1, const void* boxes2, void* out,
             int64_t batch, int64_t rows, int64_t columns) {
  const int64_t row_tiles = ceil_div(rows, kWarp), column_tiles = ceil_div(columns, kIouThreads);
  with_box_type(dtype, [&](auto type) {
    launch(iou_matrix_kernel<decltype(type)>, batch * row_tiles * column_tiles, kIouThreads, stream,
           boxes1, boxes2, out, rows, columns, row_tiles, column_tiles);
  });
}

void paired_box_iou(Stream stream, Dtype dtype, const void* boxes1, const void* boxes2, void* out,
                    int64_t count) {
  with_box_type(dtype, [&](auto type) {
    launch(paired_iou_kernel<decltype(type)>, ceil_div(count, kIouThreads), kIouThreads, stream,
           boxes1, boxes2, out, count);
  });
}

void paired_box_iou_backward(Stream stream, Dtype dtype, const void* grad, const void* boxes1,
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

void nms(Stream stream, Dtype dtype, const void* boxes, const int64_t* order,
         const int64_t* candidate_counts, const int64_t* labels, void* workspace, int64_t* kept,
         int64_t* counts, int64_t batch, int64_t count, int64_t limit, double iou_threshold) {
  with_box_type(dtype, [&](auto type) {
    using T = decltype(type);
    auto* ranked = static_cast<Candidate<T>*>(workspace);
    auto* span_survivors = reinterpret_cast<int64_t*>(ranked + batch * count);
    const Nms<T> state{ranked, span_survivors, order, candidate_counts, kept,
                       counts, count,          limit, T(iou_threshold)};
    const int64_t blocks = at_least(ceil_div(at_least(count, limit), kChunk), int64_t{1});
    launch(nms_gather_kernel<T>, batch * blocks, kChunk, stream, state, boxes, labels, blocks);
    for (int64_t span = 0; span < count; span += kSpan) {
      launch(nms_span_kernel<T>, batch, kChunk, stream, state, span);
      const int64_t later = ceil_div(at_least(count - span - kSpan, int64_t{0}), kChunk);
      launch(nms_suppress_later_kernel<T>, batch * later, kChunk, stream, state, span, later);
    }
  });
}

void pick_anchors(Stream stream, const PickArguments& arguments) {
  const int64_t warps = arguments.batch * arguments.target_count;
  launch(pick_anchors_kernel, ceil_div(warps * kWarp, kPickThreads), kPickThreads, stream,
         arguments);
}

}  // namespace ivyolo::cuda
