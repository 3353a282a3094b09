// One of Bi-Fusion's three blocks, on pixel tiles:
//
//   y = weights * (share[0] * a + share[1] * b)       a 1x1 convolution of a blend
//   z = (y - mean) * inverse_std * scale + bias       batch norm
//   out = z * sigmoid(z)                              SiLU
#pragma once

#include "cpu/layers/bi_fusion/bi_fusion.h"
#include "cpu/layers/bi_fusion/pixel_tile.h"
#include "cpu/layers/blend.h"
#include "cpu/layers/numbers.h"
#include "cpu/layers/tile.h"
#include "cpu/layers/tile_product.h"

namespace ivyolo::cpu {

// Two sums for each channel, such as those of y and of its square.
struct ChannelSums {
  std::vector<double> first, second;

  explicit ChannelSums(int64_t width) : first(width), second(width) {}

  void add(const ChannelSums& other) {
    for (size_t c = 0; c < first.size(); ++c) {
      first[c] += other.first[c];
      second[c] += other.second[c];
    }
  }
};

// The terms of a block's gradients that are added up over the pixels after its batch norm's.
struct ConvGradient {
  std::vector<float> weights;  // [width, input_width]
  double dots[2] = {};         // of the blend's gradient with a and with b

  explicit ConvGradient(int64_t size) : weights(size) {}

  void add(const ConvGradient& other) {
    for (size_t i = 0; i < weights.size(); ++i) weights[i] += other.weights[i];
    dots[0] += other.dots[0];
    dots[1] += other.dots[1];
  }
};

class BlendConv {
 public:
  // The block's place among the 2C output channels of BiFusionParameters, and its tiles' widths.
  const int64_t first_output, outputs, inputs, width, input_width;
  const float share[2];

  BlendConv(const BiFusionParameters& parameters, Dtype dtype, const Blend& blend,
            int64_t first_output, int64_t outputs)
      : first_output(first_output),
        outputs(outputs),
        inputs(parameters.channels),
        width(padded(outputs)),
        input_width(padded(inputs)),
        share{float(blend.share[0]), float(blend.share[1])},
        parameters_(parameters),
        paired_(dtype == Dtype::kBFloat16 && can_pair_bfloat16()),
        weights_(outputs * input_width),
        transposed_(inputs * width),
        mean_(width),
        inverse_std_(width),
        gain_(width),
        bias_(width) {
    const float* weights = parameters.conv_weights + first_output * inputs;
    for (int64_t o = 0; o < outputs; ++o) {
      for (int64_t c = 0; c < inputs; ++c) {
        weights_[o * input_width + c] = transposed_[c * width + o] = weights[o * inputs + c];
      }
    }
    if (paired_) {
      pair_down_columns(weights_, outputs, input_width, weights_);
      pair_down_columns(transposed_, inputs, width, transposed_);
    }
  }

  // Normalise from now on by this block's part of `statistics` [2, 2C].
  void use_statistics(const float* statistics) {
    const float *mean = statistics + first_output, *variance = mean + 2 * inputs;
    for (int64_t o = 0; o < outputs; ++o) {
      mean_[o] = mean[o];
      inverse_std_[o] = float(1 / std::sqrt(variance[o] + parameters_.norm_eps));
      gain_[o] = inverse_std_[o] * parameters_.norm_scale[first_output + o];
      bias_[o] = parameters_.norm_bias[first_output + o];
    }
  }

  void blend(int64_t pixels, const float* a, const float* b, float* blended) const {
    vectorised([=, share_a = share[0], share_b = share[1]] {
      IVYOLO_FOR_LANES(i, pixels * input_width) blended[i] = share_a * a[i] + share_b * b[i];
    });
  }

  // Spoils `blended`.
  void convolve(int64_t pixels, float* blended, float* y) const {
    multiply_tile(pixels, blended, inputs, transposed_, y, width);
  }

  // Adds the sums of y and of its square. They are taken about the tile's first pixel, so that a
  // large mean does not cancel the variance in float.
  void add_moments(int64_t pixels, const float* y, ChannelSums& sums) const {
    for_channel_blocks([&](int64_t c, const Norm&) {
      float sum[kLanes] = {}, squares[kLanes] = {};
      for (int64_t i = c; i < pixels * width; i += width) {
        IVYOLO_FOR_LANES(lane, kLanes) {
          const float offset = y[i + lane] - y[c + lane];
          sum[lane] += offset;
          squares[lane] += offset * offset;
        }
      }
      IVYOLO_FOR_LANES(lane, kLanes) {
        const double origin = y[c + lane];
        sums.first[c + lane] += sum[lane] + pixels * origin;
        sums.second[c + lane] += squares[lane] + origin * (2.0 * sum[lane] + pixels * origin);
      }
    });
  }

  // Batch norm and SiLU. `out` may be `y`.
  void activate(int64_t pixels, const float* y, float* out) const {
    for_channel_blocks([&](int64_t c, const Norm& norm) {
      for (int64_t i = c; i < pixels * width; i += width) {
        IVYOLO_FOR_LANES(lane, kLanes) {
          const float z = norm.z(y[i + lane], lane);
          out[i + lane] = z * sigmoid(z);
        }
      }
    });
  }

