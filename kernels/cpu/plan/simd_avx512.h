// AVX-512's registers and instructions, for tiles.h. The BF16 and VNNI instructions are written as
// assembly, so the compiler never uses them elsewhere and the float32 kernels run on any AVX-512
// processor.
// The rest of the including file is compiled for this instruction set, and must end with
// IVYOLO_END_TARGET.
#pragma once

#include "cpu/plan/tasks.h"

#ifdef __clang__
#pragma clang attribute push(                                                        \
    __attribute__((target("avx512f,avx512bw,avx512dq,avx512vl,avx2,fma,bmi,bmi2"))), \
    apply_to = function)
#else
#pragma GCC target("avx512f,avx512bw,avx512dq,avx512vl,avx2,fma,bmi,bmi2")
#endif

namespace ivyolo::cpu::plan {
namespace {

struct Simd {
  typedef float Vector __attribute__((vector_size(64)));
  typedef int32_t Integers __attribute__((vector_size(64)));
  static constexpr int kTilePixels = 8, kTileGroups = 3, kPiecePixels = 4;
  static constexpr bool kHasBFloat16 = true, kHasSiluTable = true;

  template <Element kElement>
  IVYOLO_INLINE static Vector load(const void* at) {
    if constexpr (kElement == Element::kUint8) {
      return _mm512_cvtepi32_ps(_mm512_cvtepu8_epi32(_mm_loadu_si128((const __m128i*)at)));
    } else if constexpr (kElement == Element::kBFloat16) {
      const __m512i halves = _mm512_cvtepu16_epi32(_mm256_loadu_si256((const __m256i*)at));
      return _mm512_castsi512_ps(_mm512_slli_epi32(halves, 16));
    } else {
      return _mm512_loadu_ps(at);
    }
  }

  // Rounds to nearest. Bytes saturate.
  template <Element kElement>
  IVYOLO_INLINE static void store(void* at, Vector y) {
    if constexpr (kElement == Element::kUint8) {
      const __m512i levels = _mm512_cvtps_epu32(max(y, Vector{}));
      _mm_storeu_si128((__m128i*)at, _mm512_cvtusepi32_epi8(levels));
    } else if constexpr (kElement == Element::kBFloat16) {
      _mm256_storeu_si256((__m256i*)at, to_bfloat16(y));
    } else {
      _mm512_storeu_ps(at, y);
    }
  }

  // As load and store, for the first `lanes` only. The others are loaded as zeros.
  template <Element kElement>
  IVYOLO_INLINE static Vector load(const void* at, int lanes) {
    if constexpr (kElement == Element::kBFloat16) {
      return _mm512_castsi512_ps(_mm512_slli_epi32(load_halves(at, lanes), 16));
    } else {
      return _mm512_maskz_loadu_ps(first(lanes), at);
    }
  }

  template <Element kElement>
  IVYOLO_INLINE static void store(void* at, Vector y, int lanes) {
    if constexpr (kElement == Element::kBFloat16) {
      _mm256_mask_storeu_epi16(at, first(lanes), to_bfloat16(y));
    } else {
      _mm512_mask_storeu_ps(at, first(lanes), y);
    }
  }

  // A word in each of the first `lanes`: a float of `low`, or a bfloat16 of `low` and of `high`.
  template <Element kElement>
  IVYOLO_INLINE static Vector load_words(const void* low, const void* high, int lanes) {
    const Vector upper = load<kElement>(kElement == Element::kBFloat16 ? high : low, lanes);
    if constexpr (kElement != Element::kBFloat16) return upper;
    return Vector(Integers(upper) | Integers(load_halves(low, lanes)));
  }

