// The plan's tiles, run over a band. The convolution and the gradient of its sources are both a
// Product: the latter convolves the gradient of y with the weights transposed.

// Where one vector of a product's channels goes.
struct Target {
  char* data;
  int64_t pixel_stride;
  int lanes;
};

// Appends the targets of `channels` channels, which take up whole groups.
template <Element kElement>
void add_targets(std::vector<Target>& targets, char* data, int64_t pixel_stride, int64_t channels) {
  for (int64_t c = 0; c < ceil_div(channels, kGroup) * kGroup; c += kWidth) {
    targets.push_back({data + c * kBytes<kElement>, pixel_stride, lanes_from(c, channels)});
  }
}

// Calls body(first group, groups) for as few blocks as the registers allow, all of a similar size.
template <class Body>
IVYOLO_INLINE void for_blocks(int64_t groups, const Body& body) {
  const int64_t blocks = ceil_div(groups, Simd::kTileGroups);
  for (int64_t block = 0; block < blocks; ++block) {
    const int64_t first = groups * block / blocks;
    body(first, int(groups * (block + 1) / blocks - first));
  }
}

// A block of one operand, whose `weights` are [groups, terms, 16] words.
IVYOLO_INLINE Block block_of(const Operand& operand, const char* weights, int groups) {
  Block block{};
  block.operands = &operand;
  block.operand_count = 1;
  block.vectors = groups * kPerGroup;
  block.weights = weights;
  block.group_stride = int64_t{operand.term_count} * kGroup * kWord;
  return block;
}

template <Element kElement>
class Product {
 public:
  // `weights` is [groups, terms, 16] words. By row pairs, a quarter of the terms is for each row.
  Product(const ConvShape& shape, const float* weights)
      : shape_(shape), weights_(reinterpret_cast<const char*>(weights)) {}

  // `offset` is where the term lies in a window.
  void add_term(int64_t offset) { terms_.push_back(int32_t(offset)); }

  // `place` counts the targets' pixels. By row pairs only the upper rows' pixels are added.
  void add_pixel(const char* window, int64_t place) {
    windows_.push_back(window);
    places_.push_back(int32_t(place));
  }

  // Computes the first `rows` of `columns` pixels each. `biases` may be null.
  void run(int64_t rows, int64_t columns, const std::vector<Target>& targets, const float* biases,
           Prefetcher& prefetcher) {
    windows_.resize(places_.size() + kPixels, windows_[0]);  // the last tile may overhang
    for_blocks(targets.size() / kPerGroup, [&](int64_t first_group, int groups) {
      Operand operand{windows_.data(), terms_.data(), int(terms_.size())};
      const char* weights = weights_ + first_group * terms_.size() * kGroup * kWord;
      const Block block = block_of(operand, weights, groups);
      const Results results{&targets[first_group * kPerGroup],
                            biases ? biases + first_group * kGroup : nullptr, places_.data()};
      if (shape_.depthwise) {  // each block reads its own channels
        shifted_terms_ = terms_;
        for (int32_t& term : shifted_terms_) term += first_group * kGroup * kBytes<kElement>;
        operand.terms = shifted_terms_.data();
      }
      with_vectors(groups, [&](auto n) {
        if (shape_.by_row_pairs) return run_pairs<n()>(block, rows, columns, results, prefetcher);
        shape_.depthwise ? run_block<n(), true>(block, rows * columns, results, prefetcher)
                         : run_block<n(), false>(block, rows * columns, results, prefetcher);
      });
    });
  }

 private:
  struct Results {
    const Target* targets;
    const float* biases;
    const int32_t* places;

    // Stores sum(v, p) `shift` places beyond each of the tile's pixels that is below `count`.
    template <int kVectors, class Sum>
    IVYOLO_INLINE void store(int first, int64_t count, int64_t shift, const Sum& sum) const {
      IVYOLO_UNROLLED(v, kVectors) {
        const Target target = targets[v];
        char* data = target.data + shift * target.pixel_stride;
        const auto at = [&](int p) { return data + places[first + p] * target.pixel_stride; };
        if (!biases && target.lanes == kWidth && first + kPixels <= count) {
          IVYOLO_UNROLLED(p, kPixels) Simd::store<kElement>(at(p), sum(v, p));
          continue;
        }
        Vector bias{};
        if (biases) bias = Simd::load<kFloat>(biases + v * kWidth, target.lanes);
        IVYOLO_UNROLLED(p, kPixels) {
          if (first + p < count) Simd::store<kElement>(at(p), sum(v, p) + bias, target.lanes);
        }
      }
    }
  };

  template <int kVectors, bool kDepthwise>
  __attribute__((noinline)) static void run_block(const Block& shared, int64_t count,
                                                  Results results, Prefetcher& prefetcher) {
    Block block = shared;  // a copy, which the stores cannot alias
    block.operand_count = 1;
    const int64_t lines = prefetcher.lines_for(block.operands->term_count * kVectors * kPixels);
    for (int first = 0; first < count; first += kPixels) {
      prefetcher.fetch(lines);
      Sums sums;
      if constexpr (kDepthwise) {
        filter_channels<kElement, false>(shared, first, sums);
      } else {
        convolve<kElement, kVectors>(block, first, sums, 0, [](int) {});
      }
      results.template store<kVectors>(first, count, 0, [&](int v, int p) { return sums[v][p]; });
    }
  }

  template <int kVectors>
  __attribute__((noinline)) static void run_pairs(const Block& shared, int64_t rows,
                                                  int64_t columns, Results results,
                                                  Prefetcher& prefetcher) {
    const Operand whole = *shared.operands;
    const int terms = whole.term_count / kPairRows;
    const int64_t upper_count = ceil_div(rows, 2) * columns, lower_count = rows / 2 * columns;
    const int64_t lines = prefetcher.lines_for(terms * kVectors * kPixels);
    Block block = shared;
    block.operand_count = 1;
    for (int first = 0; first < upper_count; first += kPixels) {
      Sums m[kPairRows];
      _Pragma("GCC unroll 1") for (int i = 0; i < kPairRows; ++i) {
        prefetcher.fetch(lines);
        const Operand operand{whole.windows, whole.terms + i * terms, terms};
        block.operands = &operand;
        block.weights = shared.weights + int64_t{i} * terms * kGroup * kWord;
        convolve<kElement, kVectors>(block, first, m[i], 0, [](int) {});
      }
      results.template store<kVectors>(first, upper_count, 0, [&](int v, int p) {
        return m[0][v][p] + m[1][v][p] + m[2][v][p];
      });
      results.template store<kVectors>(first, lower_count, columns, [&](int v, int p) {
        return m[1][v][p] - m[2][v][p] - m[3][v][p];
      });
    }
  }

  const ConvShape& shape_;
  const char* weights_;
  std::vector<int32_t> terms_, shifted_terms_, places_;
  std::vector<const char*> windows_;
};

// Writes one group of a depthwise filter's weights for `taps`, as [taps, 16] floats.
void pack_depthwise(const ConvShape& shape, int64_t group, const std::vector<int>& taps,
                    float* packed) {
  for (const int tap : taps) {
    for (int64_t c = group * kGroup; c < (group + 1) * kGroup; ++c) {
      *packed++ = c < shape.outputs ? shape.weights[c * shape.weights_per_output() + tap] : 0;
    }
  }
}