  // Turns `grad` from the gradient of out into that of z. Adds the gradients of scale and bias.
  void activate_backward(int64_t pixels, const float* y, float* grad, ChannelSums& sums) const {
    for_channel_blocks([&](int64_t c, const Norm& norm) {
      float grad_scale[kLanes] = {}, grad_bias[kLanes] = {};
      for (int64_t i = c; i < pixels * width; i += width) {
        IVYOLO_FOR_LANES(lane, kLanes) {
          const float z = norm.z(y[i + lane], lane), gate = sigmoid(z);
          const float grad_z = grad[i + lane] * gate * (1 + z * (1 - gate));
          grad_scale[lane] += grad_z * (y[i + lane] - norm.mean[lane]);
          grad_bias[lane] += grad_z;
          grad[i + lane] = grad_z;
        }
      }
      IVYOLO_FOR_LANES(lane, kLanes) {
        sums.first[c + lane] += grad_scale[lane] * inverse_std_[c + lane];
        sums.second[c + lane] += grad_bias[lane];
      }
    });
  }

  // Turns `grad` from the gradient of z into that of y. `totals` are activate_backward's sums over
  // all `count` pixels of the batch.
  void norm_backward(int64_t pixels, const float* y, float* grad, const ChannelSums& totals,
                     int64_t count) const {
    for_channel_blocks([&](int64_t c, const Norm& norm) {
      float slope[kLanes], offset[kLanes];
      IVYOLO_FOR_LANES(lane, kLanes) {
        slope[lane] = float(totals.first[c + lane]) * inverse_std_[c + lane] / count;
        offset[lane] = float(totals.second[c + lane]) / count;
      }
      for (int64_t i = c; i < pixels * width; i += width) {
        IVYOLO_FOR_LANES(lane, kLanes) {
          const float through_statistics =
              offset[lane] + slope[lane] * (y[i + lane] - norm.mean[lane]);
          grad[i + lane] = norm.gain[lane] * (grad[i + lane] - through_statistics);
        }
      }
    });
  }

  // Writes the gradient of the blend of `a` and `b`, and adds to that of the weights and shares.
  // Spoils `grad_y`.
  void convolve_backward(int64_t pixels, const float* a, const float* b, float* grad_y,
                         float* grad_blend, ConvGradient& sums) const {
    // Until it gets its result, `grad_blend` holds the factors of the weights' gradient.
    float *blended = grad_blend, *left = grad_y;
    blend(pixels, a, b, blended);
    if (paired_) {
      left = blended + kTilePixels / 2 * input_width;
      pair_down_columns(blended, pixels, input_width, blended);
      pair_down_columns(grad_y, pixels, width, left);
    }
    multiply({{left, 1, width},
              blended,
              sums.weights.data(),
              outputs,
              words(pixels),
              input_width,
              /*accumulate=*/true,
              paired_});
    multiply_tile(pixels, grad_y, outputs, weights_, grad_blend, input_width);
    vectorised([&] {
      float dot_a[kLanes] = {}, dot_b[kLanes] = {};
      for (int64_t i = 0, end = pixels * input_width; i < end; i += kLanes) {
        IVYOLO_FOR_LANES(lane, kLanes) {
          dot_a[lane] += grad_blend[i + lane] * a[i + lane];
          dot_b[lane] += grad_blend[i + lane] * b[i + lane];
        }
      }
      for (int lane = 0; lane < kLanes; ++lane) {
        sums.dots[0] += dot_a[lane];
        sums.dots[1] += dot_b[lane];
      }
    });
  }

 private:
  // The batch norm of kLanes channels, copied so that it can stay in registers.
  struct Norm {
    float mean[kLanes], gain[kLanes], bias[kLanes];

    IVYOLO_INLINE float z(float y, int lane) const {
      return (y - mean[lane]) * gain[lane] + bias[lane];
    }
  };

  int64_t words(int64_t values) const { return paired_ ? ceil_div(values, 2) : values; }

  // out = tile * weights, for a tile of `channels`, which is paired where it lies if need be.
  void multiply_tile(int64_t pixels, float* tile, int64_t channels, const float* weights,
                     float* out, int64_t out_width) const {
    if (paired_) pair_along_rows(tile, pixels, padded(channels), tile);
    multiply({{tile, words(padded(channels)), 1},
              weights,
              out,
              pixels,
              words(channels),
              out_width,
              /*accumulate=*/false,
              paired_});
  }

  template <class Body>
  void for_channel_blocks(const Body& body) const {
    vectorised([&] {
      for (int64_t c = 0; c < width; c += kLanes) {
        Norm norm;
        IVYOLO_FOR_LANES(lane, kLanes) {
          norm.mean[lane] = mean_[c + lane];
          norm.gain[lane] = gain_[c + lane];
          norm.bias[lane] = bias_[c + lane];
        }
        body(c, norm);
      }
    });
  }

  const BiFusionParameters& parameters_;
  const bool paired_;                          // whether the products take pairs of bfloat16
  const Scratch<float> weights_, transposed_;  // [outputs, input_width] and [inputs, width]
  const Scratch<float> mean_, inverse_std_, gain_, bias_;
};

}  // namespace ivyolo::cpu
