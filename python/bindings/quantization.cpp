#include "quantization.h"

#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "options.h"
#include "program.h"
#include "quantize/compensate.h"
#include "quantize/survey.h"

namespace spotweld::python {
namespace {

namespace nb = nanobind;

using Survey = std::pair<std::shared_ptr<Program>, std::vector<quantize::Layer>>;

Survey compile_survey(const Graph& graph, const Program& program, quantize::Statistic statistic,
                      const std::vector<size_t>& corrections, nb::handle settings) {
  Options options = options_of(settings);
  const nb::gil_scoped_release unlocked;
  auto [measuring, layers] = survey(unquantized_primitives_of(graph, program.target, options), statistic, corrections);
  options.is_lowered = true;
  Plan plan = compile(std::move(measuring), program.target, options);
  return {std::make_shared<Program>(Program{runtime::Executable(std::move(plan)), program.target}), std::move(layers)};
}

template <class Element>
using DenseMatrix = nb::ndarray<Element, nb::ndim<2>, nb::c_contig, nb::device::cpu>;

void round_in_place(const DenseMatrix<float>& weights, const DenseMatrix<const double>& moments, int bits) {
  const nb::gil_scoped_release unlocked;
  quantize::round_group({weights.data(), weights.size()}, {moments.data(), moments.size()},
                        static_cast<int>(weights.shape(0)), bits);
}

}  // namespace

void bind_quantization(nb::module_& module) {
  using quantize::Layer, quantize::Matrix, quantize::Statistic;
  nb::enum_<Statistic>(module, "Statistic").value("errors", Statistic::Errors).value("moments", Statistic::Moments);
  nb::class_<Matrix>(module, "Matrix")
      .def_ro("shape", &Matrix::shape)
      .def_ro("strides", &Matrix::strides)
      .def_ro("offset", &Matrix::offset)
      .def_ro("group", &Matrix::group);
  nb::class_<Layer>(module, "Layer")
      .def_ro("input", &Layer::input)
      .def_ro("name", &Layer::name)
      .def_ro("is_lookup", &Layer::is_lookup)
      .def_ro("dtype", &Layer::dtype)
      .def_ro("bits", &Layer::bits)
      .def_ro("bytes", &Layer::bytes)
      .def_ro("output", &Layer::output)
      .def_ro("matrix", &Layer::matrix);
  module.def("survey", compile_survey);
  module.def("round_group", round_in_place, nb::arg("weights").noconvert(), nb::arg("moments"), nb::arg("bits"));
}

}  // namespace spotweld::python