  // The same from vectors, which are rounded.
  template <Element kElement>
  IVYOLO_INLINE static Vector to_words(Vector low, Vector high) {
    if constexpr (kElement != Element::kBFloat16) return low;
    const Integers lanes{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    __m512i halves;
    asm("vcvtne2ps2bf16 %2, %1, %0" : "=v"(halves) : "v"(high), "v"(low));
    return Vector(_mm512_permutexvar_epi16(__m512i(lanes | (lanes + 16) << 16), halves));
  }

  IVYOLO_INLINE static __mmask16 first(int lanes) { return __mmask16((1u << lanes) - 1); }
  IVYOLO_INLINE static __m512i load_halves(const void* at, int lanes) {
    return _mm512_cvtepu16_epi32(_mm256_maskz_loadu_epi16(first(lanes), at));
  }
  IVYOLO_INLINE static __m256i to_bfloat16(Vector y) {
    __m256i halves;
    asm("vcvtneps2bf16 %1, %0" : "=v"(halves) : "v"(y));
    return halves;
  }

  // Stores each pixel's vector `at` bytes past its address. Bytes are packed four pixels at once.
  template <Element kElement>
  IVYOLO_INLINE static void store_tile(const char* const* pixels, int at,
                                       const Vector (&ys)[kPiecePixels]) {
    const auto address = [&](int p) { return const_cast<char*>(pixels[p]) + at; };
    if constexpr (kElement == Element::kUint8) {
      const __m512i order = _mm512_setr_epi32(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15);
      for (int p = 0; p < kPiecePixels; p += 4) {
        const __m512i packed = _mm512_packus_epi16(
            _mm512_packs_epi32(_mm512_cvtps_epi32(ys[p]), _mm512_cvtps_epi32(ys[p + 1])),
            _mm512_packs_epi32(_mm512_cvtps_epi32(ys[p + 2]), _mm512_cvtps_epi32(ys[p + 3])));
        const __m512i bytes = _mm512_permutexvar_epi32(order, packed);
        _mm_storeu_si128((__m128i*)address(p), _mm512_castsi512_si128(bytes));
        _mm_storeu_si128((__m128i*)address(p + 1), _mm512_extracti32x4_epi32(bytes, 1));
        _mm_storeu_si128((__m128i*)address(p + 2), _mm512_extracti32x4_epi32(bytes, 2));
        _mm_storeu_si128((__m128i*)address(p + 3), _mm512_extracti32x4_epi32(bytes, 3));
      }
    } else {
      for (int p = 0; p < kPiecePixels; ++p) store<kElement>(address(p), ys[p]);
    }
  }

  // Reads tables of 32 floats at the whole number nearest `t`, modulo 32.
  class Lookup {
   public:
    IVYOLO_INLINE explicit Lookup(Vector t) : index_(_mm512_cvtps_epi32(t)) {}
    IVYOLO_INLINE Vector operator()(const Vector (&table)[2]) const {
      return _mm512_permutex2var_ps(table[0], index_, table[1]);
    }
    // `t`, limited to -15..15.
    IVYOLO_INLINE static Vector limit(Vector t) {
      constexpr int kSmallerMagnitudeWithFirstSign = 2;
      return _mm512_range_ps(t, _mm512_set1_ps(15), kSmallerMagnitudeWithFirstSign);
    }

   private:
    __m512i index_;
  };

  // silu(z) * scale + zero as 31 straight pieces, each half a unit of z wide, of which the outer
  // two run on for ever. It is within 0.011 * scale of the true value.
  class SiluTable {
   public:
    static constexpr float kStepsPerUnit = 2;

    IVYOLO_INLINE SiluTable(float scale, float zero) {
      for (int half = 0; half < 2; ++half) {
        slopes_[half] = Vector(_mm512_loadu_ps(kSiluPieces.slopes + 16 * half)) * scale;
        offsets_[half] = Vector(_mm512_loadu_ps(kSiluPieces.offsets + 16 * half)) * scale + zero;
      }
    }

    // `t` is z * kStepsPerUnit.
    IVYOLO_INLINE Vector operator()(Vector t) const {
      const Lookup piece(Lookup::limit(t));
      return piece(slopes_) * t + piece(offsets_);
    }

   private:
    Vector slopes_[2], offsets_[2];
  };

  IVYOLO_INLINE static Vector broadcast(const char* word) {
    float bits;
    memcpy(&bits, word, sizeof bits);
    return _mm512_set1_ps(bits);
  }

  // Adds to each lane the dot product of the word with that lane's word of weights.
  template <Element kElement>
  IVYOLO_INLINE static void dot(Vector& sum, Vector word, Vector weights) {
    Vector total = sum;
    if constexpr (kElement == Element::kUint8) {
      asm("vpdpbusd %2, %1, %0" : "+v"(total) : "v"(word), "v"(weights));
    } else if constexpr (kElement == Element::kBFloat16) {
      asm("vdpbf16ps %2, %1, %0" : "+v"(total) : "v"(word), "v"(weights));
    } else {
      asm("vfmadd231ps %2, %1, %0" : "+v"(total) : "v"(word), "v"(weights));
    }
    sum = total;
  }

  // As dot, where no other multiply-add shares the word, so that the instruction itself reads it.
  template <Element kElement>
  IVYOLO_INLINE static void dot(Vector& sum, const char* word, Vector weights) {
    if constexpr (kElement == Element::kUint8) return dot<kElement>(sum, broadcast(word), weights);
    Vector total = sum;
    const auto& bytes = *reinterpret_cast<const char (*)[kWord]>(word);
    if constexpr (kElement == Element::kBFloat16) {
      asm("vdpbf16ps %2%{1to16%}, %1, %0" : "+v"(total) : "v"(weights), "m"(bytes));
    } else {
      asm("vfmadd231ps %2%{1to16%}, %1, %0" : "+v"(total) : "v"(weights), "m"(bytes));
    }
    sum = total;
  }

  // A NaN in either gives `b`.
  IVYOLO_INLINE static Vector max(Vector a, Vector b) { return _mm512_max_ps(a, b); }
  IVYOLO_INLINE static uint32_t greater(Vector a, Vector b) {
    return _mm512_cmp_ps_mask(a, b, _CMP_GT_OQ);
  }
  IVYOLO_INLINE static Vector reciprocal(Vector x) { return _mm512_rcp14_ps(x); }
  IVYOLO_INLINE static Vector limit_exponent(Vector x) { return x; }  // scalef takes any
  IVYOLO_INLINE static Vector fraction(Vector x) {
    return _mm512_reduce_ps(x, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
  }
  // y * 2^floor(x)
  IVYOLO_INLINE static Vector times_power_of_two(Vector y, Vector x) {
    return _mm512_scalef_ps(y, x);
  }
};

}  // namespace
}  // namespace ivyolo::cpu::plan
