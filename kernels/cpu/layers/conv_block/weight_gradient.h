// The gradient of the weights:
//
//   grad[output][tap, input] = the sum over pixels of grad_y[pixel][output] * x[pixel + tap][input]
//
// This is the plan's tile with the roles exchanged. Its "pixels" are the weights of one output, its
// "terms" are pixels, and its "weights" are the gradient of y.
//
// By row pairs the sums are those of the four rows w, each a section of its own. Their "weights"
// are the gradients of m: those of the upper row, of both rows' sum, of their difference, and (but
// for its sign) of the lower row.

// One thread's sums, as [groups, sections, weights of a section, 16] floats.
template <Element kElement>
class WeightGradient {
 public:
  StagedSources<kElement, true> staged;

  WeightGradient(const ConvShape& shape, const StagedGradient<kElement>& grad_y, int64_t band_rows,
                 float* sums)
      : staged(shape, band_rows),
        shape_(shape),
        pairs_(shape, band_rows, staged.row_bytes),
        partner_(grad_y.image_bytes),
        below_(grad_y.row_bytes),
        rows_(padded_rows(shape)),
        sums_(sums),
        words_(Simd::kTileGroups * kMostPixels * kGroup) {
    std::fill_n(sums, size(shape), 0.f);
    const int64_t run = shape.weights_per_output() / shape.kernel_size;
    const int64_t step = shape.depthwise ? staged.pixel_bytes : kWord;
    const char* origin = shape.by_row_pairs ? pairs_.data() : staged.data();
    for (int ky = 0; ky < weight_rows(shape); ++ky) {
      for (int64_t i = 0; i < run; ++i) taps_.push_back(origin + ky * staged.row_bytes + i * step);
      if (shape.by_row_pairs) taps_.resize((ky + 1) * rows_, origin);
    }
    taps_.resize(sections(shape) * rows_, origin);
    for (int64_t row = 0; row < band_rows; row += shape.rows_at_once()) {
      for (int64_t x = 0; x < shape.out_width; ++x) {
        windows_.push_back(int32_t(staged.window(row, x)));
        gradients_.push_back(grad_y.at(0, row, x));
      }
    }
  }

  static int64_t size(const ConvShape& shape) {
    return shape.groups * sections(shape) * padded_rows(shape) * kGroup;
  }

  void read(const Band& band) {
    staged.read(band);
    if (shape_.by_row_pairs) pairs_.compute(staged.data(), band);
  }

  // Adds the band that has been read.
  void add(const Band& band, Prefetcher& prefetcher) const {
    const int64_t pixels = ceil_div(band.rows, shape_.rows_at_once()) * shape_.out_width;
    const int64_t chunks = ceil_div(pixels, kMostPixels);
    for (int64_t chunk = 0; chunk < chunks; ++chunk) {
      const int64_t first = pixels * chunk / chunks, count = pixels * (chunk + 1) / chunks - first;
      for_blocks(shape_.groups, [&](int64_t first_group, int groups) {
        for (int section = 0; section < sections(shape_); ++section) {
          gather_words(first, count, first_group, groups, section);
          const char** taps = const_cast<const char**>(&taps_[section * rows_]);
          const Operand operand{taps, &windows_[first], int(count)};
          const Block block = block_of(operand, reinterpret_cast<const char*>(&words_[0]), groups);
          float* sums = sums_ + (first_group * sections(shape_) + section) * rows_ * kGroup;
          if (shape_.depthwise) return add_depthwise(block, first_group, sums, prefetcher);
          with_vectors(groups, [&](auto n) { add_block<n()>(block, sums, prefetcher); });
        }
      });
    }
  }

  // Adds up one group of `parts` threads' sums, which lie one after another, into `gradient`.
  static void write(const ConvShape& shape, float* sums, int64_t parts, int64_t group,
                    float* gradient) {
    const int64_t rows = section_rows(shape), section_size = padded_rows(shape) * kGroup;
    const int64_t per_output = shape.weights_per_output();
    const int64_t lanes = at_most<int64_t>(shape.outputs - group * kGroup, kGroup);
    sums += group * sections(shape) * section_size, gradient += group * kGroup * per_output;
    for (int64_t first = 0; first < rows; first += kMostPixels) {
      const int64_t count = at_most(kMostPixels, rows - first);
      float* const totals = sums + first * kGroup;
      for (int64_t part = 1; part < parts; ++part) {
        for (int section = 0; section < sections(shape); ++section) {
          float* total = totals + section * section_size;
          const float* other = total + part * size(shape);
          IVYOLO_FOR_LANES(i, count * kGroup) total[i] += other[i];
        }
      }
      if (shape.by_row_pairs) {  // from the gradients of w to those of g
        float *w0 = totals, *w1 = w0 + section_size, *w2 = w1 + section_size;
        const float* w3 = w2 + section_size;
        IVYOLO_FOR_LANES(i, count * kGroup) {
          const float shared = (w1[i] + w2[i]) / 2;
          w0[i] += shared, w1[i] -= shared, w2[i] = shared - w3[i];
        }
      }
      for (int64_t section = 0; section < per_output / rows; ++section) {
        for (int64_t lane = 0; lane < lanes; ++lane) {
          float* to = gradient + lane * per_output + section * rows + first;
          const float* from = totals + section * section_size + lane;
          for (int64_t i = 0; i < count; ++i) to[i] = from[i * kGroup];
        }
      }
    }
  }

