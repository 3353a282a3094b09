// The functions of `Kernels`: each works out a task's addresses, and picks the loop of tiles.h that
// suits it. Included after tiles.h, once for each instruction set.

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
  if (convolves && in == out && step.activation == Activation::kSilu) {
    return with_element(in, [&](auto element) {
      constexpr Element kElement = element();
      with_vectors(task.groups, [&](auto n) {
        step.residual ? run_silu_tiles<kElement, n(), true>(block, count)
                      : run_silu_tiles<kElement, n(), false>(block, count);
      });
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
  int at = 0;
  if (kOut == Element::kUint8 && scale == 1 && zero == 0 && filled) {
    at = int(filled / kBytes * kBytes);
    memcpy(out, image, at);
    out += at;
  }
  for (const int end = step.out.width * 4; at < end; at += kBytes, out += kVectorBytes<kOut>) {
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
