// The bindings of the CPU's inference plan. Its structs are built from keyword arguments.
#include "cpu/plan/plan.h"

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "cpu/layers/conv.h"

namespace ivyolo {
namespace {

namespace py = pybind11;
using namespace cpu::plan;

// Holds the steps on this side, so that a run does not convert them.
struct Steps {
  std::vector<Step> steps;
};

template <class T>
py::class_<T> record(py::module_& module, const char* name) {
  return py::class_<T>(module, name).def(py::init([](const py::kwargs& fields) {
    const py::object value = py::cast(T{});
    for (const auto& [field, content] : fields) py::setattr(value, field, content);
    return value.cast<T>();
  }));
}

}  // namespace

void bind_plan(py::module_& parent) {
  using namespace py::literals;
  py::module_ module = parent.def_submodule("plan");
  py::enum_<Element>(module, "Element")
      .value("float32", Element::kFloat32)
      .value("bfloat16", Element::kBFloat16)
      .value("uint8", Element::kUint8);
  py::enum_<Activation>(module, "Activation")
      .value("none", Activation::kNone)
      .value("relu", Activation::kRelu)
      .value("silu", Activation::kSilu);
  py::enum_<FilterKind>(module, "FilterKind")
      .value("convolution", FilterKind::kConvolution)
      .value("depthwise", FilterKind::kDepthwise)
      .value("max_pool", FilterKind::kMaxPool);
  record<View>(module, "View")
      .def_readwrite("offset", &View::offset)
      .def_readwrite("row_stride", &View::row_stride)
      .def_readwrite("pixel_stride", &View::pixel_stride)
      .def_readwrite("element", &View::element)
      .def_readwrite("words", &View::words)
      .def_readwrite("upsampled", &View::upsampled);
  record<Destination>(module, "Destination")
      .def_readwrite("view", &Destination::view)
      .def_readwrite("height", &Destination::height)
      .def_readwrite("width", &Destination::width)
      .def_readwrite("halo", &Destination::halo)
      .def_readwrite("halo_fill", &Destination::halo_fill)
      .def_readwrite("scale", &Destination::scale)
      .def_readwrite("zero", &Destination::zero);
  record<Input>(module, "Input")
      .def_readwrite("out", &Input::out)
      .def_readwrite("blank", &Input::blank);
  record<Filter>(module, "Filter")
      .def_readwrite("kind", &Filter::kind)
      .def_readwrite("sources", &Filter::sources)
      .def_readwrite("kernel_size", &Filter::kernel_size)
      .def_readwrite("stride", &Filter::stride)
      .def_readwrite("groups", &Filter::groups)
      .def_readwrite("weights", &Filter::weights)
      .def_readwrite("scales", &Filter::scales)
      .def_readwrite("biases", &Filter::biases)
      .def_readwrite("activation", &Filter::activation)
      .def_readwrite("residual", &Filter::residual)
      .def_readwrite("residual_scale", &Filter::residual_scale)
      .def_readwrite("out", &Filter::out)
      .def_readwrite("pixel_list", &Filter::pixel_list);
  record<Attention>(module, "Attention")
      .def_readwrite("x", &Attention::x)
      .def_readwrite("out", &Attention::out)
      .def_readwrite("parameters", &Attention::parameters)
      .def_readwrite("channels", &Attention::channels)
      .def_readwrite("pixels", &Attention::pixels)
      .def_readwrite("width", &Attention::width)
      .def_readwrite("eps", &Attention::eps);
  record<Level>(module, "Level")
      .def_readwrite("first_anchor", &Level::first_anchor)
      .def_readwrite("height", &Level::height)
      .def_readwrite("width", &Level::width)
      .def_readwrite("stride", &Level::stride);
  record<Neighbourhood>(module, "Neighbourhood")
      .def_readwrite("level", &Neighbourhood::level)
      .def_readwrite("radius", &Neighbourhood::radius)
      .def_readwrite("pixel_list", &Neighbourhood::pixel_list);
  record<Candidates>(module, "Candidates")
      .def_readwrite("logits", &Candidates::logits)
      .def_readwrite("anchors", &Candidates::anchors)
      .def_readwrite("channels", &Candidates::channels)
      .def_readwrite("classes", &Candidates::classes)
      .def_readwrite("neighbourhoods", &Candidates::neighbourhoods);
  record<Boxes>(module, "Boxes")
      .def_readwrite("logits", &Boxes::logits)
      .def_readwrite("channels", &Boxes::channels)
      .def_readwrite("bins", &Boxes::bins)
      .def_readwrite("rotated", &Boxes::rotated)
      .def_readwrite("levels", &Boxes::levels);
  py::class_<Outcome>(module, "Outcome")
      .def_readonly("kept", &Outcome::kept)
      .def_readonly("candidates", &Outcome::candidates)
      .def_readonly("interrupted_threads", &Outcome::interrupted_threads);

  const auto without_gil = py::call_guard<py::gil_scoped_release>();
  py::class_<Steps>(module, "Steps")
      .def(py::init<std::vector<Step>>())
      .def(
          "run",
          [](const Steps& self, int threads, std::uintptr_t arena, std::uintptr_t image,
             int image_height, int image_width, std::uintptr_t confidences, double iou,
             int64_t max_candidates, int64_t max_kept, bool class_agnostic, std::uintptr_t boxes,
             std::uintptr_t scores, std::uintptr_t labels) {
            const Call call{arena,          image, image_height,   image_width,
                            confidences,    iou,   max_candidates, max_kept,
                            class_agnostic, boxes, scores,         labels};
            return run(self.steps, call, threads);
          },
          without_gil, "threads"_a, "arena"_a, "image"_a, "image_height"_a, "image_width"_a,
          "confidences"_a, "iou"_a, "max_candidates"_a, "max_kept"_a, "class_agnostic"_a, "boxes"_a,
          "scores"_a, "labels"_a);
  module.def("supports", supports);
  module.def("conv_silu", cpu::conv_silu, without_gil, "threads"_a, "element"_a, "maps"_a,
             "weights"_a, "scales"_a, "biases"_a, "residual"_a, "out"_a, "batch"_a, "height"_a,
             "width"_a, "kernel_size"_a, "stride"_a);
}

}  // namespace ivyolo
