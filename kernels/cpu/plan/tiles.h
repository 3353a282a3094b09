// The plan's inner loops, written once and compiled for each instruction set. The including file
// first gets `Simd` from simd_avx2.h or simd_avx512.h, and includes this inside their namespace.
//
//   sum[pixel][channel] = the sum over sources, taps and words of input * weight
//   out = activation(sum * scale + bias) + residual
//
// A tile of sums stays in registers. Each of its pixels has a pointer of its own, so a tile may
// wrap round the end of a row, read an upsampled map, or hold pixels from anywhere in the map.

using Vector = Simd::Vector;
constexpr int kPixels = Simd::kTilePixels;
constexpr int kPerGroup = kGroup * sizeof(float) / sizeof(Vector);  // vectors
constexpr int kMaxVectors = Simd::kTileGroups * kPerGroup;
// A tile is finished in pieces: one vector of channels for a few pixels.
constexpr int kPiecePixels = Simd::kPiecePixels, kPiecesPerVector = kPixels / kPiecePixels;
using Sums = Vector[kMaxVectors][kPixels];

template <Element kElement>
constexpr int kVectorBytes = sizeof(Vector) / (kElement == Element::kFloat32    ? 1
                                               : kElement == Element::kBFloat16 ? 2
                                                                                : 4);

// Unrolled loops have constant indices, which is what keeps arrays in registers.
#define IVYOLO_UNROLLED(index, count) \
  _Pragma("GCC unroll 16") for (int index = 0; index < (count); ++index)

// Calls `body` with the number of vectors in a block's groups as a compile-time constant.
template <class Body>
IVYOLO_INLINE auto with_vectors(int groups, const Body& body) {
  if constexpr (Simd::kTileGroups == 3) {
    if (groups == 3) return body(std::integral_constant<int, 3>{});
    if (groups == 2) return body(std::integral_constant<int, 2>{});
  }
  return body(std::integral_constant<int, kPerGroup>{});
}

// silu(z) = z / (1 + 2^x) with x = -z * log2(e). 2^x is 2^floor(x) times a minimax polynomial in
// the fraction, whose degree suits the type in which the result is stored. The relative errors are
// 2e-3 for bytes, 1e-4 for bfloat16 and 2e-7 for float32.
template <Element kOut>
IVYOLO_INLINE Vector silu_denominator(Vector z) {
  const Vector x = Simd::limit_exponent(z * -1.44269504f), f = Simd::fraction(x);
  Vector power;
  if constexpr (kOut == Element::kUint8) {
    power = (0.33718944f * f + 0.65763628f) * f + 1.0017247f;
  } else if constexpr (kOut == Element::kBFloat16) {
    power = ((0.078024521f * f + 0.22606716f) * f + 0.69583356f) * f + 0.9999252f;
  } else {
    power = ((0.0018775767f * f + 0.0089893397f) * f + 0.055826318f) * f + 0.24015361f;
    power = (power * f + 0.69315308f) * f + 0.99999994f;
  }
  return 1.f + Simd::times_power_of_two(power, x);
}

template <Element kOut>
IVYOLO_INLINE Vector silu(Vector z) {
  const Vector denominator = silu_denominator<kOut>(z);
  return kOut == Element::kFloat32 ? z / denominator : z * Simd::reciprocal(denominator);
}

// One source of a task: where each pixel's window starts, and where each term lies in a window.
struct Operand {
  const char** windows;
  const int32_t* terms;
  int term_count;
};

// What the tiles of one task share.
struct Block {
  const Operand* operands;
  int operand_count, vectors;
  const char* weights;
  int64_t group_stride;  // of the weights, in bytes
  const float *scales, *biases;
  const char **outs, **residuals;
  float residual_scale, out_scale, out_zero;
};

