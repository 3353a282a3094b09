// Products of matrices that fit the cache, summed in float.
//
// A factor's elements are 32-bit words. Each is one float or, for the bfloat16 dot product of
// AVX-512, which does twice the work in the same time, two bfloat16 that are neighbours in depth.
#pragma once

#include "cpu/loops.h"

namespace ivyolo::cpu {

// The left factor of a product. Swapping the steps transposes it.
struct StridedMatrix {
  const float* data;
  int64_t row_step, column_step;
};

struct Product {
  StridedMatrix left;  // [rows, depth], with room for `rows` rounded up to a multiple of 8
  const float* right;  // [depth, columns], dense
  float* out;          // [rows, columns], dense, and with the same room
  int64_t rows, depth, columns;  // the last a multiple of kLanes
  bool accumulate;               // add to `out`
  bool paired;                   // whether the words are pairs; `depth` counts words
};

void multiply(const Product& product);

// Whether this CPU has the instructions for `paired` and for the two functions below.
bool can_pair_bfloat16();

// Round a dense [rows, columns] to bfloat16, and make a word of each two neighbours: those in a
// row, or those in a column, where an odd last row is paired with zeros. `out` may be `in`.
void pair_along_rows(const float* in, int64_t rows, int64_t columns, float* out);
void pair_down_columns(const float* in, int64_t rows, int64_t columns, float* out);

}  // namespace ivyolo::cpu
