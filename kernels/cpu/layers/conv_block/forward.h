// The forward pass. The first sweep convolves each band, and sums its moments while it is in the
// cache. The second normalises and activates.

constexpr int64_t kForwardBandBytes = 192 << 10;

template <Element kElement>
class Forward {
 public:
  Forward(int threads, const ConvShape& shape)
      : shape_(shape),
        bands_(threads, shape, 1,
               kForwardBandBytes / (kBytes<kElement> * shape.elements_per_row())),
        row_terms_(shape.depthwise
                       ? shape.kernel_size
                       : ceil_div(shape.kernel_size * shape.inputs, kPerWord<kElement>)),
        terms_(weight_rows(shape) * row_terms_),
        weights_(shape.groups * terms_ * kGroup) {
    parallel_for(threads, shape.groups, 4 * shape.groups * terms_ * kGroup,
                 [&](int64_t begin, int64_t end) {
                   for (int64_t group = begin; group < end; ++group) pack(group);
                 });
  }

  // Writes y, and the statistics if there is a batch norm.
  void convolve() const {
    std::vector<ChannelSums> moments(bands_.parts, ChannelSums(shape_));
    bands_.in_parts(
        [&](int64_t part, int64_t begin, int64_t end) { convolve(begin, end, moments[part]); });
    for (int64_t c = 0; shape_.scale && c < shape_.outputs; ++c) {
      const double mean = total_of(moments, 0, c) / shape_.count;
      const double variance = total_of(moments, 1, c) / shape_.count - mean * mean;
      shape_.statistics[c] = float(mean);
      shape_.statistics[shape_.outputs + c] = float(variance < 0 ? 0 : variance);
    }
  }

  void activate(const Maps& residual, const Maps& out) const {
    const BatchNorm<kElement> norm(shape_);
    bands_.in_parts([&](int64_t, int64_t begin, int64_t end) {
      // Backwards, since the last bands are still in the cache, and the next layer needs the first.
      for (int64_t index = end - 1; index >= begin; --index) {
        const Band band = bands_[index];
        const int64_t image = band.image, pixel = band.top * shape_.out_width;
        norm.activate({shape_.convolved, image, pixel}, {residual, image, pixel},
                      {out, image, pixel}, band.rows * shape_.out_width);
      }
    });
  }

 private:
  // Each row of a window is one run of elements, whose last word is padded with a zero weight.
  void pack(int64_t group) const {
    float* packed = weights_ + group * terms_ * kGroup;
    if (shape_.depthwise) {
      std::vector<int> taps(terms_);
      std::iota(taps.begin(), taps.end(), 0);
      return pack_depthwise(shape_, group, taps, packed);
    }
    const int64_t run = shape_.kernel_size * shape_.inputs, words = row_terms_;
    const int64_t row_bytes = ceil_div(run, 2 * kGroup) * 2 * kGroup * kBytes<kElement> + 64;
    const Buffer<char> buffer(kGroup * row_bytes);
    char* rows = buffer;
    for (int ky = 0; ky < weight_rows(shape_); ++ky) {
      for (int lane = 0; lane < kGroup; ++lane) {
        const int64_t output = group * kGroup + lane, count = output < shape_.outputs ? run : 0;
        for (int64_t i = 0; i < run; i += kWidth) {
          Simd::store<kElement>(rows + lane * row_bytes + i * kBytes<kElement>,
                                load_weights(shape_, output, ky, i, lanes_from(i, count)));
        }
      }
      for (int64_t word = 0; word < words; ++word, packed += kGroup) {
        IVYOLO_UNROLLED(lane, kGroup) {
          memcpy(packed + lane, rows + lane * row_bytes + word * kWord, kWord);
        }
      }
    }
  }

  void convolve(int64_t begin, int64_t end, ChannelSums& moments) const {
    StagedSources<kElement, false> staged(shape_, bands_.rows);
    const PairedRows<kElement> pairs(shape_, bands_.rows, staged.row_bytes);
    Product<kElement> product(shape_, weights_);
    const int64_t term_step = shape_.depthwise ? staged.pixel_bytes : kWord;
    for (int ky = 0; ky < weight_rows(shape_); ++ky) {
      for (int64_t i = 0; i < row_terms_; ++i) {
        product.add_term(ky * staged.row_bytes + i * term_step);
      }
    }
    const int64_t width = shape_.out_width;
    const char* origin = shape_.by_row_pairs ? pairs.data() : staged.data();
    for (int64_t row = 0; row < bands_.rows; row += shape_.rows_at_once()) {
      for (int64_t x = 0; x < width; ++x) {
        product.add_pixel(origin + staged.window(row, x), row * width + x);
      }
    }

    Prefetcher prefetcher;
    std::vector<Target> targets;
    for (int64_t index = begin; index < end; ++index) {
      const Band band = bands_[index];
      const int64_t pixels = band.rows * width;
      staged.read(band);
      if (shape_.by_row_pairs) pairs.compute(staged.data(), band);
      prefetcher.restart(pixels * terms_ * shape_.groups * kPerGroup / shape_.rows_at_once());
      if (index + 1 < end) staged.announce(bands_[index + 1], prefetcher);
      const Run<kElement> y(shape_.convolved, band.image, band.top * width);
      targets.clear();
      add_targets<kElement>(targets, y.data, y.stride, shape_.outputs);
      product.run(band.rows, width, targets, shape_.scale ? nullptr : shape_.bias, prefetcher);
      if (shape_.scale) add_moments(shape_, y, pixels, moments);
    }
  }

  const ConvShape& shape_;
  const Bands bands_;
  const int64_t row_terms_, terms_;
  const Buffer<float> weights_;  // [groups, terms, 16] words
};

void forward(int threads, const ConvBlock& block, const Maps& residual,
             const RunningStatistics& running, const Maps& out) {
  const ConvShape shape(block);
  with_float_element(shape.element, [&](auto element) {
    const Forward<element()> pass(threads, shape);
    pass.convolve();
    if (!shape.scale) return;
    running.update(shape.statistics, shape.count, shape.outputs);
    pass.activate(residual, out);
  });
}
