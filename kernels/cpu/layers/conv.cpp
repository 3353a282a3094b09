// Convolution with bias, SiLU and a residual, on channels-last maps that are read where they lie.
//
// A tile of pixels by output channels is summed in registers. Its inputs are reached through a
// table of pointers, one to each tap of each pixel, so padding, strides, upsampling and
// concatenation all cost no copy.
#include "cpu/layers/numbers.h"
#include "cpu/layers/tile.h"

namespace ivyolo::cpu {
namespace {

// A word is four bytes of a pixel: one float, or two bfloat16. A block of weights holds a word for
// each of kLanes output channels, for each word of the input.
constexpr int kWord = 4;

// Floats in registers of kBytes. A tile is kPixels by at most kBlocks blocks, which fills them.
template <int kBytes, int kTilePixels, int kTileBlocks>
struct Floats {
  using Stored = float;
  typedef float Vector __attribute__((vector_size(kBytes)));
  typedef float InMemory __attribute__((vector_size(kBytes), aligned(4), may_alias));
  static constexpr int kPixels = kTilePixels, kBlocks = kTileBlocks;

  static void add(Vector& sum, const Vector& weights, const char* word) {
    sum += weights * *reinterpret_cast<const float*>(word);
  }
  static void add_half(Vector&, const Vector&, const char*) {}
};

#ifdef __x86_64__
#define IVYOLO_BF16 target("avx512f,avx512bw,avx512dq,avx512vl,avx512bf16,avx2,fma,bmi,bmi2")

struct Pairs : Floats<64, 10, 2> {
  using Stored = BFloat16;
  typedef uint32_t Words __attribute__((vector_size(64)));

  template <class Bits>
  __attribute__((IVYOLO_BF16)) static void dot(Vector& sum, const Vector& weights, const char* at) {
    Bits bits;
    memcpy(&bits, at, sizeof bits);
    const Words pairs = Words{} + bits;
    Vector total = sum;
    asm("vdpbf16ps %2, %1, %0" : "+v"(total) : "v"(weights), "v"(pairs));
    sum = total;
  }
  static void add(Vector& sum, const Vector& w, const char* at) { dot<uint32_t>(sum, w, at); }
  static void add_half(Vector& sum, const Vector& w, const char* at) { dot<uint16_t>(sum, w, at); }
};

template <class Body>
__attribute__((IVYOLO_BF16, flatten)) void run_avx512_bf16(const Body& body) {
  body();
}
#endif

struct Source {
  const char* data;
  int64_t bytes, pitch;  // of a pixel's channels, and from one pixel to the next
  int shift;             // 1 if it is half the size
};

struct Job {
  std::vector<Source> sources;
  const char *weights, *zeros;
  const float* bias;
  const void* residual;
  void* out;
  int height, width, out_height, out_width, kernel, stride;
  int64_t out_channels, residual_pitch, words;
};

template <class Arithmetic>
class Tiles {
  using S = typename Arithmetic::Stored;
  using Vector = typename Arithmetic::Vector;
  using InMemory = typename Arithmetic::InMemory;
  static constexpr int kPixels = Arithmetic::kPixels, kBlocks = Arithmetic::kBlocks;

 public:
  static int64_t per_image(const Job& job) {
    return ceil_div(int64_t{job.out_height} * job.out_width, kPixels);
  }

  static void run(const Job& job, int64_t begin, int64_t end, const char** table) {
    const int64_t pixels = int64_t{job.out_height} * job.out_width, tiles = per_image(job);
    for (int64_t tile = begin; tile < end; ++tile) {
      const int64_t image = tile / tiles, first = tile % tiles * kPixels;
      const int count = int(at_most<int64_t>(kPixels, pixels - first));
      point(job, image, int(first), table);
      for (int64_t channel = 0; channel < job.out_channels; channel += kBlocks * kLanes) {
        if (kBlocks > 1 && job.out_channels - channel > kLanes) {
          compute<kBlocks>(job, table, image * pixels + first, count, channel);
        } else {
          compute<1>(job, table, image * pixels + first, count, channel);
        }
      }
    }
  }

