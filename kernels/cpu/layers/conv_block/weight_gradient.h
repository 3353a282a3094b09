// The gradient of the weights:
//
//   grad[output][tap, input] = the sum over pixels of grad_y[pixel][output] * x[pixel + tap][input]
//
// This is the plan's tile with the roles exchanged. Its "pixels" are the weights of one output, its
// "terms" are pixels, and its "weights" are the gradient of y.

// One thread's sums, as [groups, weights of an output, 16] floats.
template <Element kElement>
class WeightGradient {
 public:
  StagedSources<kElement, true> staged;

  WeightGradient(const ConvShape& shape, const StagedGradient<kElement>& grad_y, int64_t band_rows,
                 float* sums)
      : staged(shape, band_rows),
        shape_(shape),
        partner_(grad_y.image_bytes),
        rows_(padded_rows(shape)),
        sums_(sums),
        words_(Simd::kTileGroups * kMostPixels * kGroup) {
    std::fill_n(sums, size(shape), 0.f);
    const int64_t run = shape.weights_per_output() / shape.kernel_size;
    const int64_t step = shape.depthwise ? staged.pixel_bytes : kWord;
    for (int ky = 0; ky < shape.kernel_size; ++ky) {
      for (int64_t i = 0; i < run; ++i) {
        taps_.push_back(staged.data() + ky * staged.row_bytes + i * step);
      }
    }
    taps_.resize(rows_, taps_[0]);
    for (int64_t row = 0; row < band_rows; ++row) {
      for (int64_t x = 0; x < shape.out_width; ++x) {
        windows_.push_back(int32_t(staged.window(row, x)));
        gradients_.push_back(grad_y.at(0, row, x));
      }
    }
  }

  static int64_t padded_rows(const ConvShape& shape) {
    return ceil_div(shape.weights_per_output(), kPixels) * kPixels;
  }
  static int64_t size(const ConvShape& shape) { return shape.groups * padded_rows(shape) * kGroup; }

  // Adds the band that is staged.
  void add(const Band& band, Prefetcher& prefetcher) const {
    const int64_t pixels = band.rows * shape_.out_width, chunks = ceil_div(pixels, kMostPixels);
    for (int64_t chunk = 0; chunk < chunks; ++chunk) {
      const int64_t first = pixels * chunk / chunks, count = pixels * (chunk + 1) / chunks - first;
      const Operand operand{const_cast<const char**>(taps_.data()), &windows_[first], int(count)};
      for_blocks(shape_.groups, [&](int64_t first_group, int groups) {
        gather_words(first, count, first_group, groups);
        const Block block = block_of(operand, reinterpret_cast<const char*>(&words_[0]), groups);
        if (shape_.depthwise) return add_depthwise(block, first_group, prefetcher);
        with_vectors(groups, [&](auto n) { add_block<n()>(block, first_group, prefetcher); });
      });
    }
  }

  // Adds up one group of `parts` threads' sums, which lie one after another, into `gradient`.
  static void write(const ConvShape& shape, float* sums, int64_t parts, int64_t group,
                    float* gradient) {
    const int64_t rows = shape.weights_per_output();
    const int64_t lanes = at_most<int64_t>(shape.outputs - group * kGroup, kGroup);
    sums += group * padded_rows(shape) * kGroup, gradient += group * kGroup * rows;
    for (int64_t first = 0; first < rows; first += kMostPixels) {
      const int64_t count = at_most(kMostPixels, rows - first);
      float* total = sums + first * kGroup;
      for (int64_t part = 1; part < parts; ++part) {
        const float* other = total + part * size(shape);
        IVYOLO_FOR_LANES(i, count * kGroup) total[i] += other[i];
      }
      for (int64_t lane = 0; lane < lanes; ++lane) {
        for (int64_t i = 0; i < count; ++i) {
          gradient[lane * rows + first + i] = total[i * kGroup + lane];
        }
      }
    }
  }

 private:
  static constexpr int64_t kMostPixels = 128;  // in a chunk, whose words stay in the L1 cache

  // Lays a chunk of the gradient of y out as a block's weights, with the two images paired.
  void gather_words(int64_t first, int64_t count, int64_t first_group, int groups) const {
    float* to = words_;
    const char* const* pixels = &gradients_[first];
    const int64_t partner = partner_;
    for (int64_t group = first_group; group < first_group + groups; ++group) {
      for (int64_t p = 0; p < count; ++p) {
        for (int c = 0; c < kGroup; c += kWidth, to += kWidth) {
          const char* low = pixels[p] + (group * kGroup + c) * kBytes<kElement>;
          Simd::store<kFloat>(to, Simd::load_words<kElement>(low, low + partner, kWidth));
        }
      }
    }
  }

  // Adds vector `v` of a block's tile to the sums from row `first` on.
  IVYOLO_INLINE void accumulate(const Vector (&tile)[kPixels], int64_t first_group, int v,
                                int64_t first) const {
    float* sums =
        sums_ + ((first_group + v / kPerGroup) * rows_ + first) * kGroup + v % kPerGroup * kWidth;
    IVYOLO_UNROLLED(p, kPixels) {
      Simd::store<kFloat>(sums + p * kGroup, Simd::load<kFloat>(sums + p * kGroup) + tile[p]);
    }
  }

  template <int kVectors>
  __attribute__((noinline)) void add_block(Block block, int64_t first_group,
                                           Prefetcher& prefetcher) const {
    block.operand_count = 1;
    const int64_t lines = prefetcher.lines_for(block.operands->term_count * kVectors * kPixels);
    for (int first = 0; first < rows_; first += kPixels) {
      prefetcher.fetch(lines);
      Sums tile;
      convolve<kElement, kVectors>(block, first, tile, 0, [](int) {});
      IVYOLO_UNROLLED(v, kVectors) accumulate(tile[v], first_group, v, first);
    }
  }

  // Each output has an input of its own, so a vector of words is read where one was broadcast.
  void add_depthwise(const Block& block, int64_t first_group, Prefetcher& prefetcher) const {
    const Operand operand = *block.operands;
    const int64_t lines = prefetcher.lines_for(operand.term_count * kPixels);
    for (int v = 0; v < block.vectors; ++v) {
      const char* words =
          block.weights + v / kPerGroup * block.group_stride + v % kPerGroup * sizeof(Vector);
      const int64_t channel = (first_group * kGroup + v * kWidth) * kWord;
      for (int first = 0; first < rows_; first += kPixels) {
        prefetcher.fetch(lines);
        Vector tile[kPixels] = {};
        for (int term = 0; term < operand.term_count; ++term) {
          const Vector grad = Simd::load<kFloat>(words + term * kGroup * kWord);
          const int64_t at = operand.terms[term] + channel;
          IVYOLO_UNROLLED(p, kPixels) {
            Simd::dot<kElement>(tile[p], Simd::load<kFloat>(operand.windows[first + p] + at), grad);
          }
        }
        accumulate(tile, first_group, v, first);
      }
    }
  }

  const ConvShape& shape_;
  const int64_t partner_;  // the bytes from the gradient of a band's first image to its second's
  const int64_t rows_;
  float* const sums_;
  const Buffer<float> words_;
  std::vector<const char*> taps_;       // where each weight's input lies in the first window
  std::vector<int32_t> windows_;        // of each pixel of a band, from the first
  std::vector<const char*> gradients_;  // of each pixel of a band
};
