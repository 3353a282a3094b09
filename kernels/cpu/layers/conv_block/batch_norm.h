// Batch norm and the activation, on runs of pixels.

// A run is taken in strips: one vector of channels for a few pixels. The channels' numbers then
// stay in registers, and the pixels in the L1 cache.
constexpr int64_t kStripPixels = 32;

// Calls body(first pixel, the pixel after the last, first channel, lanes) for each strip.
template <class Body>
IVYOLO_INLINE void for_strips(int64_t pixels, int64_t channels, const Body& body) {
  const int64_t whole = channels / kWidth * kWidth;
  for (int64_t first = 0; first < pixels; first += kStripPixels) {
    const int64_t end = at_most(first + kStripPixels, pixels);
    for (int64_t c = 0; c < whole; c += kWidth) body(first, end, c, kWidth);
    if (whole < channels) body(first, end, whole, int(channels - whole));
  }
}

#define IVYOLO_STRIP \
  (int64_t first, int64_t end, int64_t c, int lanes) __attribute__((always_inline))

// Evenly spaced pixels.
template <Element kElement>
struct Run {
  char* data;
  int64_t stride;

  Run(char* data, int64_t stride) : data(data), stride(stride) {}
  Run(const Maps& maps, int64_t image, int64_t pixel)
      : data(maps.data ? maps.at(image, pixel) : nullptr), stride(maps.pixel_stride) {}

  IVYOLO_INLINE char* at(int64_t pixel, int64_t c) const {
    return data + pixel * stride + c * kBytes<kElement>;
  }
  IVYOLO_INLINE Vector load(int64_t pixel, int64_t c, int lanes) const {
    return Simd::load<kElement>(at(pixel, c), lanes);
  }
  IVYOLO_INLINE void store(int64_t pixel, int64_t c, int lanes, Vector value) const {
    Simd::store<kElement>(at(pixel, c), value, lanes);
  }
  // Strips jump about too much for the processor to foresee the next.
  IVYOLO_INLINE void prefetch(int64_t pixel, int64_t c) const {
    __builtin_prefetch(at(pixel + 2 * kStripPixels, c));
  }
};

// A float for each channel, padded with zeros to whole groups.
class PerChannel {
 public:
  explicit PerChannel(const ConvShape& shape) : values_(shape.groups * kGroup) {}
  float& operator[](int64_t c) { return values_[c]; }
  IVYOLO_INLINE Vector vector(int64_t c) const { return Simd::load<kFloat>(&values_[c]); }
  IVYOLO_INLINE void set(int64_t c, Vector value) { Simd::store<kFloat>(&values_[c], value); }

 private:
  std::vector<float> values_;
};

// Two sums for each channel. Those of a band are taken in float, and the bands' total in double.
struct ChannelSums {
  PerChannel band[2];
  std::vector<double> total[2];

  explicit ChannelSums(const ConvShape& shape)
      : band{PerChannel(shape), PerChannel(shape)},
        total{std::vector<double>(shape.outputs), std::vector<double>(shape.outputs)} {}

  IVYOLO_INLINE void add(int64_t c, Vector first, Vector second) {
    band[0].set(c, band[0].vector(c) + first);
    band[1].set(c, band[1].vector(c) + second);
  }

  double take(int which, int64_t c) { return std::exchange(band[which][c], 0.f); }
};

double total_of(const std::vector<ChannelSums>& parts, int which, int64_t c) {
  double total = 0;
  for (const ChannelSums& part : parts) total += part.total[which][c];
  return total;
}

// Adds the sums of y and of its square. They are taken about the first pixel, so that a large mean
// does not cancel the variance in float.
template <Element kElement>
void add_moments(const ConvShape& shape, const Run<kElement> y, int64_t pixels, ChannelSums& sums) {
  for_strips(pixels, shape.outputs, [&] IVYOLO_STRIP {
    const Vector origin = y.load(0, c, lanes);
    Vector sum{}, squares{};
    for (int64_t p = first; p < end; ++p) {
      const Vector offset = y.load(p, c, lanes) - origin;
      sum += offset, squares += offset * offset;
    }
    sums.add(c, sum, squares);
  });
  for (int64_t c = 0; c < shape.outputs; c += kWidth) {
    const int lanes = lanes_from(c, shape.outputs);
    const Vector origins = y.load(0, c, lanes);
    for (int lane = 0; lane < lanes; ++lane) {
      const double origin = origins[lane], sum = sums.take(0, c + lane);
      sums.total[0][c + lane] += sum + pixels * origin;
      sums.total[1][c + lane] += sums.take(1, c + lane) + origin * (2 * sum + pixels * origin);
    }
  }
}

// z = (y - mean) * gain + bias, and the gradient of y is
// gain * (grad_z - offset - slope * (y - mean)), of which the last two pass through the statistics.
template <Element kElement>
class BatchNorm {
 public:
  explicit BatchNorm(const ConvShape& shape)
      : shape_(shape), mean_(shape), gain_(shape), bias_(shape), offset_(shape), slope_(shape) {
    for (int64_t c = 0; c < shape.outputs; ++c) {
      gain_[c] = shape.scale ? float(shape.scale[c] / std::sqrt(variance(c))) : 1;
      if (shape.scale) mean_[c] = shape.statistics[c], bias_[c] = shape.bias[c];
    }
  }

