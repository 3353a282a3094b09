// IoU = intersection / (area1 + area2 - intersection): the matrix, and pairs with their gradient.
#include <algorithm>
#include <memory>

#include "cpu/boxes/box_block.h"
#include "geometry/iou_gradient.h"

namespace ivyolo::cpu {
namespace {

constexpr int64_t kPairCost = 16;  // in the units of parallel_for

// Gathers the scattered pairs of a sparse scene until they fill the lanes.
template <class T>
class PairQueue {
 public:
  IVYOLO_INLINE void push(const Box<T>& a, const Box<T>& b, T* destination) {
    a_.set(size_, a), b_.set(size_, b);
    destinations_[size_] = destination;
    if (++size_ == kLanes) flush();
  }

  void flush() {
    if (size_ == 0) return;
    T values[kLanes];
    iou_by_lane(a_, b_, values);
    for (int lane = 0; lane < size_; ++lane) *destinations_[lane] = values[lane];
    size_ = 0;
  }

 private:
  BoxBlock<T> a_{}, b_{};
  T* destinations_[kLanes];
  int size_ = 0;
};

// One block of rows against `columns` boxes. `out` has `row_stride` elements from row to row.
template <class T>
void fill_rows(const BoxBlock<T>& row_boxes, int64_t rows, const BoxBlock<T>* blocks,
               int64_t columns, T* out, int64_t row_stride, PairQueue<T>& queue) {
  constexpr int kWorthAllLanes = 4;
  vectorised([&] {
    for (int row = 0; row < rows; ++row) {
      const Box<T> box = row_boxes[row];
      std::fill_n(out + row * row_stride, columns, T(0));
      for (int64_t column = 0; column < columns; column += kLanes) {
        const BoxBlock<T>& block = blocks[column / kLanes];
        uint32_t near = lane_mask([&](int lane) { return may_overlap(box, block[lane]); });
        if (!near) continue;
        T* results = out + row * row_stride + column;
        if (__builtin_popcount(near) < kWorthAllLanes) {
          while (near) {
            const int lane = pop_lane(near);
            queue.push(box, block[lane], results + lane);
          }
        } else if (column + kLanes <= columns) {
          iou_with_block(box, block, results);
        } else {
          T values[kLanes];
          iou_with_block(box, block, values);
          std::copy_n(values, columns - column, results);
        }
      }
    }
  });
}

// A task is a block of rows against a panel of columns that fits the cache. Tasks that follow
// each other share their panel, so a thread seldom has to prepare a new one.
template <class T>
void matrix(int threads, const T* boxes1, const T* boxes2, T* out, int64_t batch, int64_t rows,
            int64_t columns) {
  constexpr int64_t kPanel = 2048;
  const int64_t row_blocks = ceil_div(rows, kLanes), panels = ceil_div(columns, kPanel);
  const int64_t tasks = batch * panels * row_blocks;
  parallel_for(threads, tasks, 2 * batch * rows * columns, [&](int64_t begin, int64_t end) {
    const std::unique_ptr<BoxBlock<T>[]> panel(
        new BoxBlock<T>[ceil_div(at_most(columns, kPanel), kLanes)]);
    PairQueue<T> queue;
    for (int64_t task = begin; task < end; ++task) {
      const int64_t image = task / row_blocks / panels, row = task % row_blocks * kLanes;
      const int64_t column = task / row_blocks % panels * kPanel;
      const int64_t width = at_most(kPanel, columns - column);
      if (task == begin || row == 0) {
        const T* source = boxes2 + (image * columns + column) * kBoxFields;
        for (int64_t i = 0; i < width; i += kLanes) {
          panel[i / kLanes].read_run(source + i * kBoxFields, width - i);
        }
      }
      BoxBlock<T> row_boxes;
      row_boxes.read_run(boxes1 + (image * rows + row) * kBoxFields, rows - row);
      fill_rows(row_boxes, at_most<int64_t>(kLanes, rows - row), panel.get(), width,
                out + (image * rows + row) * columns + column, columns, queue);
    }
    queue.flush();
  });
}

// Calls body(index of the first pair, number of pairs, a, b, IoUs) for each block, computed in T.
template <class T, class Stored, class Body>
void for_pairs(int threads, const Stored* boxes1, const Stored* boxes2, int64_t count,
               const Body& body) {
  const int64_t blocks = ceil_div(count, kLanes);
  parallel_for(threads, blocks, kPairCost * count * sizeof(T) / 2, [&](int64_t begin, int64_t end) {
    for (int64_t first = begin * kLanes; first < end * kLanes; first += kLanes) {
      BoxBlock<T> a, b;
      a.read_run(boxes1 + first * kBoxFields, count - first);
      b.read_run(boxes2 + first * kBoxFields, count - first);
      T values[kLanes];
      iou_by_lane(a, b, values);
      body(first, at_most<int64_t>(kLanes, count - first), a, b, values);
    }
  });
}

// The gradient with respect to each lane of `b`, as [kBoxFields, kLanes].
void gradient_by_lane(const BoxBlock<double>& a, const BoxBlock<double>& b, const double* values,
                      const double* upstream, double* out) {
  vectorised([&] {
    IVYOLO_FOR_LANES(i, kLanes) {
      write_gradient(iou_gradient(a[i], b[i], values[i]), upstream[i], out + i, kLanes);
    }
  });
}

}  // namespace

void box_iou(int threads, Dtype dtype, const void* boxes1, const void* boxes2, void* out,
             int64_t batch, int64_t rows, int64_t columns) {
  with_box_type(dtype, [&](auto type) {
    using T = decltype(type);
    matrix(threads, static_cast<const T*>(boxes1), static_cast<const T*>(boxes2),
           static_cast<T*>(out), batch, rows, columns);
  });
}

void paired_box_iou(int threads, Dtype dtype, const void* boxes1, const void* boxes2, void* out,
                    int64_t count) {
  with_box_type(dtype, [&](auto type) {
    using T = decltype(type);
    for_pairs<T>(threads, static_cast<const T*>(boxes1), static_cast<const T*>(boxes2), count,
                 [&](int64_t first, int64_t size, const auto&, const auto&, const T* values) {
                   std::copy_n(values, size, static_cast<T*>(out) + first);
                 });
  });
}

void paired_box_iou_backward(int threads, Dtype dtype, const void* grad, const void* boxes1,
                             const void* boxes2, void* grad1, void* grad2, int64_t count) {
  with_box_type(dtype, [&](auto type) {
    using T = decltype(type);
    for_pairs<double>(
        threads, static_cast<const T*>(boxes1), static_cast<const T*>(boxes2), count,
        [&](int64_t first, int64_t size, const auto& a, const auto& b, const double* values) {
          double upstream[kLanes] = {}, fields[kBoxFields * kLanes];
          std::copy_n(static_cast<const T*>(grad) + first, size, upstream);
          for (const bool is_second : {false, true}) {
            gradient_by_lane(is_second ? a : b, is_second ? b : a, values, upstream, fields);
            T* out = static_cast<T*>(is_second ? grad2 : grad1) + first * kBoxFields;
            for (int lane = 0; lane < size; ++lane) {
              for (int i = 0; i < kBoxFields; ++i) *out++ = T(fields[i * kLanes + lane]);
            }
          }
        });
  });
}

}  // namespace ivyolo::cpu