 private:
  static constexpr int64_t kMostPixels = 128;  // in a chunk, whose words stay in the L1 cache

  static int sections(const ConvShape& shape) { return shape.by_row_pairs ? kPairRows : 1; }
  static int64_t section_rows(const ConvShape& shape) {
    return shape.weights_per_output() / (shape.by_row_pairs ? shape.kernel_size : 1);
  }
  static int64_t padded_rows(const ConvShape& shape) {
    return ceil_div(section_rows(shape), kPixels) * kPixels;
  }

  // Lays a chunk of the gradient of y out as a block's weights, with the two images paired.
  void gather_words(int64_t first, int64_t count, int64_t first_group, int groups,
                    int section) const {
    const char* const* pixels = &gradients_[first];
    const int64_t partner = partner_, below = below_;
    const auto gather = [&](const auto& words_at) __attribute__((always_inline)) {
      float* to = words_;
      for (int64_t group = first_group; group < first_group + groups; ++group) {
        for (int64_t p = 0; p < count; ++p) {
          for (int c = 0; c < kGroup; c += kWidth, to += kWidth) {
            Simd::store<kFloat>(to, words_at(pixels[p] + (group * kGroup + c) * kBytes<kElement>));
          }
        }
      }
    };
    if (section == 0 || section == 3) {
      return gather([=, row = section ? below : 0](const char* at) {
        return Simd::load_words<kElement>(at + row, at + row + partner, kWidth);
      });
    }
    gather([=, sign = section == 1 ? 1.f : -1.f](const char* at) {
      const auto both_rows = [=](const char* upper) {
        return Simd::load<kElement>(upper) + sign * Simd::load<kElement>(upper + below);
      };
      return Simd::to_words<kElement>(both_rows(at), both_rows(at + partner));
    });
  }

  // Adds vector `v` of a tile to a block's `sums` from row `first` on.
  IVYOLO_INLINE void accumulate(const Vector (&tile)[kPixels], float* sums, int v,
                                int64_t first) const {
    sums += (v / kPerGroup * sections(shape_) * rows_ + first) * kGroup + v % kPerGroup * kWidth;
    IVYOLO_UNROLLED(p, kPixels) {
      Simd::store<kFloat>(sums + p * kGroup, Simd::load<kFloat>(sums + p * kGroup) + tile[p]);
    }
  }

  template <int kVectors>
  __attribute__((noinline)) void add_block(Block block, float* sums, Prefetcher& prefetcher) const {
    block.operand_count = 1;

    const int64_t lines = prefetcher.lines_for(block.operands->term_count * kVectors * kPixels);
    for (int first = 0; first < rows_; first += kPixels) {
      prefetcher.fetch(lines);
      Sums tile;
      convolve<kElement, kVectors>(block, first, tile, 0, [](int) {});
      IVYOLO_UNROLLED(v, kVectors) accumulate(tile[v], sums, v, first);
    }
  }

  // Each output has an input of its own, so a vector of words is read where one was broadcast.
  void add_depthwise(const Block& block, int64_t first_group, float* sums,
                     Prefetcher& prefetcher) const {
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
        accumulate(tile, sums, v, first);
      }
    }
  }

  const ConvShape& shape_;
  const PairedRows<kElement> pairs_;
  const int64_t partner_;  // the bytes from the gradient of a band's first image to its second's
  const int64_t below_;    // and from one of its rows to the next
  const int64_t rows_;     // of a section
  float* const sums_;
  const Buffer<float> words_;
  std::vector<const char*> taps_;       // where each weight's input lies in the first window
  std::vector<int32_t> windows_;        // of each pixel of a band, from the first
  std::vector<const char*> gradients_;  // of each pixel of a band
};
