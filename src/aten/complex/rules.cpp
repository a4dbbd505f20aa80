#include "aten/complex/rules.h"

#include <algorithm>

#include "graph/complex.h"

namespace spotweld::aten::complex {
namespace {

using List = std::vector<op::Argument>;

bool holds_complex(const Arguments& args, const op::Argument& argument) {
  if (const auto* list = std::get_if<List>(&argument.value)) {
    return std::ranges::any_of(*list, [&](const op::Argument& item) { return holds_complex(args, item); });
  }
  const auto* operand = std::get_if<op::Argument::Operand>(&argument.value);
  if (operand != nullptr) return is_complex(args.operands()[operand->position].own.type.dtype);
  return std::holds_alternative<op::Argument::Complex>(argument.value);
}

// In its own dtype.
Complex parts_of(const Arguments& args, const op::Argument& argument) {
  if (const auto* number = std::get_if<op::Argument::Complex>(&argument.value)) {
    const auto part = [&](double value) { return full(args.builder(), Scalar::of_float(DType::F64, value)); };
    return {part(number->real), part(number->imag)};
  }
  const Tensor x = args.tensor_of(argument);
  return holds_complex(args, argument) ? split(x) : from_real(x);
}

Type with_real_dtype(Type type) {
  type.dtype = part_type(type.dtype);
  return type;
}

Rules make_complex_rules() {
  Rules rules;
  add_elementwise_rules(rules);
  add_fourier_rules(rules);
  add_linear_rules(rules);
  add_product_rules(rules);
  return rules;
}

}  // namespace

const Rules& all_complex_rules() {
  static const Rules rules = make_complex_rules();
  return rules;
}

bool takes(const std::string& name, const Arguments& arguments) {
  return std::ranges::any_of(arguments.results(), is_complex, &Type::dtype) ||
         std::ranges::any_of(
             arguments.call().arguments,
             [&](const op::NamedArgument& named) { return holds_complex(arguments, named.argument); }) ||
         (all_complex_rules().by_name().contains(name) && !all_rules().by_name().contains(name));
}

std::vector<Tensor> apply_complex_rule(const std::string& name, const Arguments& arguments) {
  const auto found = all_complex_rules().by_name().find(name);
  if (found == all_complex_rules().by_name().end()) {
    fail(ErrorKind::Unsupported, "Spotweld has no rule for it{}",
         all_rules().by_name().contains(name) ? " with complex numbers" : "");
  }
  try {
    const std::vector<Tensor> made = found->second(arguments).tensors;
    std::vector<Tensor> tensors;
    for (const Type& type : arguments.results()) tensors.push_back(conform(made.at(tensors.size()), as_pairs(type)));
    return tensors;
  } catch (const Error& error) {
    if (error.kind() == ErrorKind::Internal) throw;
    fail(ErrorKind::Unsupported, "{}", error.what());  // Eager raises it.
  }
}

bool is_complex_argument(const Arguments& args, std::string_view name) { return holds_complex(args, args.get(name)); }

Complex argument(const Arguments& args, std::string_view name, DType part) {
  return parts_of(args, args.get(name)).to(part);
}

Complex argument(const Arguments& args, std::string_view name) {
  const DType part = part_type(args.dtype());
  if (!is_float(part) || is_half(part)) fail(ErrorKind::Unsupported, "it gives {}", name_of(part));
  return argument(args, name, part);
}

Tensor result(const Arguments& args, const Complex& z) {
  if (!is_complex(args.dtype())) fail(ErrorKind::Unsupported, "it drops an imaginary part");
  const Type type = with_real_dtype(args.results()[0]);
  return join(z.map([&](const Tensor& part) { return conform(part, type); }));
}

void require_result_dtype(const Arguments& args, std::initializer_list<std::string_view> names) {
  for (const std::string_view name : names) {
    if (args.has(name) && args.operand(name).own.type.dtype != args.dtype()) {
      fail(ErrorKind::Unsupported, "its argument '{}' is not of dtype {}", name, name_of(args.dtype()));
    }
  }
}

RealCall::RealCall(const Arguments& args, std::string_view names, const Projection& projection)
    : args_(&args), call_(args.call()), operands_(args.operands().begin(), args.operands().end()) {
  const std::string words = fmt::format(" {} ", names);
  for (auto& [name, value] : call_.arguments) {
    if (words.find(fmt::format(" {} ", name)) != std::string::npos) {
      project(value, projection);
    } else if (holds_complex(args, value)) {
      fail(ErrorKind::Unsupported, "its argument '{}' is complex", name);
    }
  }
  for (const Type& type : args.results()) results_.push_back(with_real_dtype(type));
}

void RealCall::project(op::Argument& argument, const Projection& projection) {
  if (std::holds_alternative<std::monostate>(argument.value)) return;
  if (auto* list = std::get_if<List>(&argument.value)) {
    for (op::Argument& item : *list) project(item, projection);
    return;
  }
  const Tensor projected = projection(parts_of(*args_, argument));
  Strided own{projected, {.form = Form::Number}};
  std::optional<Strided> root;
  if (const auto* operand = std::get_if<op::Argument::Operand>(&argument.value)) {
    const CallOperand& original = args_->operands()[operand->position];
    own.type = original.own.type;
    if (is_complex(own.type.dtype) && original.root.type.dtype == own.type.dtype) {
      root = {projection(split(original.root.elements)), original.root.type};
      root->type.dtype = projected.dtype();
    }
  }
  own.type.dtype = projected.dtype();
  argument.value = op::Argument::Operand{static_cast<int>(operands_.size())};
  operands_.push_back({own, root.value_or(own)});
}

}  // namespace spotweld::aten::complex
