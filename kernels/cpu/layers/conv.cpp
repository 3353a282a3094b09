// The plan's kernels expect padding round a map, whole words in an input pixel and whole groups in
// an output pixel. A map that lacks these goes through a padded copy, one image at a time.
#include "cpu/layers/conv.h"

#include <cstring>
#include <memory>

#include "cpu/loops.h"

namespace ivyolo::cpu {
namespace {

constexpr int64_t kLargestWindow = 1 << 15;  // the plan's coordinates have 16 bits

class StagedMap {
 public:
  // The kernels need `halo` pixels of padding, and pixels of a multiple of `unit` bytes.
  StagedMap(const Map& map, plan::Element element, int64_t height, int64_t width, int halo,
            int64_t unit)
      : element_(element), height_(height), width_(width), halo_(halo) {
    const auto [address, channels, pixel_stride, shift] = map;
    const int64_t size = element == plan::Element::kFloat32 ? 4 : 2;
    data_ = reinterpret_cast<char*>(address);
    bytes_ = channels * size;
    stride_ = pixel_stride * size;
    shift_ = shift;
    padded_bytes_ = ceil_div(bytes_, unit) * unit;
    copy_row_ = (width + 2 * halo) * padded_bytes_;
    if (halo || padded_bytes_ != bytes_) copy_.reset(new char[(height + 2 * halo) * copy_row_]);
  }

  // The map from pixel (top, left) on.
  plan::View view(int64_t image, int64_t top, int64_t left) const {
    plan::View view;
    view.offset = int64_t(copy_ ? in_copy(top, left) : in_map(image, top, left));
    view.row_stride = uint32_t(copy_ ? copy_row_ : (width_ >> shift_) * stride_);
    view.pixel_stride = uint32_t(copy_ ? padded_bytes_ : stride_);
    view.element = element_;
    view.words = int(padded_bytes_ / plan::kWord);
    view.upsampled = shift_ && !copy_;
    return view;
  }

  void read(int threads, int64_t image) const {
    for_rows(threads, halo_, [&](int64_t y) {
      char* row = in_copy(y, -halo_);
      const bool inside = 0 <= y && y < height_;
      if (inside && !shift_ && stride_ == bytes_ && bytes_ == padded_bytes_) {
        memset(row, 0, halo_ * bytes_);
        memcpy(in_copy(y, 0), in_map(image, y, 0), width_ * bytes_);
        memset(in_copy(y, width_), 0, halo_ * bytes_);
        return;
      }
      memset(row, 0, copy_row_);
      for (int64_t x = 0; inside && x < width_; ++x) {
        memcpy(in_copy(y, x), in_map(image, y, x), bytes_);
      }
    });
  }

  void write(int threads, int64_t image) const {
    for_rows(threads, 0, [&](int64_t y) {
      for (int64_t x = 0; x < width_; ++x) memcpy(in_map(image, y, x), in_copy(y, x), bytes_);
    });
  }

 private:
  template <class Body>
  void for_rows(int threads, int halo, const Body& body) const {
    if (!copy_) return;
    parallel_for(threads, height_ + 2 * halo, height_ * copy_row_ / 4,
                 [&](int64_t begin, int64_t end) {
                   for (int64_t row = begin; row < end; ++row) body(row - halo);
                 });
  }

  char* in_map(int64_t image, int64_t y, int64_t x) const {
    const int64_t row = image * (height_ >> shift_) + (y >> shift_);
    return data_ + (row * (width_ >> shift_) + (x >> shift_)) * stride_;
  }

  char* in_copy(int64_t y, int64_t x) const {
    return copy_.get() + (y + halo_) * copy_row_ + (x + halo_) * padded_bytes_;
  }

  plan::Element element_;
  int64_t height_, width_, bytes_, stride_, padded_bytes_, copy_row_;
  int halo_, shift_;
  char* data_;
  std::unique_ptr<char[]> copy_;
};

}  // namespace

void conv_silu(int threads, plan::Element element, const std::vector<Map>& maps,
               std::uintptr_t weights, std::uintptr_t scales, std::uintptr_t biases,
               const std::optional<Map>& residual, const Map& out, int64_t batch, int64_t height,
               int64_t width, int kernel_size, int stride) {
  const int64_t out_height = ceil_div(height, stride), out_width = ceil_div(width, stride);
  const int64_t group_bytes = plan::kGroup * (element == plan::Element::kFloat32 ? 4 : 2);
  std::vector<StagedMap> sources;
  for (const Map& map : maps) {
    sources.emplace_back(map, element, height, width, kernel_size / 2, plan::kWord);
  }
  const StagedMap result(out, element, out_height, out_width, 0, group_bytes);
  std::optional<StagedMap> added;
  if (residual) added.emplace(*residual, element, out_height, out_width, 0, group_bytes);

  plan::Filter filter;
  filter.kernel_size = kernel_size;
  filter.stride = stride;
  filter.groups = int(ceil_div(std::get<1>(out), plan::kGroup));
  filter.weights = weights;
  filter.scales = scales;
  filter.biases = biases;
  filter.activation = plan::Activation::kSilu;
  if (out_height * out_width * filter.groups < 256) threads = 1;

  for (int64_t image = 0; image < batch; ++image) {
    for (const StagedMap& source : sources) source.read(threads, image);
    if (added) added->read(threads, image);
    std::vector<plan::Step> steps;
    for (int64_t top = 0; top < out_height; top += kLargestWindow) {
      for (int64_t left = 0; left < out_width; left += kLargestWindow) {
        filter.sources.clear();
        for (const StagedMap& source : sources) {
          filter.sources.push_back(source.view(image, top * stride, left * stride));
        }
        if (added) filter.residual = added->view(image, top, left);
        filter.out.view = result.view(image, top, left);
        filter.out.height = int(at_most(out_height - top, kLargestWindow));
        filter.out.width = int(at_most(out_width - left, kLargestWindow));
        steps.push_back(filter);
      }
    }
    plan::run(steps, plan::Call{}, threads);  // with no arena, offsets are addresses
    result.write(threads, image);
  }
}

}  // namespace ivyolo::cpu
