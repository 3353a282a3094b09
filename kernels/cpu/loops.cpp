#include "cpu/loops.h"

namespace ivyolo::cpu {

std::atomic<Isa> active_isa{Isa::kBaseline};

void limit_isa(Isa limit) {
  Isa widest = Isa::kBaseline;
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
      __builtin_cpu_supports("bmi2")) {
    const bool avx512 = __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                        __builtin_cpu_supports("avx512vl");
    widest = avx512 ? Isa::kAvx512 : Isa::kAvx2;
  }
#endif
  active_isa = at_most(limit, widest);
}

}  // namespace ivyolo::cpu
