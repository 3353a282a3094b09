// A few rows at a time are transposed, so that each lane of a vector has a softmax of its own.
#include "cpu/layers/numbers.h"
#include "cpu/layers/tile.h"
#include "cpu/training/training.h"

namespace ivyolo::cpu {
namespace {

constexpr int kRows = 32, kSides = 4 * kRows;

// For x <= 0.
IVYOLO_INLINE float exponential(float x) {
  const float gate = sigmoid(x);
  return gate / (1 - gate);
}

void average(const float* by_bin, int64_t bins, float* means, int count) {
  float largest[kSides], totals[kSides] = {}, moments[kSides] = {};
  IVYOLO_FOR_LANES(i, count) largest[i] = by_bin[i];
  for (const float* logits = by_bin; logits < by_bin + bins * kSides; logits += kSides) {
    IVYOLO_FOR_LANES(i, count) largest[i] = at_least(logits[i], largest[i]);
  }
  for (float bin = 0; bin < bins; ++bin, by_bin += kSides) {
    IVYOLO_FOR_LANES(i, count) {
      const float weight = exponential(by_bin[i] - largest[i]);
      totals[i] += weight, moments[i] += weight * bin;
    }
  }
  IVYOLO_FOR_LANES(i, count) means[i] = moments[i] / totals[i];
}

}  // namespace

void mean_bins(int threads, Dtype dtype, const void* logits, float* out, int64_t rows,
               int64_t row_length, int64_t bins) {
  with_stored_type(dtype, [&](auto stored) {
    using S = decltype(stored);
    parallel_for(
        threads, ceil_div(rows, kRows), rows * row_length, [&](int64_t begin, int64_t end) {
          const Scratch<float> scratch(bins * kSides);
          vectorised([=, by_bin = &scratch[0]] {
            for (int64_t first = begin * kRows; first < end * kRows; first += kRows) {
              const int count = int(at_most<int64_t>(kRows, rows - first));
              for (int row = 0; row < count; ++row) {
                const S* from = static_cast<const S*>(logits) + (first + row) * row_length;
                __builtin_prefetch(from + kRows * row_length);
                for (int64_t bin = 0; bin < bins; ++bin) {
                  for (int side = 0; side < 4; ++side) {
                    by_bin[bin * kSides + 4 * row + side] = float(widen(from[side * bins + bin]));
                  }
                }
              }
              average(by_bin, bins, out + 4 * first, 4 * count);
            }
          });
        });
  });
}

}  // namespace ivyolo::cpu
