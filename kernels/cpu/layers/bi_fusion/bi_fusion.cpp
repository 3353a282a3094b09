// Bi-Fusion (Eq. 3 to 5 of the IV-YOLO paper), with Conv a 1x1 convolution, batch norm and SiLU:
//
//   top_down = Conv(blend(visible, infrared))
//   out = cat(Conv(blend(visible, top_down)), Conv(blend(infrared, top_down)))
//
// Every step is local to a pixel, so a tile of pixels goes through all of them in the cache, and no
// blend ever reaches memory. Only a batch's statistics need every pixel, so training takes three
// passes each way: one up to each level of batch norm, and one after the last.
#include "cpu/layers/bi_fusion/bi_fusion.h"

#include <algorithm>

#include "cpu/layers/bi_fusion/blend_conv.h"

namespace ivyolo::cpu {
namespace {

// One thread's tiles.
struct Tiles {
  const int64_t size;
  const Scratch<float> camera[2], top_down, top_down_y, blended, y, grad, grad_top_down;

  Tiles(int64_t channels, bool backward)
      : size(kTilePixels * padded(channels)),
        camera{Scratch<float>(size), Scratch<float>(size)},
        top_down(size),
        top_down_y(backward ? size : 0),
        blended(size),
        y(size),
        grad(backward ? size : 0),
        grad_top_down(backward ? size : 0) {}
};

// What a pass adds up for the top-down block and for the cameras' blocks. It sizes what it uses.
struct Sums {
  std::vector<ChannelSums> norms;
  std::vector<ConvGradient> convs;

  void add(const Sums& other) {
    for (size_t i = 0; i < norms.size(); ++i) norms[i].add(other.norms[i]);
    for (size_t i = 0; i < convs.size(); ++i) convs[i].add(other.convs[i]);
  }
};

// tile = factor * addend, or += if `accumulate`.
void scale_into(float* tile, float factor, const float* addend, int64_t size, bool accumulate) {
  vectorised([=] {
    if (accumulate) {
      IVYOLO_FOR_LANES(i, size) tile[i] += factor * addend[i];
    } else {
      IVYOLO_FOR_LANES(i, size) tile[i] = factor * addend[i];
    }
  });
}

class Layer {
 public:
  const int64_t channels, count;  // the latter of the pixels in the batch
  const Terms weights;
  const Blend top_down_blend;
  const CrossBlend cross_blend;
  BlendConv top_down, camera[2];
  const MapView camera_map[2];

  Layer(int threads, const BiFusionParameters& parameters, const BiFusionInputs& inputs)
      : channels(parameters.channels),
        count(inputs.batch * inputs.pixels),
        weights(rectified(parameters.weights, 2)),
        top_down_blend(weights, parameters.eps),
        cross_blend(weights, parameters.eps),
        top_down(parameters, inputs.dtype, top_down_blend, 0, channels),
        camera{{parameters, inputs.dtype, cross_blend.camera[0], channels, channels / 2},
               {parameters, inputs.dtype, cross_blend.camera[1], channels + channels / 2,
                channels - channels / 2}},
        camera_map{map_of(inputs, inputs.visible), map_of(inputs, inputs.infrared)},
        threads_(threads),
        inputs_(inputs) {}

  // A map of the inputs' shape and layout.
  MapView map(void* data) const { return map_of(inputs_, data); }

  // Map `index` of several that only these kernels read. They are always channels-last.
  MapView private_map(void* data, int index) const {
    MapView view = map(static_cast<char*>(data) + index * bytes_of(channels));
    view.channels_last = true;
    return view;
  }

  // The part of the private map `whole` that is camera `k`'s. Each is a dense map of its own.
  MapView private_half(const MapView& whole, int k) const {
    MapView view = whole;
    view.data = static_cast<char*>(whole.data) + bytes_of(camera[k].first_output - channels);
    view.channels = view.total_channels = camera[k].outputs;
    return view;
  }

  // The channels of `whole` that the block of camera `k` gives.
  MapView half(const MapView& whole, int k) const {
    return whole.slice(camera[k].first_output - channels, camera[k].outputs);
  }

  void use_statistics(const float* statistics) {
    for (BlendConv* block : {&top_down, &camera[0], &camera[1]}) block->use_statistics(statistics);
  }

  // Calls body(span, tiles, sums) for each tile, and returns the total of the sums, which start as
  // `zeros`. They are kept for fixed runs of tiles, so the number of threads does not change it.
  template <class Body>
  Sums pass(bool backward, const Sums& zeros, const Body& body) const {
    constexpr int64_t kMostRuns = 96, kShortestRun = 4;
    const int64_t per_image = ceil_div(inputs_.pixels, kTilePixels);
    const int64_t spans = inputs_.batch * per_image;
    const int64_t runs =
        clamp<int64_t>(spans / kShortestRun, at_most<int64_t>(spans, 2), kMostRuns);
    std::vector<Sums> parts(runs);
    parallel_for(threads_, runs, 4 * count * channels, [&](int64_t begin, int64_t end) {
      const Tiles tiles(channels, backward);
      for (int64_t run = begin; run < end; ++run) {
        parts[run] = zeros;
        for (int64_t i = spans * run / runs; i < spans * (run + 1) / runs; ++i) {
          const int64_t first = i % per_image * kTilePixels;
          body(PixelSpan{i / per_image, first, at_most(kTilePixels, inputs_.pixels - first)}, tiles,
               parts[run]);
        }
      }
    });
    Sums total = zeros;
    for (const Sums& part : parts) total.add(part);
    return total;
  }