// Calls `between(piece)` for each of `pieces` on the way, spread among the first multiply-adds.
template <Element kElement, int kVectors, class Between>
IVYOLO_INLINE void convolve(const Block& block, int first, Sums& result, int pieces,
                            const Between& between) {
  // A single column of sums cannot hide the multiply-add's latency, so two take turns.
  constexpr int kTurns = kVectors == 1 ? 2 : 1;
  Vector sums[kTurns][kVectors][kPixels];
  IVYOLO_UNROLLED(t, kTurns) IVYOLO_UNROLLED(v, kVectors) IVYOLO_UNROLLED(p, kPixels) {
    sums[t][v][p] = Vector{};
  }
  const char* weights = block.weights;
  const int64_t group_stride = block.group_stride;
  for (int source = 0; source < block.operand_count; ++source) {
    const Operand& operand = block.operands[source];
    const char* windows[kPixels];
    IVYOLO_UNROLLED(p, kPixels) windows[p] = operand.windows[first + p];
    const int32_t *term = operand.terms, *end = term + operand.term_count;
    const auto add_term = [&](auto& turn) __attribute__((always_inline)) {
      Vector w[kVectors];
      IVYOLO_UNROLLED(v, kVectors) {
        w[v] = Simd::load<Element::kFloat32>(weights + v / kPerGroup * group_stride +
                                             v % kPerGroup * sizeof(Vector));
      }
      const int64_t at = *term++;
      IVYOLO_UNROLLED(p, kPixels) {
        if constexpr (kVectors == 1) {
          Simd::dot<kElement>(turn[0][p], windows[p] + at, w[0]);
        } else {
          const Vector word = Simd::broadcast(windows[p] + at);
          IVYOLO_UNROLLED(v, kVectors) Simd::dot<kElement>(turn[v][p], word, w[v]);
        }
      }
      weights += kGroup * kWord;
    };
    if (operand.term_count % kTurns) add_term(sums[0]);
    if (source == 0) {
      const int spacing = at_most(operand.term_count / (kTurns * kVectors * kPiecesPerVector), 4);
      for (int piece = 0; piece < pieces; ++piece) {
        between(piece);
        for (int i = 0; i < spacing; ++i) {
          IVYOLO_UNROLLED(t, kTurns) add_term(sums[t]);
        }
      }
    }
    while (term != end) {
      IVYOLO_UNROLLED(t, kTurns) add_term(sums[t]);
    }
  }
  IVYOLO_UNROLLED(v, kVectors) IVYOLO_UNROLLED(p, kPixels) {
    if constexpr (kElement == Element::kUint8) {
      auto total = Simd::Integers(sums[0][v][p]);
      if constexpr (kTurns == 2) total += Simd::Integers(sums[1][v][p]);
      result[v][p] = __builtin_convertvector(total, Vector);
    } else {
      result[v][p] = kTurns == 2 ? sums[0][v][p] + sums[kTurns - 1][v][p] : sums[0][v][p];
    }
  }
}

// A depthwise filter or a max-pool: each output channel reads the same channel of the sources.
template <Element kElement, bool kMax>
void filter_channels(const Block& block, int first, Sums& result) {
  for (int v = 0; v < block.vectors; ++v) {
    const char* weights =
        block.weights + v / kPerGroup * block.group_stride + v % kPerGroup * sizeof(Vector);
    Vector sums[kPixels];
    IVYOLO_UNROLLED(p, kPixels) {
      sums[p] = Vector{} - (kMax ? std::numeric_limits<float>::infinity() : 0.f);
    }
    for (int source = 0; source < block.operand_count; ++source) {
      const Operand& operand = block.operands[source];
      const char* windows[kPixels];
      IVYOLO_UNROLLED(p, kPixels) windows[p] = operand.windows[first + p];
      for (int term = 0; term < operand.term_count; ++term, weights += kGroup * kWord) {
        const int64_t at = operand.terms[term] + v * kVectorBytes<kElement>;
        const Vector w = kMax ? Vector{} : Simd::load<Element::kFloat32>(weights);
        IVYOLO_UNROLLED(p, kPixels) {
          const Vector x = Simd::load<kElement>(windows[p] + at);
          sums[p] = kMax ? Simd::max(sums[p], x) : sums[p] + x * w;
        }
      }
    }
    IVYOLO_UNROLLED(p, kPixels) result[v][p] = sums[p];
  }
}

// Turns a tile of sums into stored values.
template <Element kOut, Activation kActivation, bool kResidual>
class Finisher {
  // Bytes are coarse enough for SiLU to be read from a table, where registers can hold one.
  static constexpr bool kByTable =
      Simd::kHasSiluTable && kOut == Element::kUint8 && kActivation == Activation::kSilu;