 private:
  // Fills a row of kLanes pointers for each tap of each source.
  IVYOLO_INLINE static void point(const Job& job, int64_t image, int first, const char** table) {
    const int kernel = job.kernel, stride = job.stride, out_width = job.out_width;
    const uint32_t height = job.height, width = job.width;
    int top[kLanes], left[kLanes];
    const int row = first / out_width, column = first % out_width;
    IVYOLO_FOR_LANES(i, kLanes) top[i] = row, left[i] = column + i;
    for (int last = column + kPixels - 1; last >= out_width; last -= out_width) {
      IVYOLO_FOR_LANES(i, kLanes) {
        const int wraps = left[i] >= out_width;
        top[i] += wraps, left[i] -= wraps * out_width;
      }
    }
    const int radius = kernel / 2;
    const bool interior = at_most(row, column) * stride >= radius &&
                          row * stride + radius < job.height &&
                          (column + kPixels - 1) * stride + radius < job.width;
    const uintptr_t zeros = uintptr_t(job.zeros);
    for (const Source& source : job.sources) {
      const uint32_t shift = source.shift, pitch = uint32_t(source.pitch);
      const uintptr_t data =
          uintptr_t(source.data) + image * (height >> shift) * (width >> shift) * pitch;
      uintptr_t along[kLanes];
      IVYOLO_FOR_LANES(i, kLanes) along[i] = uint64_t{uint32_t(i * stride)} * pitch;
      for (int dy = -radius; dy <= radius; ++dy) {
        for (int dx = -radius; dx <= radius; ++dx, table += kLanes) {
          if (interior && !shift) {
            const uintptr_t start =
                data + (int64_t{row * stride + dy} * width + column * stride + dx) * pitch;
            IVYOLO_FOR_LANES(i, kLanes) table[i] = reinterpret_cast<const char*>(start + along[i]);
            continue;
          }
          IVYOLO_FOR_LANES(i, kLanes) {
            const uint32_t y = top[i] * stride + dy, x = left[i] * stride + dx;
            const uint32_t pixel = (y >> shift) * (width >> shift) + (x >> shift);
            const uintptr_t inside = data + uint64_t{pixel} * pitch;
            table[i] = reinterpret_cast<const char*>((y < height) & (x < width) ? inside : zeros);
          }
        }
      }
    }
  }

  template <int kCount>
  IVYOLO_INLINE static void compute(const Job& job, const char* const* table, int64_t pixel,
                                    int count, int64_t channel) {
    constexpr int kBlockBytes = kLanes * kWord, kPerBlock = kBlockBytes / sizeof(Vector);
    constexpr int kVectors = kCount * kPerBlock;
    const int64_t block_pitch = job.words * kBlockBytes;
    const char* weights = job.weights + channel / kLanes * block_pitch;
    Vector sums[kPixels][kVectors];
    unrolled<kPixels * kVectors>([&](auto i) {
      sums[i / kVectors][i % kVectors] =
          reinterpret_cast<const InMemory*>(job.bias + channel)[i % kVectors];
    });

    for (const Source& source : job.sources) {
      const int64_t bytes = source.bytes;
      for (int tap = job.kernel * job.kernel; tap > 0; --tap, table += kLanes) {
        const auto step = [&](int64_t at, auto add) {
          Vector w[kVectors];
          unrolled<kVectors>([&](auto v) {
            const char* block = weights + v / kPerBlock * block_pitch;
            w[v] = reinterpret_cast<const InMemory*>(block)[v % kPerBlock];
          });
          unrolled<kPixels * kVectors>([&](auto i) {
            add(sums[i / kVectors][i % kVectors], w[i % kVectors], table[i / kVectors] + at);
          });
          weights += kBlockBytes;
        };
        int64_t at = 0;
        for (; at + kWord <= bytes; at += kWord) {
          step(at, [](auto&&... terms) { Arithmetic::add(terms...); });
        }
        if (sizeof(S) < kWord && at < bytes) {
          step(at, [](auto&&... terms) { Arithmetic::add_half(terms...); });
        }
      }
    }

    alignas(64) float totals[kPixels * kCount * kLanes];
    unrolled<kPixels * kVectors>(
        [&](auto i) { reinterpret_cast<InMemory*>(totals)[i] = sums[i / kVectors][i % kVectors]; });
    IVYOLO_FOR_LANES(i, kPixels * kCount * kLanes) totals[i] *= sigmoid(totals[i]);
    const int64_t pitch = job.out_channels, residual_pitch = job.residual_pitch;
    const auto finish = [&](int lanes) {
      S* out = static_cast<S*>(job.out) + pixel * pitch + channel;
      for (int p = 0; p < count; ++p, out += pitch) {
        const float* z = totals + p * kCount * kLanes;
        if (job.residual) {
          const S* other =
              static_cast<const S*>(job.residual) + (pixel + p) * residual_pitch + channel;
          IVYOLO_FOR_LANES(i, lanes) out[i] = narrow<S>(z[i] + widen(other[i]));
        } else {
          IVYOLO_FOR_LANES(i, lanes) out[i] = narrow<S>(z[i]);
        }
      }
    };
    pitch - channel >= kCount* kLanes ? finish(kCount * kLanes) : finish(int(pitch - channel));
  }

