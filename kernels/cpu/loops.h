// How a CPU kernel is spread over threads and vector lanes.
#pragma once

#include <atomic>
#include <exception>

#ifdef _OPENMP
#include <omp.h>
#endif

#include "cpu/kernels.h"
#include "geometry/scalar.h"

// A loop whose iterations are independent. It is kept from unrolling so that the loop vectoriser,
// which handles conditions well, gets to see it.
#ifdef __clang__
#define IVYOLO_INDEPENDENT _Pragma("clang loop vectorize(assume_safety)")
#else
#define IVYOLO_INDEPENDENT _Pragma("GCC ivdep") _Pragma("GCC unroll 1")
#endif
#define IVYOLO_FOR_LANES(lane, count) \
  IVYOLO_INDEPENDENT for (std::decay_t<decltype(count)> lane = 0; lane < (count); ++lane)

namespace ivyolo::cpu {

constexpr int kLanes = 16;

extern std::atomic<Isa> active_isa;

#ifdef __x86_64__
template <class Body>
__attribute__((target("avx512f,avx512bw,avx512dq,avx512vl,avx2,fma,bmi,bmi2"),
               flatten)) void run_avx512(const Body& body) {
  body();
}

template <class Body>
__attribute__((target("avx2,fma,bmi,bmi2"), flatten)) void run_avx2(const Body& body) {
  body();
}
#endif

// Runs `body`, which is compiled with all that it calls once for each instruction set.
template <class Body>
void vectorised(const Body& body) {
#ifdef __x86_64__
  const Isa isa = active_isa.load(std::memory_order_relaxed);
  if (isa == Isa::kAvx512) return run_avx512(body);
  if (isa == Isa::kAvx2) return run_avx2(body);
#endif
  body();
}

// Calls body(begin, end) on each thread's share of `tasks`. `work` is their total cost, in units
// of about one element read and written; a small job stays on the calling thread.
template <class Body>
void parallel_for([[maybe_unused]] int threads, int64_t tasks, [[maybe_unused]] int64_t work,
                  const Body& body) {
#ifdef _OPENMP
  if (threads > 1 && tasks > 1 && work >= 1 << 15) {
    std::exception_ptr failure;  // one that left the region would end the process
#pragma omp parallel num_threads(threads)
    try {
      const int64_t started = omp_get_num_threads(), thread = omp_get_thread_num();
      const int64_t begin = tasks * thread / started, end = tasks * (thread + 1) / started;
      if (begin < end) body(begin, end);
    } catch (...) {
#pragma omp critical
      failure = std::current_exception();
    }
    if (failure) std::rethrow_exception(failure);
    return;
  }
#endif
  if (tasks > 0) body(int64_t{0}, tasks);
}

// Bit i is test(i), for the kLanes lanes.
template <class Test>
IVYOLO_INLINE uint32_t lane_mask(const Test& test) {
  static constexpr uint32_t kBit[kLanes] = {1,   2,   4,    8,    16,   32,   64,    128,
                                            256, 512, 1024, 2048, 4096, 8192, 16384, 32768};
  uint32_t mask = 0;
  IVYOLO_FOR_LANES(lane, kLanes) mask |= kBit[lane] & -uint32_t(test(lane));
  return mask;
}

// Clears the lowest set bit of `mask` and returns its position.
IVYOLO_INLINE int pop_lane(uint32_t& mask) {
  const int lane = __builtin_ctz(mask);
  mask &= mask - 1;
  return lane;
}

}  // namespace ivyolo::cpu
