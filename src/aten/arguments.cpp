#include "aten/arguments.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <utility>

namespace spotweld::aten {
namespace {

using List = std::vector<op::Argument>;

std::optional<Scalar> literal_of(const op::Argument& argument) {
  if (const auto* value = std::get_if<bool>(&argument.value)) return Scalar::of_int(DType::Bool, *value ? 1 : 0);
  if (const auto* value = std::get_if<int64_t>(&argument.value)) return Scalar::of_int(DType::I64, *value);
  if (const auto* value = std::get_if<double>(&argument.value)) return Scalar::of_float(DType::F64, *value);
  return std::nullopt;
}

Scalar known_number(const op::Argument& argument, std::string_view name) {
  const auto value = literal_of(argument);
  if (!value) fail(ErrorKind::Unsupported, "its argument '{}' is not a number known when compiling", name);
  return *value;
}

Expr size_of(const op::Argument& argument, std::string_view name) {
  const auto* size = std::get_if<Expr>(&argument.value);
  return size != nullptr ? *size : known_number(argument, name).as_int();
}

const List& list_of(const op::Argument& argument, std::string_view name) {
  const auto* list = std::get_if<List>(&argument.value);
  if (list == nullptr) fail(ErrorKind::Unsupported, "its argument '{}' is not a list", name);
  return *list;
}

int category(DType dtype) { return is_float(dtype) ? 2 : is_integer(dtype) ? 1 : 0; }

// The finite values that eager converts to `to` without complaint. A negative integer may wrap into an unsigned type.
std::pair<double, double> convertible_range(DType from, DType to) {
  if (is_float(to)) return {-largest_finite(to), largest_finite(to)};
  const double high = Scalar::highest(to).as_float();
  return {to == DType::U8 && !is_float(from) ? -high : Scalar::lowest(to).as_float(), high};
}

}  // namespace

const op::Argument* Arguments::find(std::string_view name) const {
  const auto found = std::ranges::find(call_->arguments, name, &op::NamedArgument::name);
  if (found == call_->arguments.end() || std::holds_alternative<std::monostate>(found->argument.value)) return nullptr;
  return &found->argument;
}

const op::Argument& Arguments::get(std::string_view name) const {
  const op::Argument* argument = find(name);
  if (argument == nullptr) fail(ErrorKind::Unsupported, "it lacks the argument '{}'", name);
  return *argument;
}

bool Arguments::has(std::string_view name) const { return find(name) != nullptr; }

bool Arguments::is_number(std::string_view name) const {
  return literal_of(get(name)).has_value() || is_size(name) || operand(name).own.type.form == Form::Number;
}

Tensor Arguments::tensor_of(const op::Argument& argument) const {
  if (const auto value = literal_of(argument)) return full(*builder_, *value);
  if (const auto* size = std::get_if<Expr>(&argument.value)) return iota(*builder_, {}, *size);
  const auto* operand = std::get_if<op::Argument::Operand>(&argument.value);
  if (operand == nullptr) fail(ErrorKind::Unsupported, "an argument is neither a tensor nor a real number");
  return operands_[operand->position].own.elements;
}

Tensor Arguments::tensor(std::string_view name) const { return tensor_of(get(name)); }

Tensor Arguments::scalar(std::string_view name, DType to) const {
  const Tensor value = tensor(name);
  if (to == DType::Bool || promote(value.dtype(), to) == to) {
    if (to != DType::F16 || value.dtype() == to) return value.to(to);
  }
  const auto [low, high] = convertible_range(value.dtype(), to);
  const std::string message = fmt::format("value cannot be converted to type {} without overflow", name_of(to));
  if (const auto known = value.constant()) {
    const double x = known->as_float();
    if ((low <= x && x <= high) || (is_float(to) && !std::isfinite(x))) return value.to(to);
    fail(ErrorKind::Runtime, "{}", message);
  }
  const Tensor x = value.to(DType::F64);
  const Tensor fits = (x >= low) & (x <= high);
  return check(value.to(to), is_float(to) ? fits | ~is_finite(x) : fits, ErrorKind::Runtime, message);
}

std::vector<Tensor> Arguments::tensors(std::string_view name) const {
  std::vector<Tensor> result;
  for (const op::Argument& item : list_of(get(name), name)) result.push_back(tensor_of(item));
  return result;
}

std::vector<std::optional<Tensor>> Arguments::optional_tensors(std::string_view name) const {
  std::vector<std::optional<Tensor>> result;
  for (const op::Argument& item : list_of(get(name), name)) {
    result.push_back(std::holds_alternative<std::monostate>(item.value) ? std::nullopt
                                                                        : std::optional(tensor_of(item)));
  }
  return result;
}

const CallOperand& Arguments::operand(std::string_view name) const {
  const auto* operand = std::get_if<op::Argument::Operand>(&get(name).value);
  if (operand == nullptr) fail(ErrorKind::Unsupported, "its argument '{}' is not a tensor", name);
  return operands_[operand->position];
}

int64_t Arguments::integer(std::string_view name) const { return known_number(get(name), name).as_int(); }

double Arguments::real(std::string_view name) const { return known_number(get(name), name).as_float(); }

std::string Arguments::text(std::string_view name) const {
  const auto* value = has(name) ? std::get_if<std::string>(&get(name).value) : nullptr;
  return value != nullptr ? *value : std::string();
}

std::vector<int64_t> Arguments::integers(std::string_view name) const {
  if (!has(name)) return {};
  if (literal_of(get(name))) return {integer(name)};
  std::vector<int64_t> result;
  for (const op::Argument& item : list_of(get(name), name)) result.push_back(known_number(item, name).as_int());
  return result;
}

std::vector<int64_t> Arguments::integers(std::string_view name, int count) const {
  std::vector<int64_t> result = integers(name);
  if (result.size() == 1) result.assign(count, int64_t{result[0]});
  if (std::ssize(result) != count) fail(ErrorKind::Runtime, "'{}' must be one integer or {} of them", name, count);
  return result;
}

bool Arguments::is_size(std::string_view name) const {
  return std::holds_alternative<Expr>(get(name).value) || std::holds_alternative<int64_t>(get(name).value);
}

Expr Arguments::size(std::string_view name) const { return size_of(get(name), name); }

std::vector<Expr> Arguments::sizes(std::string_view name) const {
  if (!has(name)) return {};
  if (is_size(name)) return {size(name)};
  std::vector<Expr> result;
  for (const op::Argument& item : list_of(get(name), name)) result.push_back(size_of(item, name));
  return result;
}

bool Arguments::is_sized() const {
  const auto sized = [](const Type& type) { return !std::ranges::all_of(type.shape, &Expr::is_constant); };
  return std::ranges::any_of(results_, sized) ||
         std::ranges::any_of(operands_, [&](const CallOperand& operand) { return sized(operand.own.type); });
}

Axes Arguments::axes(std::string_view name, int rank) const {
  Axes result;
  for (const int64_t axis : integers(name)) result.push_back(wrap_axis(axis, rank));
  std::ranges::sort(result);
  if (const auto twice = std::ranges::adjacent_find(result); twice != result.end()) {
    fail(ErrorKind::Runtime, "dim {} appears multiple times in the list of dims", *twice);
  }
  return result.empty() ? axis_range(0, rank) : result;
}

DType Arguments::common_dtype(std::initializer_list<std::string_view> names) const {
  // Tensors with dimensions rank above 0-d tensors, and those above numbers. A lower rank counts only where it is of a
  // higher category.
  std::array<std::optional<DType>, 3> ranks;
  const op::Argument* default_float = find("default_dtype");
  for (const std::string_view name : names) {
    const Tensor value = tensor(name);
    DType dtype = value.dtype();
    if (is_number(name) && is_float(dtype)) {
      dtype = default_float != nullptr ? std::get<DType>(default_float->value) : DType::F32;
    }
    std::optional<DType>& slot = ranks[is_number(name) ? 0 : value.rank() == 0 ? 1 : 2];
    slot = promote(slot.value_or(dtype), dtype);
  }
  DType result = DType::Bool;
  for (const std::optional<DType>& dtype : ranks) {
    if (dtype && category(*dtype) >= category(result)) result = *dtype;
  }
  return result;
}

Tensor Arguments::random_bits(Shape shape) const {
  if (has("generator")) fail(ErrorKind::Unsupported, "it draws from a generator of its own");
  return {*builder_, builder_->random(std::move(shape), effects_->next_stream++)};
}

}  // namespace spotweld::aten