  // Constant indices are what keeps the sums in registers.
  template <int kCount, int kIndex = 0, class Body>
  IVYOLO_INLINE static void unrolled(const Body& body) {
    body(std::integral_constant<int, kIndex>{});
    if constexpr (kIndex + 1 < kCount) unrolled<kCount, kIndex + 1>(body);
  }
};

template <class Arithmetic, class Runner>
void convolve(int threads, int64_t batch, const Job& job, Runner runner) {
  const int64_t tiles = batch * Tiles<Arithmetic>::per_image(job);
  parallel_for(
      threads, tiles, tiles * job.words * job.out_channels, [&](int64_t begin, int64_t end) {
        const Scratch<const char*> table(job.sources.size() * job.kernel * job.kernel * kLanes);
        runner([&] { Tiles<Arithmetic>::run(job, begin, end, table); });
      });
}

}  // namespace

bool convolves_bfloat16() {
#ifdef __x86_64__
  return active_isa == Isa::kAvx512 && __builtin_cpu_supports("avx512bf16");
#else
  return false;
#endif
}

void conv_silu(int threads, Dtype dtype, std::vector<Map> maps, const void* weights,
               const float* bias, const void* residual, int64_t residual_pitch, void* out,
               int64_t batch, int height, int width, int64_t out_channels, int kernel, int stride) {
  const int64_t size = dtype == Dtype::kFloat32 ? 4 : 2;
  Job job{{},
          static_cast<const char*>(weights),
          nullptr,
          bias,
          residual,
          out,
          height,
          width,
          int(ceil_div(height, stride)),
          int(ceil_div(width, stride)),
          kernel,
          stride,
          out_channels,
          residual_pitch,
          0};
  for (const auto& [data, channels, pitch, shift] : maps) {
    job.sources.push_back(
        {reinterpret_cast<const char*>(data), channels * size, pitch * size, shift});
    job.words += kernel * kernel * ceil_div(channels * size, kWord);
  }
  const std::vector<float> zeros(job.words);
  job.zeros = reinterpret_cast<const char*>(zeros.data());

#ifdef __x86_64__
  if (dtype == Dtype::kBFloat16) {
    return convolve<Pairs>(threads, batch, job, [](auto body) { run_avx512_bf16(body); });
  }
  if (active_isa == Isa::kAvx512) {
    return convolve<Floats<64, 10, 2>>(threads, batch, job, [](auto body) { run_avx512(body); });
  }
  if (active_isa == Isa::kAvx2) {
    return convolve<Floats<32, 6, 1>>(threads, batch, job, [](auto body) { run_avx2(body); });
  }
#endif
  convolve<Floats<16, 3, 1>>(threads, batch, job,
                             [](auto body) __attribute__((flatten)) { body(); });
}

}  // namespace ivyolo::cpu