 private:
  int64_t bytes_of(int64_t map_channels) const {
    return count * map_channels * (inputs_.dtype == Dtype::kFloat32 ? 4 : 2);
  }

  MapView map_of(const BiFusionInputs& inputs, void* data) const {
    return {data, inputs.dtype, inputs.channels_last, inputs.pixels, channels, 0, channels};
  }

  const int threads_;
  const BiFusionInputs& inputs_;
};

// Leaves the block's convolution of the blend of `a` and `b` in tiles.y.
void convolve(const BlendConv& block, const PixelSpan& span, const float* a, const float* b,
              const Tiles& tiles) {
  block.blend(span.count, a, b, tiles.blended);
  block.convolve(span.count, tiles.blended, tiles.y);
}

// Stores tiles.y, and adds the moments of the values as stored, which are the ones normalised.
void save(const BlendConv& block, const PixelSpan& span, const Tiles& tiles, const MapView& saved,
          ChannelSums& moments) {
  saved.store(span, tiles.y);
  if (saved.dtype != Dtype::kFloat32) saved.load(span, tiles.y);
  block.add_moments(span.count, tiles.y, moments);
}

void set_statistics(BlendConv& block, const ChannelSums& moments, int64_t count,
                    float* statistics) {
  float *means = statistics + block.first_output, *variances = means + 2 * block.inputs;
  for (int64_t o = 0; o < block.outputs; ++o) {
    const double mean = moments.first[o] / count;
    means[o] = float(mean);
    variances[o] = float(at_least(0.0, moments.second[o] / count - mean * mean));
  }
  block.use_statistics(statistics);
}

void write_gradients(const BlendConv& block, const ChannelSums& norm, const ConvGradient& conv,
                     const BiFusionGradients& gradients) {
  for (int64_t o = 0; o < block.outputs; ++o) {
    const int64_t channel = block.first_output + o;
    gradients.norm_scale[channel] = float(norm.first[o]);
    gradients.norm_bias[channel] = float(norm.second[o]);
    std::copy_n(&conv.weights[o * block.input_width], block.inputs,
                gradients.conv_weights + channel * block.inputs);
  }
}

ChannelSums norm_zeros(const BlendConv& block) { return ChannelSums(block.width); }

ConvGradient conv_zeros(const BlendConv& block) {
  return ConvGradient(block.width * block.input_width);
}

}  // namespace

void bi_fusion(int threads, const BiFusionParameters& parameters, const BiFusionInputs& inputs,
               const float* statistics, void* out) {
  Layer layer(threads, parameters, inputs);
  layer.use_statistics(statistics);
  layer.pass(false, {}, [&](const PixelSpan& span, const Tiles& tiles, Sums&) {
    for (int k : {0, 1}) layer.camera_map[k].load(span, tiles.camera[k]);
    convolve(layer.top_down, span, tiles.camera[0], tiles.camera[1], tiles);
    layer.top_down.activate(span.count, tiles.y, tiles.top_down);
    for (int k : {0, 1}) {
      convolve(layer.camera[k], span, tiles.camera[k], tiles.top_down, tiles);
      layer.camera[k].activate(span.count, tiles.y, tiles.y);
      layer.half(layer.map(out), k).store(span, tiles.y);
    }
  });
}

void bi_fusion_train(int threads, const BiFusionParameters& parameters,
                     const BiFusionInputs& inputs, float* statistics, void* convolved, void* out) {
  Layer layer(threads, parameters, inputs);
  const MapView top_down_y = layer.private_map(convolved, 0);
  const MapView cameras_y = layer.private_map(convolved, 1);

  Sums zeros{{norm_zeros(layer.top_down)}, {}};
  Sums totals =
      layer.pass(false, zeros, [&](const PixelSpan& span, const Tiles& tiles, Sums& sums) {
        for (int k : {0, 1}) layer.camera_map[k].load(span, tiles.camera[k]);
        convolve(layer.top_down, span, tiles.camera[0], tiles.camera[1], tiles);
        save(layer.top_down, span, tiles, top_down_y, sums.norms[0]);
      });
  set_statistics(layer.top_down, totals.norms[0], layer.count, statistics);

  zeros = {{norm_zeros(layer.camera[0]), norm_zeros(layer.camera[1])}, {}};
  totals = layer.pass(false, zeros, [&](const PixelSpan& span, const Tiles& tiles, Sums& sums) {
    top_down_y.load(span, tiles.top_down);
    layer.top_down.activate(span.count, tiles.top_down, tiles.top_down);
    for (int k : {0, 1}) {
      layer.camera_map[k].load(span, tiles.camera[0]);
      convolve(layer.camera[k], span, tiles.camera[0], tiles.top_down, tiles);
      save(layer.camera[k], span, tiles, layer.private_half(cameras_y, k), sums.norms[k]);
    }
  });
  for (int k : {0, 1}) set_statistics(layer.camera[k], totals.norms[k], layer.count, statistics);

  layer.pass(false, {}, [&](const PixelSpan& span, const Tiles& tiles, Sums&) {
    for (int k : {0, 1}) {
      layer.private_half(cameras_y, k).load(span, tiles.y);
      layer.camera[k].activate(span.count, tiles.y, tiles.y);
      layer.half(layer.map(out), k).store(span, tiles.y);
    }
  });
}

void bi_fusion_backward(int threads, const BiFusionParameters& parameters,
                        const BiFusionInputs& inputs, const float* statistics, void* convolved,
                        void* grad, void* workspace, const BiFusionGradients& gradients) {
  Layer layer(threads, parameters, inputs);
  layer.use_statistics(statistics);
  const BlendConv& top_down = layer.top_down;
  const MapView top_down_y = layer.private_map(convolved, 0);
  const MapView cameras_y = layer.private_map(convolved, 1);
  const MapView grad_camera[] = {layer.map(gradients.visible), layer.map(gradients.infrared)};
  // Holds the gradient of the cameras' z after the first pass, and of top-down's after the second.
  const MapView grad_z = layer.private_map(workspace, 0);

  Sums zeros{{norm_zeros(layer.camera[0]), norm_zeros(layer.camera[1])}, {}};
  const Sums first =
      layer.pass(true, zeros, [&](const PixelSpan& span, const Tiles& tiles, Sums& sums) {
        for (int k : {0, 1}) {
          layer.private_half(cameras_y, k).load(span, tiles.y);
          layer.half(layer.map(grad), k).load(span, tiles.grad);
          layer.camera[k].activate_backward(span.count, tiles.y, tiles.grad, sums.norms[k]);
          layer.half(grad_z, k).store(span, tiles.grad);
        }
      });

  zeros = {{norm_zeros(top_down)}, {conv_zeros(layer.camera[0]), conv_zeros(layer.camera[1])}};
  const Sums second =
      layer.pass(true, zeros, [&](const PixelSpan& span, const Tiles& tiles, Sums& sums) {
        const int64_t size = span.count * top_down.width;
        top_down_y.load(span, tiles.top_down_y);
        top_down.activate(span.count, tiles.top_down_y, tiles.top_down);
        for (int k : {0, 1}) {
          const BlendConv& block = layer.camera[k];
          float *camera = tiles.camera[0], *grad_blend = tiles.blended;
          layer.camera_map[k].load(span, camera);
          layer.private_half(cameras_y, k).load(span, tiles.y);
          layer.half(grad_z, k).load(span, tiles.grad);
          block.norm_backward(span.count, tiles.y, tiles.grad, first.norms[k], layer.count);
          block.convolve_backward(span.count, camera, tiles.top_down, tiles.grad, grad_blend,
                                  sums.convs[k]);
          scale_into(tiles.grad_top_down, block.share[1], grad_blend, size, k == 1);
          scale_into(grad_blend, block.share[0], grad_blend, size, false);
          grad_camera[k].store(span, grad_blend);
        }
        top_down.activate_backward(span.count, tiles.top_down_y, tiles.grad_top_down,
                                   sums.norms[0]);
        grad_z.store(span, tiles.grad_top_down);
      });

  zeros = {{}, {conv_zeros(top_down)}};
  const Sums third =
      layer.pass(true, zeros, [&](const PixelSpan& span, const Tiles& tiles, Sums& sums) {
        float* grad_blend = tiles.blended;
        top_down_y.load(span, tiles.y);
        grad_z.load(span, tiles.grad);
        top_down.norm_backward(span.count, tiles.y, tiles.grad, second.norms[0], layer.count);
        for (int k : {0, 1}) layer.camera_map[k].load(span, tiles.camera[k]);
        top_down.convolve_backward(span.count, tiles.camera[0], tiles.camera[1], tiles.grad,
                                   grad_blend, sums.convs[0]);
        for (int k : {0, 1}) {
          grad_camera[k].load(span, tiles.grad);
          scale_into(tiles.grad, top_down.share[k], grad_blend, span.count * top_down.width, true);
          grad_camera[k].store(span, tiles.grad);
        }
      });

  write_gradients(top_down, second.norms[0], third.convs[0], gradients);
  for (int k : {0, 1}) write_gradients(layer.camera[k], first.norms[k], second.convs[k], gradients);
  const double *visible_dots = second.convs[0].dots, *infrared_dots = second.convs[1].dots;
  Terms grad_weights = layer.cross_blend.gradient(
      {visible_dots[0], visible_dots[1], infrared_dots[0], infrared_dots[1]});
  const Terms through_top_down =
      layer.top_down_blend.gradient({third.convs[0].dots[0], third.convs[0].dots[1]});
  for (int k : {0, 1}) grad_weights[k] += through_top_down[k];
  store_weight_gradient(grad_weights, layer.weights, 2, gradients.weights);
}

}  // namespace ivyolo::cpu
