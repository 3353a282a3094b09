// IoU = intersection / (area1 + area2 - intersection): the matrix, and pairs with their gradient.
#pragma once

#include "cuda/launch.cuh"
#include "geometry/iou_gradient.h"

namespace ivyolo::cuda {

constexpr int kIouThreads = 128;

// A block fills kWarp rows of kIouThreads columns. A thread first marks the rows near its column,
// so in a sparse scene a warp computes as many IoUs as its busiest thread has, not one per row.
template <class T>
__global__ void __launch_bounds__(kIouThreads)
    iou_matrix_kernel(const T* __restrict__ boxes1, const T* __restrict__ boxes2,
                      T* __restrict__ out, int64_t rows, int64_t columns, uint32_t row_tiles,
                      uint32_t column_tiles) {
  __shared__ Box<T> row_boxes[kWarp];
  const int64_t image = blockIdx.x / column_tiles / row_tiles;
  const int64_t first_row = int64_t(blockIdx.x / column_tiles % row_tiles) * kWarp;
  const int64_t column = int64_t(blockIdx.x % column_tiles) * kIouThreads + threadIdx.x;
  const int height = int(at_most<int64_t>(kWarp, rows - first_row));
  if (int(threadIdx.x) < height) {
    const int64_t row = image * rows + first_row + threadIdx.x;
    row_boxes[threadIdx.x] = read_box<T>(boxes1 + row * kBoxFields);
  }
  __syncthreads();
  if (column >= columns) return;

  const Box<T> box = read_box<T>(boxes2 + (image * columns + column) * kBoxFields);
  T* results = out + (image * rows + first_row) * columns + column;
  uint32_t near = 0;
  for (int row = 0; row < height; ++row) {
    if (may_overlap(row_boxes[row], box)) {
      near |= 1u << row;
    } else {
      results[row * columns] = 0;
    }
  }
  while (near) {
    const int row = pop_bit(near);
    results[row * columns] = iou(row_boxes[row], box);
  }
}

template <class T>
__global__ void __launch_bounds__(kIouThreads)
    paired_iou_kernel(const T* __restrict__ boxes1, const T* __restrict__ boxes2,
                      T* __restrict__ out, int64_t count) {
  const int64_t i = thread_index();
  if (i >= count) return;
  out[i] = iou(read_box<T>(boxes1 + i * kBoxFields), read_box<T>(boxes2 + i * kBoxFields));
}

template <class T>
__global__ void __launch_bounds__(kIouThreads)
    paired_iou_backward_kernel(const T* __restrict__ grad, const T* __restrict__ boxes1,
                               const T* __restrict__ boxes2, T* __restrict__ grad1,
                               T* __restrict__ grad2, int64_t count) {
  const int64_t i = thread_index(), offset = i * kBoxFields;
  if (i >= count) return;
  const Box<double> a = read_box<double>(boxes1 + offset), b = read_box<double>(boxes2 + offset);
  const double value = iou(a, b);
  write_gradient(iou_gradient(b, a, value), grad[i], grad1 + offset, 1);
  write_gradient(iou_gradient(a, b, value), grad[i], grad2 + offset, 1);
}

}  // namespace ivyolo::cuda
