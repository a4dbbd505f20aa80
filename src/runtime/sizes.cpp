#include "runtime/sizes.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

namespace spotweld::runtime {
namespace {

using Part = Source::Part;

const Buffer& buffer_of(const Plan& plan, size_t input) { return plan.buffers[plan.inputs[input]]; }

std::string describe(const Source& source) {
  if (source.part == Part::Value) return "the value";
  return fmt::format("{} {}", source.part == Part::Shape ? "dimension" : "stride", source.dim);
}

[[noreturn]] void refuse(const Plan& plan, const Source& source, const Given& given, const std::string& demand) {
  const std::string& name = buffer_of(plan, source.input).name;
  if (source.part == Part::Value) {
    fail(ErrorKind::Guard, "argument '{}' is {}, but it must be {}", name, given.number, demand);
  }
  const bool shape = source.part == Part::Shape;
  fail(ErrorKind::Guard, "argument '{}' has {} [{}], but {} must be {}", name, shape ? "shape" : "strides",
       fmt::join(shape ? given.shape : given.strides, ", "), describe(source), demand);
}

void check_rank(const Buffer& expected, const Given& given) {
  if (expected.storage != Storage::Tensor) return;
  if (given.shape.size() == expected.shape.size() && given.strides.size() == expected.shape.size()) return;
  fail(ErrorKind::Guard, "argument '{}' has shape [{}], but it must have {} dimensions", expected.name,
       fmt::join(given.shape, ", "), expected.shape.size());
}

bool stride_matters(const Given& given, size_t dim) {
  return given.shape[dim] != 1 && std::ranges::count(given.shape, 0) == 0;
}

int64_t solve(const Plan& plan, const Solution& solution, const Given& given, const Sizes& sizes) {
  const Source& source = solution.source;
  check_rank(buffer_of(plan, source.input), given);
  const Range range = plan.sizes[solution.size].range;
  const __int128 rest = sizes(solution.rest);
  const int64_t seen = source.part == Part::Value
                           ? given.number
                           : (source.part == Part::Shape ? given.shape : given.strides)[source.dim];
  const __int128 value = (seen - rest) / solution.scale;
  if (source.part == Part::Stride && !stride_matters(given, source.dim)) {
    return static_cast<int64_t>(std::clamp<__int128>(value, range.lo, range.hi));
  }
  const auto at = [&](int64_t size) { return rest + static_cast<__int128>(size) * solution.scale; };
  if (value < range.lo || value > range.hi || at(static_cast<int64_t>(value)) != seen) {
    refuse(plan, source, given,
           fmt::format("between {} and {}{}", at(range.lo), at(range.hi),
                       solution.scale == 1 ? "" : fmt::format(", in steps of {}", solution.scale)));
  }
  return static_cast<int64_t>(value);
}

}  // namespace

void Sizes::require(const Guard& guard) const {
  if ((*this)(guard.margin) < 0) throw Error(guard.fault.kind, guard.fault.message);
}

Binder::Binder(const Plan& plan) : solutions_(solve_sizes(plan)) {
  for (size_t input = 0; input < plan.inputs.size(); ++input) {
    if (is_sized(buffer_of(plan, input))) sized_inputs_.push_back(input);
  }
}

Sizes Binder::bind(const Plan& plan, const std::function<Given(size_t)>& given) const {
  Sizes sizes;
  sizes.values.reserve(plan.sizes.size());
  for (const Var& size : plan.sizes) sizes.values.push_back(size.range.lo);
  for (const Solution& solution : solutions_) {
    sizes.values[solution.size] = solve(plan, solution, given(solution.source.input), sizes);
  }
  for (const size_t input : sized_inputs_) check(plan, input, given(input), sizes);
  for (const Guard& guard : plan.guards) sizes.require(guard);
  return sizes;
}

std::string Binder::reason_for(const Plan& plan, const Expr& expected) const {
  std::string reason;
  for (const Solution& solution : solutions_) {
    if (!expected.uses(VarKind::Size, solution.size)) continue;
    reason += fmt::format("{} {} of '{}'", reason.empty() ? ", to match" : " and", describe(solution.source),
                          buffer_of(plan, solution.source.input).name);
  }
  return reason;
}

void Binder::check(const Plan& plan, size_t input, const Given& given, const Sizes& sizes) const {
  const Buffer& buffer = buffer_of(plan, input);
  const auto compare = [&](Part part, size_t dim, const Expr& expected, int64_t seen) {
    if (sizes(expected) == seen) return;
    refuse(plan, {input, part, dim}, given, fmt::format("{}{}", sizes(expected), reason_for(plan, expected)));
  };
  if (buffer.value) compare(Part::Value, 0, *buffer.value, given.number);
  if (buffer.storage != Storage::Tensor) return;
  check_rank(buffer, given);
  for (size_t dim = 0; dim < buffer.shape.size(); ++dim) compare(Part::Shape, dim, buffer.shape[dim], given.shape[dim]);
  for (size_t dim = 0; dim < buffer.shape.size(); ++dim) {
    if (stride_matters(given, dim)) compare(Part::Stride, dim, buffer.strides[dim], given.strides[dim]);
  }
}

}  // namespace spotweld::runtime
