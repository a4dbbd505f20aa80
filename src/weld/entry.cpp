#include "weld/entry.h"

#include <fmt/format.h>

#include <algorithm>
#include <cstring>
#include <set>

#include "plan/isa.h"
#include "plan/serialize.h"
#include "weld/views.h"

namespace spotweld::weld {
namespace {

// The state that a call copies in case it fails. That takes about two microseconds, and covers counters and positions.
constexpr int64_t kMaxBackupBytes = 64 << 10;

bool is_value(const Buffer& buffer) {
  if (buffer.storage == Storage::Number) return buffer.shape.empty() && buffer.strides.empty();
  return buffer.storage == Storage::Tensor;
}

bool fits(const Buffer& buffer, const Argument& argument, bool is_written) {
  const bool is_python_float = buffer.storage == Storage::Number && buffer.dtype == DType::F64;
  return is_value(buffer) && (is_python_float || (!argument.fixed && argument.excluded.empty())) &&
         (!argument.default_bits || (buffer.shape.empty() && !is_written));
}

bool fits(const Buffer& buffer, const SavedTensor& saved) {
  if (!is_value(buffer) || is_sized(buffer)) return false;
  const Tensor layout = layout_of(buffer, {});
  return layout.dtype == saved.dtype && layout.shape == saved.shape && lies_as(layout, saved.strides);
}

// Also gives the inputs their names.
Plan checked_plan(const Contents& contents, const Entry& entry, const Variant& variant, Plan plan) {
  const size_t arguments = entry.arguments.size();
  bool agrees = plan.inputs.size() == arguments + variant.tensors.size() && plan.outputs.size() == entry.outputs.size();
  const std::set<int> written(plan.written.begin(), plan.written.end());
  std::set<int> changing;
  for (size_t i = 0; agrees && i < plan.inputs.size(); ++i) {
    Buffer& buffer = plan.buffers[plan.inputs[i]];
    const bool is_written = written.contains(plan.inputs[i]);
    const bool is_weight = i >= arguments && !contents.position_in_state(variant.tensors[i - arguments]);
    if (i < arguments) {
      agrees = fits(buffer, entry.arguments[i], is_written);
      buffer.name = entry.arguments[i].name;
    } else {
      const SavedTensor& saved = contents.tensor(variant.tensors[i - arguments]);
      agrees = fits(buffer, saved) && !(is_weight && is_written);
      buffer.name = saved.name();
    }
    if (!is_weight) changing.insert(plan.inputs[i]);
  }
  for (const step::Launch& launch : plan.prepare) {
    agrees &= std::ranges::none_of(launch.buffers, [&](int buffer) { return changing.contains(buffer); });
  }
  for (size_t i = 0; agrees && i < plan.outputs.size(); ++i) {
    const Buffer& buffer = plan.buffers[plan.outputs[i]];
    agrees = is_value(buffer) && (!entry.outputs[i].is_number || buffer.shape.empty());
  }
  if (!agrees) fail(ErrorKind::Value, "a plan of the entry '{}' does not agree with its signature", entry.name);
  return plan;
}

bool may_fail(const Step& any, size_t position) {
  if (const auto* launch = std::get_if<step::Launch>(&any)) return !launch->faults.empty();
  if (const auto* jump = std::get_if<step::Jump>(&any)) {  // A loop can be interrupted.
    return std::ranges::any_of(jump->targets, [&](int target) { return std::cmp_less_equal(target, position); });
  }
  return std::holds_alternative<step::ReadSize>(any) || std::holds_alternative<step::Require>(any);
}

bool contains(const Range& range, int64_t value) { return range.lo <= value && value <= range.hi; }

std::optional<int64_t> integer_in(const DLTensor& given) {
  if (given.ndim != 0 || given.data == nullptr || find_dtype(given.dtype) != DType::I64 || !is_in_cpu_memory(given)) {
    return std::nullopt;
  }
  int64_t value = 0;
  std::memcpy(&value, static_cast<const std::byte*>(given.data) + given.byte_offset, sizeof(value));
  return value;
}

bool has_rank_of(const DLTensor& given, const Buffer& expected) {
  return given.ndim == std::ssize(expected.shape) && (given.ndim == 0 || given.shape != nullptr);
}

// A quick first test, which spares most calls the exceptions of the variants that they pass over.
bool is_within_ranges(const LoadedVariant& variant, std::span<const DLTensor> arguments) {
  for (size_t i = 0; i < arguments.size(); ++i) {
    const Buffer& expected = variant.argument(i);
    if (!has_rank_of(arguments[i], expected)) continue;
    for (size_t dim = 0; dim < expected.shape.size(); ++dim) {
      if (!contains(expected.shape[dim].range(), arguments[i].shape[dim])) return false;
    }
    const std::optional<int64_t> value = expected.value ? integer_in(arguments[i]) : std::nullopt;
    if (value && !contains(expected.value->range(), *value)) return false;
  }
  return true;
}

template <class RangeIn>
Range hull_of(std::span<const LoadedVariant> variants, const RangeIn& range_in) {
  Range hull = range_in(variants[0]);
  for (const LoadedVariant& variant : variants) {
    hull = {std::min(hull.lo, range_in(variant).lo), std::max(hull.hi, range_in(variant).hi)};
  }
  return hull;
}

std::string as_demand(const Range& range) {
  return range.lo == range.hi ? std::to_string(range.lo) : fmt::format("between {} and {}", range.lo, range.hi);
}

}  // namespace

LoadedVariant::LoadedVariant(const Contents& contents, const Entry& entry, const Variant& variant, Plan plan,
                             size_t number)
    : executable_(checked_plan(contents, entry, variant, std::move(plan))),
      number_(number),
      argument_count_(entry.arguments.size()),
      output_bases_(bases_of_outputs(this->plan())),
      launches_list_writes_(contents.version > 1) {
  for (size_t k = 0; k < variant.tensors.size(); ++k) {
    const size_t input = argument_count_ + k;
    const std::optional<size_t> in_state = contents.position_in_state(variant.tensors[k]);
    (in_state ? state_ : weights_)
        .push_back({this->plan().inputs[input], in_state.value_or(variant.tensors[k]), writes(input)});
  }
  choose_backups(contents);
}

void LoadedVariant::choose_backups(const Contents& contents) {
  size_t launches = 0;
  size_t before_failure = 0;  // The launches that may have begun when the call fails.
  for (size_t position = 0; position < plan().steps.size(); ++position) {
    launches += std::holds_alternative<step::Launch>(plan().steps[position]) ? 1 : 0;
    if (may_fail(plan().steps[position], position)) before_failure = launches;
  }
  const auto bytes_of = [&](const Binding& one) { return bytes_to_allocate(contents.state[one.position].tensor()); };
  std::vector<Binding> smallest_first = state_;
  std::ranges::stable_sort(smallest_first, {}, bytes_of);
  int64_t room = kMaxBackupBytes;
  for (const Binding& binding : smallest_first) {
    if (bytes_of(binding) > room) break;
    if (!binding.is_written || !may_write(std::span(executable_.launches()).first(before_failure), binding.buffer))
      continue;
    backed_up_.push_back(binding);
    room -= bytes_of(binding);
  }
}

bool LoadedVariant::writes(size_t input) const { return std::ranges::count(plan().written, plan().inputs[input]) > 0; }

bool LoadedVariant::may_write(std::span<const step::Launch> launches, int buffer) const {
  return std::ranges::any_of(launches, [&](const step::Launch& launch) {
    return std::ranges::count(launches_list_writes_ ? launch.written : launch.buffers, buffer) > 0;
  });
}

size_t LoadedVariant::input_behind(size_t output) const {
  return std::ranges::find(plan().inputs, base_of(output)) - plan().inputs.begin();
}

std::optional<size_t> LoadedVariant::argument_behind(size_t output) const {
  const size_t input = input_behind(output);
  return input < argument_count_ ? std::optional(input) : std::nullopt;
}

bool LoadedVariant::shows_saved_tensor(size_t output) const {
  const size_t input = input_behind(output);
  return input >= argument_count_ && input < plan().inputs.size();
}

LoadedEntry::LoadedEntry(const Entry& saved, std::vector<LoadedVariant> variants)
    : saved_(&saved), variants_(std::move(variants)) {
  const auto kind_of = [](const Buffer& one) {
    return std::tuple(one.storage, one.dtype, one.shape.size(), one.on_host);
  };
  for (const LoadedVariant& variant : variants_) {
    for (size_t i = 0; i < saved.arguments.size(); ++i) {
      if (kind_of(variant.argument(i)) == kind_of(argument(i))) continue;
      fail(ErrorKind::Value, "the variants of the entry '{}' disagree on the type of its argument '{}'", saved.name,
           saved.arguments[i].name);
    }
  }
}

bool LoadedEntry::may_write(size_t argument) const {
  return std::ranges::any_of(variants_, [&](const LoadedVariant& variant) { return variant.writes(argument); });
}

Range LoadedEntry::range_of(size_t argument, size_t dim) const {
  return hull_of(variants_,
                 [&](const LoadedVariant& variant) { return variant.argument(argument).shape[dim].range(); });
}

std::optional<DLTensor> LoadedEntry::default_of(size_t argument) const {
  const Argument& saved = saved_->arguments[argument];
  const void* data = saved.default_bits ? &*saved.default_bits : nullptr;
  if (saved.fixed) data = &*saved.fixed;
  if (data == nullptr) return std::nullopt;
  return DLTensor{
      .data = const_cast<void*>(data), .device = {kDLCPU, 0}, .dtype = to_dlpack(this->argument(argument).dtype)};
}

std::vector<DLTensor> LoadedEntry::complete(std::span<const DLTensor> given,
                                            std::span<const std::string_view> names) const {
  const std::vector<Argument>& expected = saved_->arguments;
  if (names.empty() && given.size() >= expected.size()) return {given.begin(), given.end()};
  std::vector<const DLTensor*> placed(expected.size());
  for (size_t k = 0; k < given.size(); ++k) {
    const size_t position =
        names.empty() ? k : std::ranges::find(expected, names[k], &Argument::name) - expected.begin();
    if (position == expected.size()) {
      std::vector<std::string> known(expected.size());
      std::ranges::transform(expected, known.begin(), &Argument::name);
      fail(ErrorKind::Guard, "there is no argument '{}'. The arguments are: {}", names[k], fmt::join(known, ", "));
    }
    if (placed[position] != nullptr) fail(ErrorKind::Guard, "argument '{}' is given twice", names[k]);
    placed[position] = &given[k];
  }
  std::vector<DLTensor> arguments;
  for (size_t i = 0; i < expected.size(); ++i) {
    const std::optional<DLTensor> value = placed[i] != nullptr ? *placed[i] : default_of(i);
    if (!value) fail(ErrorKind::Guard, "argument '{}' is missing, and has no default", expected[i].name);
    arguments.push_back(*value);
  }
  return arguments;
}

void LoadedEntry::check_count(size_t arguments) const {
  if (arguments == saved_->arguments.size()) return;
  fail(ErrorKind::Guard, "the program takes {} arguments, but {} were given", saved_->arguments.size(), arguments);
}

LoadedEntry::Choice LoadedEntry::check_against(const LoadedVariant& variant,
                                               std::span<const DLTensor> arguments) const {
  return {variant, Arguments(variant.executable(), saved_->arguments, arguments)};
}

// Users know the range that they declared, and not how the variants divide it.
void LoadedEntry::check_ranges(std::span<const DLTensor> arguments) const {
  for (size_t i = 0; i < arguments.size(); ++i) {
    const DLTensor& given = arguments[i];
    const Buffer& expected = argument(i);
    if (!has_rank_of(given, expected)) continue;
    for (int dim = 0; dim < given.ndim; ++dim) {
      if (contains(range_of(i, dim), given.shape[dim])) continue;
      fail(ErrorKind::Guard, "argument '{}' has shape [{}], but dimension {} must be {}", expected.name,
           fmt::join(std::span(given.shape, given.ndim), ", "), dim, as_demand(range_of(i, dim)));
    }
    const Range values = hull_of(variants_, [&](const LoadedVariant& variant) {
      const std::optional<Expr>& value = variant.argument(i).value;
      return value ? value->range() : Range{INT64_MIN, INT64_MAX};
    });
    if (const std::optional<int64_t> value = integer_in(given); value && !contains(values, *value)) {
      fail(ErrorKind::Guard, "argument '{}' is {}, but it must be {}", expected.name, *value, as_demand(values));
    }
  }
}

LoadedEntry::Choice LoadedEntry::choose(std::span<const DLTensor> arguments) const {
  check_count(arguments.size());
  if (variants_.size() == 1) return check_against(variants_[0], arguments);
  std::vector<std::string> reasons;
  // The second round only gathers reasons.
  for (const bool within : {true, false}) {
    for (const LoadedVariant& variant : variants_) {
      if (is_within_ranges(variant, arguments) != within) continue;
      try {
        return check_against(variant, arguments);
      } catch (const Error& error) {
        if (error.kind() != ErrorKind::Guard) throw;
        if (std::ranges::count(reasons, std::string(error.what())) == 0) reasons.emplace_back(error.what());
      }
    }
    if (!reasons.empty()) break;
    check_ranges(arguments);
  }
  if (reasons.size() == 1) throw Error(ErrorKind::Guard, reasons[0]);
  fail(ErrorKind::Guard, "no variant of '{}' takes these arguments:\n- {}", saved_->name, fmt::join(reasons, "\n- "));
}

std::vector<LoadedEntry> load_entries(const Contents& contents, const Code& code) {
  std::vector<LoadedEntry> entries;
  size_t number = 0;
  for (const Entry& entry : contents.entries) {
    std::vector<LoadedVariant> variants;
    variants.reserve(entry.variants.size());
    for (const Variant& variant : entry.variants) {
      Plan plan = deserialize(code.plans.at(number));
      if (plan.architecture != find_architecture(code.target).value_or(0)) {
        fail(ErrorKind::Value, "its plan for '{}' is for another device", code.target);
      }
      try {
        variants.emplace_back(contents, entry, variant, std::move(plan), number++);
      } catch (const Error& error) {  // What would be a bug in a plan from the compiler is bad input here.
        throw Error(error.kind() == ErrorKind::Runtime ? ErrorKind::Unsupported : ErrorKind::Value, error.what());
      }
    }
    entries.emplace_back(entry, std::move(variants));
  }
  return entries;
}

}  // namespace spotweld::weld