  // `residual` may be null.
  void activate(const Run<kElement> y, const Run<kElement> residual, const Run<kElement> out,
                int64_t pixels) const {
    for_activated_strips(pixels, [=](auto activation, int64_t first, int64_t end, int64_t c,
                                     int lanes) __attribute__((always_inline)) {
      const Vector mean = mean_.vector(c), gain = gain_.vector(c), bias = bias_.vector(c);
      for (int64_t p = first; p < end; ++p) {
        y.prefetch(p, c), out.prefetch(p, c);
        Vector z = (y.load(p, c, lanes) - mean) * gain + bias;
        if (activation() == Activation::kSilu) z = silu<kElement>(z);
        if (activation() == Activation::kRelu) z = Simd::max(Vector{}, z);
        if (residual.data) residual.prefetch(p, c), z += residual.load(p, c, lanes);
        out.store(p, c, lanes, z);
      }
    });
  }

  // Adds the sums of grad_z, and of grad_z * (y - mean).
  void add_gradient_sums(const Run<kElement> y, const Run<kElement> grad, int64_t pixels,
                         ChannelSums& sums) const {
    for_activated_strips(pixels, [=, &sums](auto activation, int64_t first, int64_t end, int64_t c,
                                            int lanes) __attribute__((always_inline)) {
      const Vector mean = mean_.vector(c), gain = gain_.vector(c), bias = bias_.vector(c);
      const SiluSlope<kElement> silu_slope = silu_slope_;
      Vector sum{}, products{};
      for (int64_t p = first; p < end; ++p) {
        y.prefetch(p, c), grad.prefetch(p, c);
        const Vector centred = y.load(p, c, lanes) - mean;
        const Vector grad_z =
            through(activation(), silu_slope, centred * gain + bias, grad.load(p, c, lanes));
        sum += grad_z, products += grad_z * centred;
      }
      sums.add(c, sum, products);
    });
    for (int which : {0, 1}) {
      for (int64_t c = 0; c < shape_.outputs; ++c) sums.total[which][c] += sums.take(which, c);
    }
  }

  // Takes the whole batch's sums, and writes the gradients of the scale and the bias.
  void use_gradient_sums(const std::vector<ChannelSums>& parts, float* grad_scale,
                         float* grad_bias) {
    for (int64_t c = 0; c < shape_.outputs; ++c) {
      const double sum = total_of(parts, 0, c), products = total_of(parts, 1, c);
      grad_bias[c] = float(sum);
      if (!shape_.scale) continue;
      grad_scale[c] = float(products / std::sqrt(variance(c)));
      offset_[c] = float(sum / shape_.count);
      slope_[c] = float(products / variance(c) / shape_.count);
    }
  }

  // Writes whole vectors of `grad_y`. Lanes beyond the channels get zeros.
  void write_gradient(const Run<kElement> y, const Run<kElement> grad, const Run<kElement> grad_y,
                      int64_t pixels) const {
    for_activated_strips(pixels, [=](auto activation, int64_t first, int64_t end, int64_t c,
                                     int lanes) __attribute__((always_inline)) {
      const Vector mean = mean_.vector(c), gain = gain_.vector(c), bias = bias_.vector(c);
      const SiluSlope<kElement> silu_slope = silu_slope_;
      const Vector offset = offset_.vector(c) * gain, slope = slope_.vector(c) * gain;
      for (int64_t p = first; p < end; ++p) {
        const Vector centred = y.load(p, c, lanes) - mean;
        const Vector grad_z =
            through(activation(), silu_slope, centred * gain + bias, grad.load(p, c, lanes));
        grad_y.store(p, c, kWidth, gain * grad_z - (offset + slope * centred));
      }
    });
  }

 private:
  double variance(int64_t c) const { return shape_.statistics[shape_.outputs + c] + shape_.eps; }

  // The gradient of z, from that of activation(z).
  IVYOLO_INLINE static Vector through(Activation activation, const SiluSlope<kElement>& silu_slope,
                                      Vector z, Vector grad) {
    if (activation == Activation::kNone) return grad;
    if (activation == Activation::kRelu) return z <= 0 ? Vector{} : grad;
    return grad * silu_slope(z);
  }

  // As for_strips, with the activation as a compile-time constant before the other arguments.
  template <class Body>
  IVYOLO_INLINE void for_activated_strips(int64_t pixels, const Body& body) const {
    const auto with = [&](auto activation) __attribute__((always_inline)) {
      for_strips(pixels, shape_.outputs,
                 [&] IVYOLO_STRIP { body(activation, first, end, c, lanes); });
    };
    if (shape_.activation == Activation::kSilu) {
      with(std::integral_constant<Activation, Activation::kSilu>{});
    } else if (shape_.activation == Activation::kRelu) {
      with(std::integral_constant<Activation, Activation::kRelu>{});
    } else {
      with(std::integral_constant<Activation, Activation::kNone>{});
    }
  }

  const ConvShape& shape_;
  PerChannel mean_, gain_, bias_, offset_, slope_;
  const SiluSlope<kElement> silu_slope_{};
};
