#include "loops/analysis.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstdlib>

#include "support/overloaded.h"

namespace spotweld::loops {
namespace {

// An access counts as large if it touches at least this fraction of the bytes that the largest does.
constexpr int64_t kLargeAccessFraction = 4;

VarSet vars_of(const Expr& index, const std::vector<VarSet>& depends) {
  VarSet vars = 0;
  for (const Var& var : index.vars()) {
    if (var.kind == VarKind::Loop) vars |= var_bit(var.id);
    if (var.kind == VarKind::Value) vars |= depends[var.id];
  }
  return vars;
}

// Exact for a linear index. Otherwise it measures a step in the middle of the domain, away from clamped borders.
int64_t stride_of(const Expr& index, int id, const std::vector<VarSet>& depends) {
  for (const Var& var : index.vars()) {
    if (var.kind == VarKind::Value && (depends[var.id] & var_bit(id)) != 0) return kFarStride;
  }
  if (const auto exact = slope(index, VarKind::Loop, id))
    return *exact == 0 ? 0 : std::max<int64_t>(std::abs(estimate(*exact)), 1);
  const auto at = [&](int64_t step) {
    return estimate(substitute(index, [&](const Var& var) -> std::optional<Expr> {
      if (var.kind == VarKind::Size) return std::nullopt;
      return var.is(VarKind::Loop, id) ? estimate(greatest(Expr(var))) / 4 * 2 + step : var.range.lo;
    }));
  };
  return std::max<int64_t>(std::abs(at(1) - at(0)), 1);
}

std::vector<int> buffers_of(std::span<const Kernel> kernels, bool stores) {
  std::vector<int> buffers;
  for (const Kernel& kernel : kernels) {
    for (const Instr& instr : kernel.body) {
      if (instr.buffer >= 0 && instr.is<ins::Store>() == stores) buffers.push_back(instr.buffer);
    }
  }
  std::ranges::sort(buffers);
  buffers.erase(std::unique(buffers.begin(), buffers.end()), buffers.end());
  return buffers;
}

}  // namespace

VarSet row_vars(const Kernel& kernel) { return (var_bit(kernel.rank()) - 1) & ~(var_bit(kernel.parallel) - 1); }

std::vector<VarSet> dependences(const Kernel& kernel) {
  std::vector<VarSet> depends;
  for (const Instr& instr : kernel.body) {
    VarSet vars = vars_of(instr.index, depends);
    instr.for_each_input([&](Id input) { vars |= depends[input]; });
    if (instr.is<ins::Reduce>() || instr.is<ins::Attend>()) vars &= ~row_vars(kernel);
    if (instr.is<ins::Product>() || instr.is<ins::ByteProduct>()) vars &= ~var_bit(kernel.rank() - 1);
    if (instr.is<ins::Scan>() || instr.is<ins::Sort>() || instr.is<ins::Quantize>() ||
        (instr.is<ins::Store>() && kernel.scatters)) {
      vars |= row_vars(kernel);
    }
    depends.push_back(vars);
  }
  return depends;
}

int64_t iterations(const Kernel& kernel, VarSet vars) {
  Expr count = 1;
  for (; vars != 0; vars &= vars - 1) count = count * kernel.extents[std::countr_zero(vars)];
  return estimate(count);
}

std::vector<Access> accesses(const Kernel& kernel) {
  const std::vector<VarSet> depends = dependences(kernel);
  std::vector<Access> found;
  for (Id id = 0; id < std::ssize(kernel.body); ++id) {
    const Instr& instr = kernel.body[id];
    if (instr.buffer < 0) continue;
    const Range range = instr.index.range();
    const int64_t span = depends_on_sizes(instr.index)
                             ? std::clamp<int64_t>(estimate(greatest(instr.index)), 0, kFarStride) + 1
                             : range.hi - range.lo + 1;
    const int64_t elements = std::min(iterations(kernel, vars_of(instr.index, depends)), span);
    Access access{id, instr.buffer, instr.index, instr.is<ins::Store>(), elements * byte_size(instr.dtype), {}};
    for (int var = 0; var < kernel.rank(); ++var) access.strides.push_back(stride_of(instr.index, var, depends));
    found.push_back(std::move(access));
  }
  return found;
}

std::vector<int> buffers_read(const Kernel& kernel) {
  if (kernel.stages.empty()) return buffers_of({&kernel, 1}, false);
  std::vector<int> outside;
  std::ranges::set_difference(buffers_of(kernel.stages, false), buffers_between_stages(kernel),
                              std::back_inserter(outside));
  return outside;
}

std::vector<int> buffers_written(const Kernel& kernel) {
  return buffers_of({kernel.stages.empty() ? &kernel : &kernel.stages.back(), 1}, true);
}

std::vector<int> buffers_between_stages(const Kernel& kernel) {
  if (kernel.stages.empty()) return {};
  return buffers_of(std::span(kernel.stages).first(kernel.stages.size() - 1), true);
}

int contiguous_directions(const Kernel& kernel) {
  const std::vector<Access> all = accesses(kernel);
  int64_t largest = 0;
  for (const Access& access : all) largest = std::max(largest, access.bytes);
  VarSet contiguous = 0;
  for (const Access& access : all) {
    const auto unit = std::ranges::find(access.strides, 1);
    if (access.bytes * kLargeAccessFraction >= largest && unit != access.strides.end()) {
      contiguous |= var_bit(static_cast<int>(unit - access.strides.begin()));
    }
  }
  return std::popcount(contiguous);
}

bool is_contiguous(const Kernel& kernel, int var, int width) {
  Coords vars = counters(VarKind::Loop, kernel.extents);
  vars[var] = Expr::counter(VarKind::Step, kOuterTileVar + 1, ceil_div(kernel.extents[var], width)) * width +
              Expr::counter(VarKind::Step, 0, width);
  const std::vector<VarSet> depends = dependences(kernel);
  return std::ranges::all_of(accesses(kernel), [&](const Access& access) {
    if ((depends[access.id] & row_vars(kernel)) != 0) return true;
    const int64_t stride = coefficient(substitute(access.index, VarKind::Loop, vars), VarKind::Step, 0).value_or(-1);
    return stride == 0 || stride == 1;
  });
}

std::string mnemonic(const Instr& instr) {
  static constexpr std::array kKinds = {"constant", "index",    "holds",  "load",      "store",    "",
                                        "result",   "indirect", "check",  "reduce",    "product",  "attend",
                                        "scan",     "sort",     "search", "parameter", "quantize", "byte_product"};
  static_assert(kKinds.size() == std::variant_size_v<ins::Kind>);
  static constexpr std::array kReductions = {"sum", "prod", "amin", "amax", "argmin", "argmax", "dot"};
  if (const auto* apply = instr.as<ins::Apply>()) return std::string(info(apply->arith).name);
  if (const auto* reduce = instr.as<ins::Reduce>()) return kReductions.at(static_cast<size_t>(reduce->kind));
  return kKinds.at(instr.kind.index());
}

std::map<std::string, int> op_counts(const Body& body) {
  std::map<std::string, int> counts;
  for (const Instr& instr : body) ++counts[mnemonic(instr)];
  return counts;
}

int cost_of(const Instr& instr) {
  return std::visit(Overloaded{
                        [](const ins::Constant&) { return 0; },
                        [](const ins::Result&) { return 0; },
                        [](const ins::Parameter&) { return 0; },
                        [](const ins::Apply& apply) { return info(apply.arith).cost; },
                        [](const ins::Indirect&) { return 4; },
                        [](const ins::Scan& scan) { return 5 * (2 + static_cast<int>(cost_of(scan.combine->body))); },
                        [](const ins::Sort&) { return 100; },
                        [](const ins::Quantize&) { return 20; },
                        [](const ins::Search& search) {
                          return 10 *
                                 static_cast<int>(std::bit_width(static_cast<uint64_t>(likely_extent(search.length))));
                        },
                        [](const auto&) { return 1; },
                    },
                    instr.kind);
}

int64_t cost_of(const Body& body) {
  int64_t cost = 0;
  for (const Instr& instr : body) cost += cost_of(instr);
  return cost;
}

const Fault* fault_of(const Instr& instr) {
  if (const auto* check = instr.as<ins::Check>()) return &check->fault;
  const auto* indirect = instr.as<ins::Indirect>();
  return indirect != nullptr && indirect->fault ? &*indirect->fault : nullptr;
}

bool can_fault(const Body& body) {
  return std::ranges::any_of(body, [](const Instr& instr) { return fault_of(instr) != nullptr; });
}

bool is_copy(const Kernel& kernel) {
  const Body& body = kernel.body;
  return body.size() == 2 && body[0].is<ins::Load>() && body[1].kind == ins::Kind(ins::Store{});
}

bool attends_in_pieces(const Kernel& kernel) {
  const std::optional<Id> attend = find<ins::Attend>(kernel);
  return attend && kernel.body[*attend].as<ins::Attend>()->partial;
}

bool has_ordered_row(const Kernel& kernel) {
  return kernel.scatters || contains<ins::Scan>(kernel) || contains<ins::Sort>(kernel) ||
         contains<ins::Quantize>(kernel);
}

}  // namespace spotweld::loops
