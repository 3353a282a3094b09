#include "cpu/layers/tile_product.h"

namespace ivyolo::cpu {
namespace {

template <int kBytes>
struct Floats {
  typedef float Vector __attribute__((vector_size(kBytes)));
  static void add(Vector& sum, const float* word, const Vector& words) { sum += *word * words; }
};

// Sums kVectors vectors of columns, from column `first`, in registers and kRows rows at a time.
template <class Words, int kRows, int kVectors>
IVYOLO_INLINE void multiply_columns(const Product& product, int64_t first) {
  using Vector = typename Words::Vector;
  constexpr int kWidth = sizeof(Vector) / sizeof(float);
  const StridedMatrix left = product.left;
  const int64_t depth = product.depth, columns = product.columns;
  for (int64_t top = 0; top < product.rows; top += kRows) {
    float* out = product.out + top * columns + first;
    Vector sums[kRows][kVectors];
#pragma GCC unroll 24
    for (int i = 0; i < kRows * kVectors; ++i) {
      Vector sum{};
      if (product.accumulate)
        memcpy(&sum, out + i / kVectors * columns + i % kVectors * kWidth, sizeof sum);
      sums[i / kVectors][i % kVectors] = sum;
    }
    const float *factors = left.data + top * left.row_step, *terms = product.right + first;
    for (int64_t k = 0; k < depth; ++k, factors += left.column_step, terms += columns) {
#pragma GCC unroll 8
      for (int row = 0; row < kRows; ++row) {
#pragma GCC unroll 4
        for (int v = 0; v < kVectors; ++v) {
          Vector words;
          memcpy(&words, terms + v * kWidth, sizeof words);
          Words::add(sums[row][v], factors + row * left.row_step, words);
        }
      }
    }
#pragma GCC unroll 24
    for (int i = 0; i < kRows * kVectors; ++i) {
      const Vector sum = sums[i / kVectors][i % kVectors];
      memcpy(out + i / kVectors * columns + i % kVectors * kWidth, &sum, sizeof sum);
    }
  }
}

template <int kBytes, int kRows>
IVYOLO_INLINE void multiply_narrow(const Product& product) {
  for (int64_t first = 0; first < product.columns; first += kLanes) {
    multiply_columns<Floats<kBytes>, kRows, 64 / kBytes>(product, first);
  }
}

#ifdef __x86_64__
// The bfloat16 instructions are written out, so that they need no target beyond run_avx512's.
#define IVYOLO_AVX512 __attribute__((target("avx512f,avx512bw")))

struct Pairs : Floats<64> {
  typedef uint32_t Bits __attribute__((vector_size(64)));
  typedef uint16_t Halves __attribute__((vector_size(64)));

  IVYOLO_AVX512 static void add(Vector& sum, const float* word, const Vector& words) {
    uint32_t bits;
    memcpy(&bits, word, sizeof bits);
    Vector total = sum;
    asm("vdpbf16ps %2, %1, %0" : "+v"(total) : "v"(words), "v"(Bits{} + bits));
    sum = total;
  }

  // Writes the 32 bfloat16 of `low` and then `high` to `out`, or alternately if kInterleave.
  template <bool kInterleave>
  IVYOLO_AVX512 static void round(const float* low, const float* high, float* out) {
    Vector lows, highs, words;
    memcpy(&lows, low, sizeof lows);
    memcpy(&highs, high, sizeof highs);
    asm("vcvtne2ps2bf16 %2, %1, %0" : "=v"(words) : "v"(highs), "v"(lows));
    if constexpr (kInterleave) {
      const Halves order = {0, 16, 1, 17, 2,  18, 3,  19, 4,  20, 5,  21, 6,  22, 7,  23,
                            8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31};
      asm("vpermw %0, %1, %0" : "+v"(words) : "v"(order));
    }
    memcpy(out, &words, sizeof words);
  }
};

alignas(64) constexpr float kZeros[kLanes] = {};

template <class Words>
IVYOLO_INLINE void multiply_wide(const Product& product) {
  for (int64_t first = 0; first < product.columns;) {
    // A single vector is the slowest block, so four are split as two and two.
    const int64_t remaining = (product.columns - first) / kLanes;
    const int64_t vectors = remaining == 4 ? 2 : at_most<int64_t>(remaining, 3);
    if (vectors == 3) multiply_columns<Words, 8, 3>(product, first);
    if (vectors == 2) multiply_columns<Words, 8, 2>(product, first);
    if (vectors == 1) multiply_columns<Words, 8, 1>(product, first);
    first += vectors * kLanes;
  }
}
#endif

}  // namespace

#ifdef __x86_64__
void multiply(const Product& product) {
  if (product.paired) return run_avx512([&] { multiply_wide<Pairs>(product); });
  if (active_isa == Isa::kAvx512) return run_avx512([&] { multiply_wide<Floats<64>>(product); });
  if (active_isa == Isa::kAvx2) return run_avx2([&] { multiply_narrow<32, 4>(product); });
  multiply_narrow<16, 2>(product);
}

bool can_pair_bfloat16() {
  return active_isa == Isa::kAvx512 && __builtin_cpu_supports("avx512bf16");
}

void pair_along_rows(const float* in, int64_t rows, int64_t columns, float* out) {
  run_avx512([=] {
    for (int64_t i = 0, size = rows * columns; i < size; i += 2 * kLanes) {
      Pairs::round<false>(in + i, i + kLanes < size ? in + i + kLanes : kZeros, out + i / 2);
    }
  });
}

void pair_down_columns(const float* in, int64_t rows, int64_t columns, float* out) {
  run_avx512([=] {
    for (int64_t row = 0; row < rows; row += 2) {
      for (int64_t c = 0; c < columns; c += kLanes) {
        const float* upper = in + row * columns + c;
        Pairs::round<true>(upper, row + 1 < rows ? upper + columns : kZeros,
                           out + row / 2 * columns + c);
      }
    }
  });
}
#else
void multiply(const Product& product) { multiply_narrow<16, 2>(product); }
bool can_pair_bfloat16() { return false; }
void pair_along_rows(const float*, int64_t, int64_t, float*) {}
void pair_down_columns(const float*, int64_t, int64_t, float*) {}
#endif

}  // namespace ivyolo::cpu
