// Newton-Schulz iteration: x becomes (a + b G + c G^2) x, where G is x times its transpose. A
// matrix stays with one thread and in its cache, so the number of threads does not change the
// result.
#include <algorithm>
#include <numeric>

#include "cpu/layers/tile.h"
#include "cpu/layers/tile_product.h"
#include "cpu/training/training.h"

namespace ivyolo::cpu {
namespace {

// Calls copy(row, column) for each element, in an order that suits a transposition.
template <class Copy>
void by_strips(int64_t rows, int64_t columns, const Copy& copy) {
  for (int64_t top = 0; top < rows; top += kLanes) {
    for (int64_t column = 0; column < columns; ++column) {
      if (top + kLanes <= rows) {
#pragma GCC unroll 16
        for (int i = 0; i < kLanes; ++i) copy(top + i, column);
      } else {
        for (int64_t row = top; row < rows; ++row) copy(row, column);
      }
    }
  }
}

// A matrix with no more rows than columns, padded with zeros to whole vectors.
class WideMatrix {
 public:
  const int64_t rows, columns;
  const Scratch<float> values;

  WideMatrix(int64_t used_rows, int64_t used_columns, bool paired)
      : rows(ceil_div(used_rows, kLanes) * kLanes),
        columns(ceil_div(used_columns, kLanes) * kLanes),
        values(rows * columns),
        paired_(paired),
        left_(paired ? words(rows * columns) : 0),
        right_(words(rows * columns)),
        gram_(rows * rows),
        scaled_gram_(rows * rows) {}

  void normalise() const {
    vectorised([size = rows * columns, x = &values[0]] {
      double squares[kLanes] = {};
      for (int64_t i = 0; i < size; i += kLanes) {
        IVYOLO_FOR_LANES(lane, kLanes) squares[lane] += double(x[i + lane]) * x[i + lane];
      }
      const double norm = std::sqrt(std::accumulate(squares, squares + kLanes, 0.0));
      const float factor = float(1 / (norm + 1e-7));
      IVYOLO_FOR_LANES(i, size) x[i] *= factor;
    });
  }

  void iterate(const NewtonSchulz& step) const {
    const float* x = as_left(values, columns);
    const int64_t depth = words(columns), size = rows;
    float *transposed = right_, *gram = gram_, *scaled_gram = scaled_gram_;
    by_strips(size, depth,
              [=](int64_t i, int64_t k) { transposed[k * size + i] = x[i * depth + k]; });
    multiply({{x, depth, 1}, transposed, gram, rows, depth, rows, /*accumulate=*/false, paired_});

    scaled(gram, step.c, rows, scaled_gram);
    add_product(scaled_gram, gram, rows, step.b);  // it is now b G + c G^2
    add_product(gram, values, columns, step.a);
  }

 private:
  int64_t words(int64_t count) const { return paired_ ? count / 2 : count; }

  const float* as_left(const float* matrix, int64_t width) const {
    if (!paired_) return matrix;
    pair_along_rows(matrix, rows, width, left_);
    return left_;
  }

  void scaled(const float* matrix, float factor, int64_t width, float* out) const {
    vectorised([=, size = rows * width] {
      IVYOLO_FOR_LANES(i, size) out[i] = factor * matrix[i];
    });
  }

  // matrix = kept * matrix + square * matrix. The first term is never rounded to bfloat16.
  void add_product(const float* square, float* matrix, int64_t width, float kept) const {
    if (paired_) pair_down_columns(matrix, rows, width, right_);
    if (!paired_) std::copy_n(matrix, rows * width, &right_[0]);
    scaled(matrix, kept, width, matrix);
    const StridedMatrix left{as_left(square, rows), words(rows), 1};
    multiply({left, right_, matrix, rows, words(rows), width, /*accumulate=*/true, paired_});
  }

  const bool paired_;
  const Scratch<float> left_, right_, gram_, scaled_gram_;
};

void orthogonalise_one(float* matrix, int64_t rows, int64_t columns, float scale,
                       const NewtonSchulz& iteration) {
  const bool paired = iteration.bfloat16 && can_pair_bfloat16();
  const WideMatrix wide(at_most(rows, columns), at_least(rows, columns), paired);
  const auto for_elements = [&, x = &wide.values[0], width = wide.columns](const auto& visit) {
    if (rows > columns) {
      return by_strips(rows, columns, [&](int64_t row, int64_t column) {
        visit(matrix[row * columns + column], x[column * width + row]);
      });
    }
    for (int64_t row = 0; row < rows; ++row) {
      IVYOLO_FOR_LANES(c, columns) visit(matrix[row * columns + c], x[row * width + c]);
    }
  };
  for_elements([](float& given, float& own) { own = given; });
  wide.normalise();
  for (int step = 0; step < iteration.steps; ++step) wide.iterate(iteration);
  for_elements([scale](float& given, float& own) { given = own * scale; });
}

}  // namespace

void orthogonalise(int threads, float* flat, const std::vector<int64_t>& rows,
                   const std::vector<int64_t>& columns, const std::vector<float>& scales,
                   NewtonSchulz iteration) {
  const int64_t count = rows.size();
  std::vector<int64_t> starts(count + 1), order(count);
  for (int64_t i = 0; i < count; ++i) starts[i + 1] = starts[i] + rows[i] * columns[i];
  // The threads take the costliest matrices first, so that they finish together.
  const auto cost = [&](int64_t i) { return rows[i] * columns[i] * at_most(rows[i], columns[i]); };
  std::iota(order.begin(), order.end(), 0);
  std::sort(order.begin(), order.end(), [&](int64_t i, int64_t j) { return cost(i) > cost(j); });
  std::atomic<int64_t> next{0};
  parallel_for(threads, count, 16 * starts[count], [&](int64_t, int64_t) {
    for (int64_t place; (place = next++) < count;) {
      const int64_t i = order[place];
      orthogonalise_one(flat + starts[i], rows[i], columns[i], scales[i], iteration);
    }
  });
}

}  // namespace ivyolo::cpu
