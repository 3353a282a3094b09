// Each step is cut into tasks, which any thread may run in any order.
#pragma once

#include <alloca.h>

#include <algorithm>
#include <cstring>
#include <limits>

#include "cpu/loops.h"
#include "cpu/plan/plan.h"

#if defined(__x86_64__)
#ifndef __clang__  // g++ 12 warns about the insides of its own intrinsics
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#pragma GCC diagnostic ignored "-Wuninitialized"
#endif
#include <cpuid.h>
#include <immintrin.h>
// Older assemblers do not know AVX-VNNI.
#if __clang_major__ >= 13 || __GNUC__ >= 11
#define IVYOLO_HAS_AVX_VNNI
#endif
// Ends the code that simd_avx2.h or simd_avx512.h has compiled for its instruction set.
#ifdef __clang__
#define IVYOLO_END_TARGET _Pragma("clang attribute pop")
#else
#define IVYOLO_END_TARGET
#endif
#endif

namespace ivyolo::cpu::plan {

constexpr int kMaxChunk = 768;  // the most pixels in a task; a multiple of every tile height

// A filter's task: one chunk of its output pixels, for one block of its output channels.
struct FilterTask {
  int64_t first_pixel;
  int pixels, first_group, groups;
};

template <class T = char>
T* in_arena(const Call& call, int64_t offset) {
  return reinterpret_cast<T*>(call.arena + offset);
}

// silu(t / 2) as slopes[i] * t + offsets[i], where i is t rounded, limited to -15..15, modulo 32.
struct SiluPieces {
  SiluPieces();
  float slopes[32] = {}, offsets[32] = {};
};
extern const SiluPieces kSiluPieces;

// The calling thread's tables for one filter task. They keep their memory between tasks.
struct Workspace {
  Workspace(int sources, int term_count);
  const char** addresses;  // kMaxChunk each for the output, the residual and every source
  int32_t* terms;
};

// The kernels for one instruction set.
struct Kernels {
  int tile_pixels, tile_groups;  // the largest tile of sums that fits its registers
  void (*filter)(const Filter&, const FilterTask&, const Call&);
  void (*input_row)(const Input&, int row, const Call&);
  // The index of the first logit from `from` on that is above its channel's threshold, or `size`.
  int64_t (*next_above)(const float* logits, int64_t from, int64_t size, const float* thresholds,
                        int64_t channels);
};

extern const Kernels kAvx2Kernels, kAvx512Kernels;

// The last two kinds of step, each a single task. The first hands its candidates to the second.
class Selection {
 public:
  void find_candidates(const Candidates& step, const Call& call, const Kernels& kernels);
  void keep_boxes(const Boxes& step, const Call& call);
  Outcome outcome;

 private:
  struct Candidate {
    float score;
    int32_t anchor, label;
  };
  void keep_best(int64_t count);
  void list_neighbours(const Neighbourhood& around, PixelList& list) const;
  std::vector<Candidate> candidates_;  // in the order of anchor, then label
};

}  // namespace ivyolo::cpu::plan
