// The backward pass. The first sweep takes the two sums that batch norm's gradient needs. The
// second computes the gradient of y for a band, and both products read it while it is in the cache.

constexpr int64_t kBackwardBandBytes = 768 << 10;

template <Element kElement>
class Backward {
 public:
  Backward(int threads, const ConvShape& shape, const Maps& grad,
           const ConvBlockGradients& gradients)
      : threads_(threads),
        shape_(shape),
        grad_(grad),
        gradients_(gradients),
        bands_(threads, shape, kPerWord<kElement>,
               kBackwardBandBytes / (2 * kWord * shape.elements_per_row())),
        norm_(shape) {}

  void through_norm() {
    std::vector<ChannelSums> sums(bands_.parts, ChannelSums(shape_));
    bands_.in_parts([&](int64_t part, int64_t begin, int64_t end) {
      // Backwards, so that the next sweep finds its first bands in the cache.
      for (int64_t index = end - 1; index >= begin; --index) {
        const Band band = bands_[index];
        const int64_t pixel = band.top * shape_.out_width;
        for (int64_t image = band.image; image < band.image + band.images; ++image) {
          norm_.add_gradient_sums({shape_.convolved, image, pixel}, {grad_, image, pixel},
                                  band.rows * shape_.out_width, sums[part]);
        }
      }
    });
    norm_.use_gradient_sums(sums, gradients_.scale, gradients_.bias);
  }

  void through_convolution() const {
    const TransposedWeights<kElement> weights(threads_, shape_, gradients_.sources);
    const int64_t size = gradients_.weights ? WeightGradient<kElement>::size(shape_) : 0;
    if (weights.empty() && !size) return;
    const Buffer<float> sums(bands_.parts * size);
    bands_.in_parts([&](int64_t part, int64_t begin, int64_t end) {
      run_part(begin, end, weights, sums + part * size);
    });
    if (!size) return;
    parallel_for(threads_, shape_.groups, 2 * size, [&](int64_t begin, int64_t end) {
      for (int64_t group = begin; group < end; ++group) {
        WeightGradient<kElement>::write(shape_, sums, bands_.parts, group, gradients_.weights);
      }
    });
  }

 private:
  void run_part(int64_t begin, int64_t end, const TransposedWeights<kElement>& weights,
                float* sums) const {
    StagedGradient<kElement> grad_y(shape_, bands_.rows, !weights.empty());
    std::optional<SourceGradient<kElement>> of_sources;
    std::optional<WeightGradient<kElement>> of_weights;
    int64_t work = 0;  // multiply-add instructions for a pixel of a band
    if (!weights.empty()) {
      of_sources.emplace(shape_, gradients_.sources, weights, grad_y, bands_.rows);
      const int taps = weight_rows(shape_) * shape_.kernel_size;
      work += kPerWord<kElement> * taps * weights.words_per_tap() / kWidth;
    }
    if (gradients_.weights) {
      of_weights.emplace(shape_, grad_y, bands_.rows, sums);
      work += WeightGradient<kElement>::size(shape_) / kWidth;
    }

    Prefetcher prefetcher;
    for (int64_t index = begin; index < end; ++index) {
      const Band band = bands_[index];
      grad_y.compute(band, norm_, grad_);
      if (of_weights) of_weights->read(band);
      prefetcher.restart(band.rows * shape_.out_width * work / shape_.rows_at_once());
      if (index + 1 < end) {
        if (of_weights) of_weights->staged.announce(bands_[index + 1], prefetcher);
        grad_y.announce(bands_[index + 1], grad_, prefetcher);
      }
      if (of_weights) of_weights->add(band, prefetcher);
      if (of_sources) of_sources->write(band, prefetcher);
    }
  }

  const int threads_;
  const ConvShape& shape_;
  const Maps& grad_;
  const ConvBlockGradients& gradients_;
  const Bands bands_;
  BatchNorm<kElement> norm_;
};

void backward(int threads, const ConvBlock& block, const Maps& grad,
              const ConvBlockGradients& gradients) {
  const ConvShape shape(block);
  with_float_element(shape.element, [&](auto element) {
    Backward<element()> pass(threads, shape, grad, gradients);
    pass.through_norm();
    pass.through_convolution();
  });
}
