// A plan is a whole network as a list of steps, which runs in one parallel region.
//
// Feature maps are channels-last, hold one image, and lie in one arena. An "offset" counts bytes
// from the arena's start, so one plan can run on any arena. ivyolo/inference/plan/ builds the steps
// and checks them; nothing is checked here.
#pragma once

#include <cstdint>
#include <optional>
#include <variant>
#include <vector>

namespace ivyolo::cpu::plan {

// Output channels are computed and stored in groups of 16.
constexpr int kGroup = 16;
// A word is what one lane of a multiply-add reads: one float, two bfloat16 or four bytes.
constexpr int kWord = 4;

enum class Element { kFloat32, kBFloat16, kUint8 };
enum class Activation { kNone, kRelu, kSilu };
enum class FilterKind { kConvolution, kDepthwise, kMaxPool };

// Some channels of a feature map.
struct View {
  int64_t offset = 0;                         // of the first channel of pixel (0, 0)
  uint32_t row_stride = 0, pixel_stride = 0;  // in bytes
  Element element = Element::kFloat32;
  int words = 0;           // how many a convolution reads from each pixel
  bool upsampled = false;  // read at twice its size, by nearest neighbour
};

// The map that a step writes. The step also fills `halo` pixels all round it with the word
// `halo_fill`, so that later steps read their padding without testing coordinates. The halo on the
// right of one row is also that on the left of the next.
struct Destination {
  View view;
  int height = 0, width = 0, halo = 0;
  uint32_t halo_fill = 0;
  float scale = 1, zero = 0;  // a value y is stored as y * scale + zero
};

// Copies the caller's image of four bytes a pixel, padded on the right and below with `blank`.
struct Input {
  Destination out;
  uint8_t blank = 0;
};

// out = activation(filter(sources) * scales + biases) + residual * residual_scale
//
// A convolution's weights are [groups, sources, ky, kx, words, 16] words of the sources' element.
// A depthwise filter sums over its sources; its weights are [groups, sources, ky, kx, 16] floats.
// A max-pool has none. `scales` and `biases` are [groups, 16] floats.
struct Filter {
  FilterKind kind = FilterKind::kConvolution;
  std::vector<View> sources;
  int kernel_size = 1, stride = 1, groups = 0;
  std::uintptr_t weights = 0, scales = 0, biases = 0;
  Activation activation = Activation::kNone;
  std::optional<View> residual;  // of the output's element
  float residual_scale = 1;
  Destination out;
  std::optional<int64_t> pixel_list;  // if given, only the pixels of this PixelList are computed
};

// shuffle_attention of ../kernels.h, from one dense float32 map to another.
struct Attention {
  int64_t x = 0, out = 0;
  std::vector<std::uintptr_t> parameters;
  int64_t channels = 0, pixels = 0, width = 0;  // `width` is the parameters' length
  double eps = 0;
};

struct PixelList {
  uint32_t count;
  uint32_t* items() { return &count + 1; }  // each is row << 16 | column
};

// One level of the heads. Anchors are numbered level by level and row by row.
struct Level {
  int64_t first_anchor = 0;
  int height = 0, width = 0, stride = 0;
};

// The pixels of one level that lie within `radius` of a candidate.
struct Neighbourhood {
  Level level;
  int radius = 0;
  int64_t pixel_list = 0;
};

// Finds the best (anchor, class) pairs that score above their class's confidence. The box branches
// then run in their neighbourhoods alone.
struct Candidates {
  int64_t logits = 0;  // [anchors, channels] floats, of which `classes` are used
  int64_t anchors = 0, channels = 0, classes = 0;
  std::vector<Neighbourhood> neighbourhoods;
};

// Decodes the candidates' boxes, thins them by NMS, and writes the call's results.
struct Boxes {
  int64_t logits = 0, channels = 0;  // [anchors, channels] floats: 4 * bins, then the angle
  int bins = 0;
  bool rotated = false;
  std::vector<Level> levels;
};

using Step = std::variant<Input, Filter, Attention, Candidates, Boxes>;

// What differs from one run to the next. The limits are those of ivyolo/inference/engine.py.
struct Call {
  std::uintptr_t arena = 0, image = 0;
  int image_height = 0, image_width = 0;
  std::uintptr_t confidences = 0;  // a float for each class
  double iou = 0;
  int64_t max_candidates = 0, max_kept = 0;
  bool class_agnostic = false;
  std::uintptr_t boxes = 0, scores = 0, labels = 0;  // results: [max_kept, 5] floats, floats, int64
};

struct Outcome {
  int64_t kept = 0, candidates = 0;  // candidates are counted before their cap
  int interrupted_threads = 0;       // which lost their core for a large part of the run
};

// Whether this processor has a convolution kernel for `element`.
bool supports(Element element);

// Runs the steps in order.
Outcome run(const std::vector<Step>& steps, const Call& call, int threads);

}  // namespace ivyolo::cpu::plan
