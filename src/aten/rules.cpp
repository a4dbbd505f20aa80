#include "aten/rules.h"

#include <algorithm>

#include "aten/complex/rules.h"
#include "aten/empty_results.h"

namespace spotweld::aten {
namespace {

std::string full_name(std::string_view name) {
  for (const std::string_view library :
       {"builtins.", "math.", "operator.", "spotweld.", "torch.", "torchvision.", "transformers."}) {
    if (name.starts_with(library)) return std::string(name);
  }
  const std::string qualified = name.starts_with("prims.") ? std::string(name) : "aten." + std::string(name);
  return std::ranges::count(qualified, '.') == 1 ? qualified + ".default" : qualified;
}

Rules make_rules() {
  Rules rules;
  add_activation_rules(rules);
  add_arithmetic_rules(rules);
  add_assembly_rules(rules);
  add_attention_rules(rules);
  add_convolution_rules(rules);
  add_creation_rules(rules);
  add_detection_rules(rules);
  add_distinct_rules(rules);
  add_gather_rules(rules);
  add_gradient_rules(rules);
  add_grouped_rules(rules);
  add_linear_system_rules(rules);
  add_loss_rules(rules);
  add_matmul_rules(rules);
  add_normalization_rules(rules);
  add_number_rules(rules);
  add_orthogonal_rules(rules);
  add_pointwise_rules(rules);
  add_pooling_rules(rules);
  add_random_rules(rules);
  add_reduction_rules(rules);
  add_resampling_rules(rules);
  add_scan_rules(rules);
  add_scatter_rules(rules);
  add_segment_rules(rules);
  add_sorting_rules(rules);
  add_special_rules(rules);
  add_view_rules(rules);
  return rules;
}

Shape without_ones(Shape shape) {
  std::erase(shape, Expr(1));
  return shape;
}

Tensor zeros(Builder& builder, const Type& type) { return full(builder, Scalar::of_int(type.dtype, 0), type.shape); }

std::vector<Tensor> run(const Rules::Rule& rule, const Arguments& arguments) {
  const std::span<const Type> types = arguments.results();
  try {
    if (!types.empty() && element_count(types[0].shape).range().lo <= 0) check_despite_empty_result(arguments);
    if (types.empty() || !std::ranges::all_of(types, &Type::empty)) return rule(arguments).tensors;
  } catch (const Error& error) {
    if (error.kind() == ErrorKind::Unsupported || error.kind() == ErrorKind::Internal) throw;
    // Sizes that are written differently may be equal all the same.
    if (arguments.is_sized()) fail(ErrorKind::Unsupported, "{}", error.what());
    const Tensor never = full(arguments.builder(), Scalar::of_int(DType::Bool, 0));
    check(never, never, error.kind(), error.what());
  }
  std::vector<Tensor> tensors;
  for (const Type& type : types) tensors.push_back(zeros(arguments.builder(), type));
  return tensors;
}

}  // namespace

void Rules::add(std::string_view names, const Rule& rule) {
  while (!names.empty()) {
    const size_t end = std::min(names.find(' '), names.size());
    const std::string name = full_name(names.substr(0, end));
    if (!rules_.emplace(name, rule).second) fail(ErrorKind::Internal, "{} has two rules", name);
    names.remove_prefix(std::min(end + 1, names.size()));
  }
}

const Rules& all_rules() {
  static const Rules rules = make_rules();
  return rules;
}

std::vector<Tensor> apply_rule(const std::string& name, const Arguments& arguments) {
  if (complex::takes(name, arguments)) return complex::apply_complex_rule(name, arguments);
  const auto found = all_rules().by_name().find(name);
  if (found == all_rules().by_name().end()) fail(ErrorKind::Unsupported, "Spotweld has no rule for it");
  std::vector<Tensor> tensors = run(found->second, arguments);
  const std::span<const Type> types = arguments.results();
  // Overloads that differ only in trailing results share a rule.
  if (tensors.size() < types.size()) fail(ErrorKind::Unsupported, "it has {} results", types.size());
  tensors.erase(tensors.begin() + std::ssize(types), tensors.end());
  for (size_t k = 0; k < types.size(); ++k) {
    // A result that the call does not ask for, such as a gradient, is empty.
    tensors[k] = types[k].empty() ? zeros(arguments.builder(), types[k]) : conform(tensors[k], types[k]);
  }
  return tensors;
}

Tensor conform(const Tensor& tensor, const Type& type) {
  if (type.empty()) return zeros(tensor.builder(), type);
  const Shape shape = tensor.shape();
  if (const Shape own = without_ones(shape), wanted = without_ones(type.shape);
      std::ranges::equal(own, wanted, may_equal)) {
    const Tensor converted = tensor.to(type.dtype);
    return (own == wanted ? converted : converted.reshape(own).expand(wanted)).reshape(type.shape);
  }
  const auto broadcasts = [](const Expr& from, const Expr& to) { return from == 1 || may_equal(from, to); };
  if (tensor.rank() > type.rank() || !std::equal(shape.rbegin(), shape.rend(), type.shape.rbegin(), broadcasts)) {
    fail(ErrorKind::Unsupported, "it was traced with shape {}, but computes shape {}", to_string(type.shape),
         to_string(shape));
  }
  return tensor.to(type.dtype).expand(type.shape);
}

Expr from_the_start(const Expr& position, const Expr& size) {
  const Expr bounded =
      position.is_constant() ? std::clamp(position.value(), -size.range().hi - 1, size.range().hi) : position;
  return bounded + clamp(-bounded, 0, 1) * size;
}

Expr checked_index(Builder& builder, const Expr& index, const Expr& size) {
  const Fault fault{ErrorKind::Index,
                    fmt::format("index {} is out of range for size {}", to_string(index), to_string(size))};
  const Expr position = from_the_start(index, size);
  builder.require(0, position, fault);
  builder.require(position + 1, size, fault);
  return position;
}

void require_float(const Tensor& x) {
  if (!is_float(x.dtype())) fail(ErrorKind::Unsupported, "it is not defined for {}", name_of(x.dtype()));
}

void require_same_dtype(const Tensor& a, const Tensor& b) {
  if (a.dtype() != b.dtype()) {
    fail(ErrorKind::Runtime, "expected tensors of one dtype, but got {} and {}", name_of(a.dtype()),
         name_of(b.dtype()));
  }
}

}  // namespace spotweld::aten