 public:
  IVYOLO_INLINE Finisher(const Block& block, int vectors)
      : block_(block), table_(block.out_scale, block.out_zero) {
    // What is linear in the output's scale moves into the sums' scale and bias.
    const float gain = kByTable ? Simd::SiluTable::kStepsPerUnit : kLinear ? block.out_scale : 1;
    const float offset = kActivation == Activation::kNone ? block.out_zero : 0;
    for (int v = 0; v < vectors; ++v) {
      scales_[v] = Simd::load<Element::kFloat32>(block.scales + v * kGroup / kPerGroup) * gain;
      biases_[v] =
          Simd::load<Element::kFloat32>(block.biases + v * kGroup / kPerGroup) * gain + offset;
    }
  }

  IVYOLO_INLINE void operator()(int first, const Sums& tile, unsigned piece) const {
    const int v = piece / kPiecesPerVector, offset = piece % kPiecesPerVector * kPiecePixels;
    const Vector* sums = tile[v] + offset;
    first += offset;
    const int at = v * kVectorBytes<kOut>;
    const float residual_scale = block_.residual_scale * block_.out_scale;
    Vector ys[kPiecePixels];
    IVYOLO_UNROLLED(p, kPiecePixels) {
      Vector y = sums[p] * scales_[v] + biases_[v];
      if constexpr (kByTable) {
        y = table_(y);
      } else if constexpr (kActivation == Activation::kSilu) {
        y = silu<kOut>(y);
        if constexpr (kOut == Element::kUint8) y = y * block_.out_scale + block_.out_zero;
      } else if constexpr (kActivation == Activation::kRelu) {
        y = Simd::max(Vector{}, y);
        if constexpr (kOut == Element::kUint8) y += block_.out_zero;
      }
      if constexpr (kResidual) {
        y += Simd::load<kOut>(block_.residuals[first + p] + at) * residual_scale;
      }
      ys[p] = y;
    }
    Simd::store_tile<kOut>(block_.outs + first, at, ys);
  }

 private:
  static constexpr bool kLinear = kActivation != Activation::kSilu;
  const Block block_;
  const Simd::SiluTable table_;
  Vector scales_[kMaxVectors], biases_[kMaxVectors];
};

using Accumulate = void (*)(const Block&, int first, Sums&);

// Any filter: each tile's sums pass through memory on their way to the finisher.
template <Element kOut, Activation kActivation, bool kResidual>
void run_tiles(const Block& block, int count, Accumulate accumulate) {
  const Finisher<kOut, kActivation, kResidual> finish(block, block.vectors);
  for (int first = 0; first < count; first += kPixels) {
    Sums sums;
    accumulate(block, first, sums);
    for (int piece = 0; piece < block.vectors * kPiecesPerVector; ++piece)
      finish(first, sums, piece);
  }
}

// The commonest filter, a convolution with SiLU, in one loop.
template <Element kElement, int kVectors, bool kResidual>
void run_silu_tiles(const Block& shared, int count) {
  const Block block = shared;  // a copy, which the stores cannot alias
  const Finisher<kElement, Activation::kSilu, kResidual> finish(block, kVectors);
  constexpr int kPieces = kVectors * kPiecesPerVector;
  Sums sums;
  if constexpr (kVectors > 1 && kElement != Element::kFloat32) {
    // Each tile is finished among the next one's multiply-adds, which leave other units idle.
    for (int first = 0; first < count; first += kPixels) {
      const auto finish_last = [&](int piece) __attribute__((always_inline)) {
        finish(first - kPixels, sums, piece);
      };
      convolve<kElement, kVectors>(block, first, sums, first ? kPieces : 0, finish_last);
    }
    for (int piece = 0; piece < kPieces; ++piece) finish(count - kPixels, sums, piece);
  } else {
    for (int first = 0; first < count; first += kPixels) {
      convolve<kElement, kVectors>(block, first, sums, 0, [](int) {});
      IVYOLO_UNROLLED(piece, kPieces) finish(first, sums, piece);
    }
  }
}

template <Element kElement, int kVectors>
void convolve_tile(const Block& block, int first, Sums& result) {
  convolve<kElement, kVectors>(block, first, result, 0, [](int) {});
}
