// AVX2's registers and instructions, and for bytes AVX-VNNI. simd_avx512.h explains the members.
// The rest of the including file is compiled for this instruction set, and must end with
// IVYOLO_END_TARGET.
#pragma once

#include "cpu/plan/tasks.h"

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx2,fma,bmi,bmi2"))), apply_to = function)
#else
#pragma GCC target("avx2,fma,bmi,bmi2")
#endif

namespace ivyolo::cpu::plan {
namespace {

struct Simd {
  typedef float Vector __attribute__((vector_size(32)));
  typedef int32_t Integers __attribute__((vector_size(32)));
  static constexpr int kTilePixels = 6, kTileGroups = 1, kPiecePixels = 3;
  static constexpr bool kHasBFloat16 = false, kHasSiluTable = false;

  template <Element kElement>
  IVYOLO_INLINE static Vector load(const void* at) {
    if constexpr (kElement == Element::kUint8) {
      return _mm256_cvtepi32_ps(_mm256_cvtepu8_epi32(_mm_loadl_epi64((const __m128i*)at)));
    } else {
      return _mm256_loadu_ps((const float*)at);
    }
  }

  template <Element kElement>
  IVYOLO_INLINE static void store(void* at, Vector y) {
    if constexpr (kElement == Element::kUint8) {
      const __m256i levels = _mm256_cvtps_epi32(_mm256_min_ps(y, _mm256_set1_ps(255)));
      const __m128i halves =
          _mm_packs_epi32(_mm256_castsi256_si128(levels), _mm256_extracti128_si256(levels, 1));
      _mm_storel_epi64((__m128i*)at, _mm_packus_epi16(halves, halves));
    } else {
      _mm256_storeu_ps((float*)at, y);
    }
  }

  template <Element kElement>
  IVYOLO_INLINE static Vector load(const void* at, int lanes) {
    return lanes == 8 ? load<kElement>(at) : Vector(_mm256_maskload_ps((float*)at, first(lanes)));
  }

  template <Element kElement>
  IVYOLO_INLINE static void store(void* at, Vector y, int lanes) {
    lanes == 8 ? store<kElement>(at, y) : _mm256_maskstore_ps((float*)at, first(lanes), y);
  }

  template <Element kElement>
  IVYOLO_INLINE static Vector load_words(const void* low, const void*, int lanes) {
    return load<kElement>(low, lanes);
  }

  template <Element kElement>
  IVYOLO_INLINE static Vector to_words(Vector low, Vector) {
    return low;
  }

  IVYOLO_INLINE static __m256i first(int lanes) {
    return __m256i(Integers{0, 1, 2, 3, 4, 5, 6, 7} < lanes);
  }

  template <Element kElement>
  IVYOLO_INLINE static void store_tile(const char* const* pixels, int at,
                                       const Vector (&ys)[kPiecePixels]) {
    for (int p = 0; p < kPiecePixels; ++p)
      store<kElement>(const_cast<char*>(pixels[p]) + at, ys[p]);
  }

  // Its registers are too few and too short for one.
  struct SiluTable {
    static constexpr float kStepsPerUnit = 1;
    SiluTable(float, float) {}
    Vector operator()(Vector) const;
  };

  IVYOLO_INLINE static Vector broadcast(const char* word) {
    float bits;
    memcpy(&bits, word, sizeof bits);
    return _mm256_set1_ps(bits);
  }

  template <Element kElement>
  IVYOLO_INLINE static void dot(Vector& sum, Vector word, Vector weights) {
    Vector total = sum;
    if constexpr (kElement == Element::kUint8) {
#ifdef IVYOLO_HAS_AVX_VNNI
      asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(total) : "x"(word), "x"(weights));
#endif
    } else {
      asm("vfmadd231ps %2, %1, %0" : "+x"(total) : "x"(word), "x"(weights));
    }
    sum = total;
  }

  template <Element kElement>
  IVYOLO_INLINE static void dot(Vector& sum, const char* word, Vector weights) {
    dot<kElement>(sum, broadcast(word), weights);
  }

  IVYOLO_INLINE static Vector max(Vector a, Vector b) { return _mm256_max_ps(a, b); }
  IVYOLO_INLINE static uint32_t greater(Vector a, Vector b) {
    return _mm256_movemask_ps(_mm256_cmp_ps(a, b, _CMP_GT_OQ));
  }
  IVYOLO_INLINE static Vector reciprocal(Vector x) { return _mm256_rcp_ps(x); }
  IVYOLO_INLINE static Vector limit_exponent(Vector x) {
    return _mm256_min_ps(max(x, _mm256_set1_ps(-120)), _mm256_set1_ps(120));
  }
  IVYOLO_INLINE static Vector fraction(Vector x) { return x - _mm256_floor_ps(x); }
  IVYOLO_INLINE static Vector times_power_of_two(Vector y, Vector x) {
    const __m256i exponent = _mm256_slli_epi32(_mm256_cvtps_epi32(_mm256_floor_ps(x)), 23);
    return _mm256_castsi256_ps(_mm256_add_epi32(_mm256_castps_si256(y), exponent));
  }
};

}  // namespace
}  // namespace ivyolo::cpu::plan
