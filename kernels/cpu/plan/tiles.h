// The plan's inner loops, written once and compiled for each instruction set. The including file
// first defines `Simd`, its registers and instructions, and includes this inside a namespace of
// its own.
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
using Sums = Vector[kMaxVectors][kPixels];

template <Element kElement>
constexpr int kVectorBytes = sizeof(Vector) / (kElement == Element::kFloat32    ? 1
                                               : kElement == Element::kBFloat16 ? 2
                                                                                : 4);

// Unrolled loops have constant indices, which is what keeps arrays in registers.
#define IVYOLO_UNROLLED(index, count) \
  _Pragma("GCC unroll 16") for (int index = 0; index < (count); ++index)

// silu(z) = z / (1 + 2^x) with x = -z * log2(e). 2^x is 2^floor(x) times a minimax polynomial in
// the fraction, whose degree suits the type in which the result is stored. The relative errors are
// 2e-3 for bytes, 1e-4 for bfloat16 and 2e-7 for float32.
template <Element kOut>
IVYOLO_INLINE Vector silu(Vector z) {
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
  const Vector denominator = 1.f + Simd::times_power_of_two(power, x);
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

template <Element kElement, int kVectors>
IVYOLO_INLINE void convolve(const Block& block, int first, Sums& result) {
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
        const Vector word = Simd::broadcast(windows[p] + at);
        IVYOLO_UNROLLED(v, kVectors) Simd::dot<kElement>(turn[v][p], word, w[v]);
      }
      weights += kGroup * kWord;
    };
    if (operand.term_count % kTurns) add_term(sums[0]);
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

  IVYOLO_INLINE void operator()(int first, int v, const Vector (&sums)[kPixels]) const {
    const int at = v * kVectorBytes<kOut>;
    const float residual_scale = block_.residual_scale * block_.out_scale;
    Vector ys[kPixels];
    IVYOLO_UNROLLED(p, kPixels) {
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
    for (int v = 0; v < block.vectors; ++v) finish(first, v, sums[v]);
  }
}

// The commonest filter, a convolution with SiLU and no residual, whose sums stay in registers.
template <Element kElement, int kVectors>
void run_silu_tiles(const Block& shared, int count) {
  const Block block = shared;  // a copy, which the stores cannot alias
  const Finisher<kElement, Activation::kSilu, false> finish(block, kVectors);
  for (int first = 0; first < count; first += kPixels) {
    Sums sums;
    convolve<kElement, kVectors>(block, first, sums);
    IVYOLO_UNROLLED(v, kVectors) finish(first, v, sums[v]);
  }
}

template <Element kElement, int kVectors>
void convolve_tile(const Block& block, int first, Sums& result) {
  convolve<kElement, kVectors>(block, first, result);
}

// Calls `body` with the number of vectors in a block's groups as a compile-time constant.
template <class Body>
IVYOLO_INLINE auto with_vectors(int groups, const Body& body) {
  if constexpr (Simd::kTileGroups == 3) {
    if (groups == 3) return body(std::integral_constant<int, 3>{});
    if (groups == 2) return body(std::integral_constant<int, 2>{});
  }
  return body(std::integral_constant<int, kPerGroup>{});
}

template <Element kElement>
Accumulate accumulator_for(FilterKind kind, int groups) {
  if (kind == FilterKind::kDepthwise) return filter_channels<kElement, false>;
  if (kind == FilterKind::kMaxPool) return filter_channels<kElement, true>;
  return with_vectors(groups, [](auto n) -> Accumulate { return convolve_tile<kElement, n()>; });
}

template <Element kOut, bool kResidual>
auto* runner_for(Activation activation) {
  if (activation == Activation::kSilu) return run_tiles<kOut, Activation::kSilu, kResidual>;
  if (activation == Activation::kRelu) return run_tiles<kOut, Activation::kRelu, kResidual>;
  return run_tiles<kOut, Activation::kNone, kResidual>;
}

// Calls `body` with the element as a compile-time constant.
template <class Body>
IVYOLO_INLINE auto with_element(Element element, const Body& body) {
  if (element == Element::kUint8) return body(std::integral_constant<Element, Element::kUint8>{});
  if constexpr (Simd::kHasBFloat16) {
    if (element == Element::kBFloat16) {
      return body(std::integral_constant<Element, Element::kBFloat16>{});
    }
  }
  return body(std::integral_constant<Element, Element::kFloat32>{});
}

// Writes the task's output pixels as row << 16 | column, and repeats the last to fill its tile.
// Returns their number with the repeats.
int list_pixels(const Filter& step, const FilterTask& task, const Call& call, uint32_t* pixels) {
  if (step.pixel_list) {
    const uint32_t* all = in_arena<PixelList>(call, *step.pixel_list)->items();
    memcpy(pixels, all + task.first_pixel, task.pixels * sizeof(uint32_t));
  } else {
    const int width = step.out.width;
    uint32_t row = task.first_pixel / width, column = task.first_pixel % width;
    for (int done = 0; done < task.pixels; ++row, column = 0) {
      const int count = at_most<int>(width - column, task.pixels - done);
      IVYOLO_FOR_LANES(i, count) pixels[done + i] = (row << 16 | column) + i;
      done += count;
    }
  }
  int count = task.pixels;
  for (; count % kPixels; ++count) pixels[count] = pixels[count - 1];
  return count;
}

void locate(const View& view, const char* origin, const uint32_t* pixels, int count,
            uint32_t stride, const char** addresses) {
  const uint32_t shift = view.upsampled;
  const uint64_t row_stride = view.row_stride, pixel_stride = view.pixel_stride;
  IVYOLO_FOR_LANES(i, count) {
    const uint32_t row = (pixels[i] >> 16) * stride >> shift;
    const uint32_t column = (pixels[i] & 0xffff) * stride >> shift;
    addresses[i] = origin + (row * row_stride + column * pixel_stride);
  }
}

void filter(const Filter& step, const FilterTask& task, const Call& call) {
  alignas(64) uint32_t pixels[kMaxChunk];
  const int count = list_pixels(step, task, call, pixels);
  const bool convolves = step.kind == FilterKind::kConvolution;
  const int size = step.kernel_size, radius = size / 2, sources = int(step.sources.size());
  const auto first_channel = [&](const View& view) {
    const int bytes = with_element(view.element, [](auto e) { return kVectorBytes<e()>; });
    return in_arena(call, view.offset) + task.first_group * kPerGroup * bytes;
  };

  int term_count = 0;
  for (const View& view : step.sources) term_count += size * size * (convolves ? view.words : 1);
  const Workspace work(sources, term_count);
  int32_t* term = work.terms;
  Operand* operands = static_cast<Operand*>(alloca(sources * sizeof(Operand)));
  for (int source = 0; source < sources; ++source) {
    const View& view = step.sources[source];
    const int words = convolves ? view.words : 1;
    operands[source] = {work.addresses + (2 + source) * kMaxChunk, term, size * size * words};
    const char* origin = convolves ? in_arena(call, view.offset) : first_channel(view);
    locate(view, origin, pixels, count, step.stride, operands[source].windows);
    for (int dy = -radius; dy <= radius; ++dy) {
      for (int dx = -radius; dx <= radius; ++dx, term += words) {
        const int32_t tap = dy * int32_t(view.row_stride) + dx * int32_t(view.pixel_stride);
        IVYOLO_FOR_LANES(word, words) term[word] = tap + word * kWord;
      }
    }
  }

  Block block;
  block.operands = operands;
  block.operand_count = sources;
  block.vectors = task.groups * kPerGroup;
  block.group_stride = int64_t{term_count} * kGroup * kWord;
  block.weights =
      reinterpret_cast<const char*>(step.weights + task.first_group * block.group_stride);
  block.scales = reinterpret_cast<const float*>(step.scales) + task.first_group * kGroup;
  block.biases = reinterpret_cast<const float*>(step.biases) + task.first_group * kGroup;
  block.outs = work.addresses;
  block.residuals = work.addresses + kMaxChunk;
  block.residual_scale = step.residual_scale;
  block.out_scale = step.out.scale;
  block.out_zero = step.out.zero;
  locate(step.out.view, first_channel(step.out.view), pixels, count, 1, block.outs);
  if (step.residual) {
    locate(*step.residual, first_channel(*step.residual), pixels, count, 1, block.residuals);
  }

  const Element in = step.sources[0].element, out = step.out.view.element;
  if (convolves && in == out && step.activation == Activation::kSilu && !step.residual) {
    return with_element(in, [&](auto element) {
      constexpr Element kElement = element();
      with_vectors(task.groups, [&](auto n) { run_silu_tiles<kElement, n()>(block, count); });
    });
  }
  const Accumulate accumulate = with_element(
      in, [&](auto element) { return accumulator_for<element()>(step.kind, task.groups); });
  const auto run = with_element(out, [&](auto element) {
    return step.residual ? runner_for<element(), true>(step.activation)
                         : runner_for<element(), false>(step.activation);
  });
  run(block, count, accumulate);
}

template <Element kOut>
void convert_row(const Input& step, int row, const Call& call) {
  constexpr int kBytes = kVectorBytes<Element::kUint8>;
  char* out = in_arena(call, step.out.view.offset) + int64_t{row} * step.out.view.row_stride;
  const int64_t filled = row < call.image_height ? int64_t{call.image_width} * 4 : 0;
  const char* image = reinterpret_cast<const char*>(call.image + row * filled);
  const float scale = step.out.scale, zero = step.out.zero;
  for (int at = 0, end = step.out.width * 4; at < end; at += kBytes, out += kVectorBytes<kOut>) {
    char edge[kBytes];
    const char* levels = image + at;
    if (at + kBytes > filled) {
      for (int i = 0; i < kBytes; ++i) edge[i] = at + i < filled ? levels[i] : char(step.blank);
      levels = edge;
    }
    Simd::store<kOut>(out, Simd::load<Element::kUint8>(levels) * scale + zero);
  }
}

void input_row(const Input& step, int row, const Call& call) {
  with_element(step.out.view.element,
               [&](auto element) { convert_row<element()>(step, row, call); });
}

int64_t next_above(const float* logits, int64_t from, int64_t size, const float* thresholds,
                   int64_t channels) {
  constexpr int kWidth = kGroup / kPerGroup;
  uint32_t wanted = ~0u << from % kWidth;
  from -= from % kWidth;
  for (int64_t channel = from % channels; from < size; from += kWidth, wanted = ~0u) {
    uint32_t above = wanted & Simd::greater(Simd::load<Element::kFloat32>(logits + from),
                                            Simd::load<Element::kFloat32>(thresholds + channel));
    if (above) return from + pop_lane(above);
    channel = channel + kWidth == channels ? 0 : channel + kWidth;
  }
  return size;
}
