#include "loops/residence.h"

#include <algorithm>
#include <map>

#include "graph/attributes.h"
#include "graph/chosen_matrices.h"
#include "graph/dequantized.h"
#include "graph/regions.h"

namespace spotweld::loops {
namespace {

// Elements: a 3 by 3 window is the longest that gains more from fusing freely than it costs in code.
constexpr int64_t kMaxUnrolledRow = 9;
// Instructions. Bounds recursion and code growth; fusion joins the pieces again where they line up.
constexpr double kMaxInlinedSize = 96;
// Vector instructions: about the time to store a vector and load it again.
constexpr double kMaxRepeatedWork = 6;
// Vector instructions, for a value that is read many times over, as by a broadcast or a window.
constexpr double kMaxBroadcastWork = 1;
constexpr double kBroadcastReads = 4;
// More reads than a few consumers explain. Such a value is small beside its readers, and would have a kernel to itself.
constexpr double kWideBroadcastReads = 16;
constexpr double kLoadWork = 2;
// Recomputing must not read much more memory than reading the stored value would.
constexpr double kMaxTrafficRatio = 1.25;
// Every part of an inlined concatenation may be computed for every element.
constexpr double kMaxConcatWork = 24;
// Deeper indices, from chains of reshapes and transposes, cost more than a copy.
constexpr int64_t kMaxIndexComplexity = 120;
// Bytes. A larger tensor made from nothing, such as a mask, is not worth keeping between calls.
constexpr double kMaxGeneratedConstant = 16 << 20;

double elements(const Type& type) { return static_cast<double>(estimate(element_count(type.shape))); }
double bytes(const Type& type) { return elements(type) * static_cast<double>(byte_size(type.dtype)); }

// What is asked of a value.
struct Demand {
  double reads = 0;         // Elements, over all its uses.
  bool in_memory = false;   // A tile reads it in its innermost loop.
  bool rearranged = false;  // Something other than an elementwise op uses it.
  bool per_call = false;    // Something that is not constant uses it.
  double scores = 0;        // If attention computes it for each score that it needs: the scores of one head.
};

// What it takes to compute one element of a value in place.
struct Expense {
  double work = 0;
  double size = 1;
  int64_t index_complexity = 0;
  std::map<int, double> sources;  // Bytes of each stored value that it reads.
  bool after_tile = false;        // It could be a contraction's epilogue.
};

bool is_tiled(const Op& op) {
  return op.is<op::Attention>() || op.is<op::QuantizedDot>() ||
         (op.is<op::Reduce>() && op.as<op::Reduce>()->tile.has_value());
}

Expr row_length(const Graph& graph, const Op& op) {
  const Shape& shape = graph.type(op.operands[0]).shape;
  if (const auto* scan = op.as<op::Scan>()) return shape[scan->axis];
  if (const auto* sort = op.as<op::Sort>()) return shape[sort->axis];
  Expr length = 1;
  for (const int axis : op.as<op::Reduce>()->axes) length = length * shape[axis];
  return length;
}

bool is_sized(const Type& type) {
  return !std::ranges::all_of(type.shape, &Expr::is_constant) ||
         (type.layout && !std::ranges::all_of(type.layout->strides, &Expr::is_constant));
}

bool has_row(const Op& op) { return op.is<op::Reduce>() || op.is<op::Scan>() || op.is<op::Sort>(); }

bool needs_own_kernel(const Graph& graph, const Op& op) {
  if (has_row(op)) return !is_unrolled(graph, op);
  return is_tiled(op) || op.is<op::Quantize>() || op.is<op::Codelet>() || op.is<op::Scatter>() || op.is<op::Pack>() ||
         op.is<op::Place>() || op.is<op::Alias>() || op.is<op::Call>() || op.is<op::Library>() || op.is<op::Start>() ||
         op.is<op::Wait>() || is_control(op);
}

void find_constants(const Graph& graph, const std::vector<bool>& inputs, bool conditional,
                    std::vector<Residence>& residences) {
  std::vector<bool> from_inputs(graph.value_count());
  for (size_t k = 0; k < inputs.size(); ++k) {
    const Value input = graph.inputs()[k].value;
    residences[input.id].constant = inputs[k] && !is_sized(graph.type(input));
    from_inputs[input.id] = true;
  }
  for (const Op& op : graph.ops()) {
    const bool constant = !op.is<op::Random>() && !op.is<op::Call>() && !op.is<op::Place>() && !op.is<op::Alias>() &&
                          !op.is<op::Undefined>() && !op.is<op::Library>() && !is_control(op) &&
                          !(conditional && may_fail(op)) && !op::uses_sizes(op.kind) &&
                          std::ranges::all_of(op.operands, [&](Value v) { return residences[v.id].constant; });
    // A Codelet's table, such as an FFT's roots of unity, is worth keeping at any size.
    const bool derived =
        op.is<op::Codelet>() || std::ranges::any_of(op.operands, [&](Value v) { return from_inputs[v.id]; });
    for (const Value result : op.results) {
      from_inputs[result.id] = derived;
      residences[result.id].constant =
          constant && !is_sized(graph.type(result)) &&
          (derived || op.is<op::View>() || op.operands.empty() || bytes(graph.type(result)) <= kMaxGeneratedConstant);
    }
  }
}

// For a view that only rearranges its source, the view's coordinates in terms of the source's.
std::optional<Coords> invert(const op::View& view, const Shape& shape, const Shape& source) {
  if (element_count(shape) != element_count(source)) return std::nullopt;
  const Expr forward = linearize(view.map, source);
  const Expr position = linearize(dims_of(source), source);
  Coords inverse;
  for (int dim = 0; dim < std::ssize(shape); ++dim) {
    const Expr stride = shape[dim] == 1 ? 1 : slope(forward, VarKind::Dim, dim).value_or(0);
    if (stride == 0 || stride.range().lo < 0) return std::nullopt;
    inverse.push_back(mod(floor_div(position, stride), shape[dim]));
  }
  return substitute(forward, VarKind::Dim, inverse) == position ? std::optional(inverse) : std::nullopt;
}

void find_destination(const Graph& graph, const Op& op, std::vector<Residence>& residences) {
  if (!op.is<op::Pack>() && !op.is<op::Place>() && !op.is<op::View>()) return;
  const Shape& shape = graph.type(op.operands[0]).shape;
  Residence& source = residences[op.operands[0].id];
  const Residence& result = residences[op.results[0].id];
  if (!op.is<op::View>()) {
    if (op.is<op::Place>() && source.constant) return;  // The host's tensors are new in each call.
    source.destination = &op;
    source.coords = dims_of(shape);
  } else if (result.destination != nullptr && source.destination == nullptr) {
    const std::optional<Coords> inverse = invert(*op.as<op::View>(), graph.type(op.results[0]).shape, shape);
    if (!inverse) return;
    source.destination = result.destination;
    source.coords = substitute(result.coords, VarKind::Dim, *inverse);
  }
}

// A collective may overwrite what it sends, so a value that has other readers is not computed there.
void protect_from_collectives(const Graph& graph, std::vector<Residence>& residences) {
  std::vector<int> uses(graph.value_count());
  for (const Op& op : graph.ops()) {
    for (const Value operand : op.operands) ++uses[operand.id];
  }
  for (const Op& op : graph.ops()) {
    if (!op.is<op::Start>()) continue;
    const Op* place = graph.producer(op.operands[0]);
    bool shared = false;
    for (const Op* user = place; user == place || (user != nullptr && user->is<op::View>());) {
      const Value source = user->operands[0];
      shared |= uses[source.id] > 1;
      if (shared && residences[source.id].destination == place) residences[source.id].destination = nullptr;
      user = graph.producer(source);
    }
  }
}

// The scores of one head, if the operand is at least as large and goes into each score. Planning has packed all such
// values that are worth storing.
double scores_served(const Graph& graph, const Op& op, size_t position, const Demand& own) {
  const Type& type = graph.type(op.operands[position]);
  if (const auto* attention = op.as<op::Attention>()) {
    const bool is_side = position > 2 && position + (attention->spans ? 2 : 0) < op.operands.size();
    if (attention->partial || !is_side) return 0;
    const Op* view = graph.producer(op.operands[position]);
    const auto changes_along = [&](int dim) {
      return view == nullptr || !view->is<op::View>() ||
             std::ranges::any_of(view->as<op::View>()->map, [&](const Expr& e) { return e.uses(VarKind::Dim, dim); });
    };
    if (!changes_along(type.rank() - 1) || !changes_along(type.rank() - 2)) return 0;
    return static_cast<double>(estimate(type.shape.back() * type.shape.end()[-2]));
  }
  const bool passes_on =
      op.is<op::View>() || op.is<op::Elementwise>() || op.is<op::Check>() || (op.is<op::Gather>() && position > 0);
  return passes_on && own.reads == 0 && elements(type) >= own.scores ? own.scores : 0;
}

std::vector<Demand> find_demands(const Graph& graph, std::vector<Residence>& residences) {
  std::vector<Demand> demands(graph.value_count());
  for (const Value output : graph.outputs()) {
    residences[output.id].used = true;
    demands[output.id] = {.reads = elements(graph.type(output)), .per_call = true};
  }
  for (auto op = graph.ops().rbegin(); op != graph.ops().rend(); ++op) {
    const Demand own = op->results.empty() ? Demand{} : demands[op->results[0].id];
    const bool constant = !op->results.empty() && residences[op->results[0].id].constant;
    const auto* elementwise = op->as<op::Elementwise>();
    for (auto operand = op->operands.begin(); operand != op->operands.end(); ++operand) {
      if (std::find(op->operands.begin(), operand, *operand) != operand && !op->is<op::Concat>()) continue;
      const Type& type = graph.type(*operand);
      Demand& demand = demands[operand->id];
      residences[operand->id].used = true;
      const bool source = operand == op->operands.begin();
      if (const double scores = scores_served(graph, *op, operand - op->operands.begin(), own); scores > 0) {
        demand.scores = scores;
        demand.per_call = true;
        continue;
      }
      if (op->is<op::View>()) {
        demand.reads += own.reads + own.scores;
      } else {
        demand.reads += op->is<op::Gather>() && source ? elements(graph.type(op->results[0])) : elements(type);
      }
      // A tile widens half types in its registers, and reads chosen matrices where they lie.
      const bool transparent = op->is<op::View>() || chooses_matrices(graph, *op) ||
                               (elementwise != nullptr && elementwise->arith == Arith::Cast && is_half(type.dtype));
      demand.in_memory |= is_tiled(*op) || op->is<op::Library>() || (transparent && own.in_memory);
      demand.rearranged |= elementwise == nullptr && !op->is<op::Check>();
      demand.per_call |= !constant || (op->is<op::View>() && own.per_call);
    }
    find_destination(graph, *op, residences);
  }
  return demands;
}

void find_input_updates(const Graph& graph, std::vector<Residence>& residences) {
  // Eager may hold a view of any input, and a collective that fails must leave every input as it was.
  // Arithmetic on Python's numbers, such as a cache's count of tokens, sees no tensor.
  const auto is_number = [&](Value value) { return graph.type(value).form == Form::Number; };
  const auto may_see_inputs = [&](const Op& op) {
    return op.is<op::Start>() || (op.is<op::Call>() && (op.results.empty() || op.as<op::Call>()->effectful ||
                                                        !std::ranges::all_of(op.operands, is_number) ||
                                                        !std::ranges::all_of(op.results, is_number)));
  };
  if (std::ranges::any_of(graph.ops(), may_see_inputs)) return;
  for (const Op& op : graph.ops()) {
    if (!op.is<op::Write>()) continue;
    std::vector<Value> versions = {op.operands[1]};
    for (const Op* update = graph.producer(versions.back()); update != nullptr && update->is<op::Scatter>();
         update = graph.producer(versions.back())) {
      versions.push_back(update->operands[0]);
    }
    if (versions.back() != op.operands[0]) continue;
    versions.pop_back();
    for (const Value version : versions) residences[version.id].updates_input = true;
  }
}

// What regions read lies in memory, and evenly spaced, since they may search it. So does the state of a loop.
void place_around_regions(const Graph& graph, const Op& op, std::vector<Residence>& residences) {
  const size_t first = operand_for_input(op.is<op::Loop>() ? op.results.size() : 0);
  for (const Value operand : std::span(op.operands).subspan(first)) {
    residences[operand.id].stored = true;
    residences[operand.id].destination = nullptr;
  }
  for (const Value result : op.results) {
    Residence& residence = residences[result.id];
    const bool plain = residence.destination != nullptr && residence.destination->is<op::Place>() &&
                       residence.coords == dims_of(graph.type(result).shape);
    if (!plain) residence.destination = nullptr;
  }
}

Expense expense_of(const Graph& graph, const Op& op, const std::vector<Expense>& expenses) {
  Expense total;
  for (auto operand = op.operands.begin(); operand != op.operands.end(); ++operand) {
    if (std::find(op.operands.begin(), operand, *operand) != operand && !op.is<op::Concat>()) continue;
    const Expense& part = expenses[operand->id];
    total.work += part.work;
    total.size += part.size;
    total.index_complexity = std::max(total.index_complexity, part.index_complexity);
    total.sources.insert(part.sources.begin(), part.sources.end());
    total.after_tile |= part.after_tile;
  }
  const bool same_elements =
      op.is<op::Elementwise>() || op.is<op::Check>() ||
      (op.is<op::View>() && elements(graph.type(op.operands[0])) == elements(graph.type(op.results[0])));
  total.after_tile &= same_elements;
  if (const auto* elementwise = op.as<op::Elementwise>()) total.work += info(elementwise->arith).cost;
  if (op.is<op::Random>()) total.work += info(Arith::Philox).cost;
  if (op.is<op::Search>()) total.work += 4 * kMaxRepeatedWork;
  if (op.is<op::Gather>() && !chooses_matrices(graph, op)) total.work += kMaxRepeatedWork;
  if (op.is<op::Concat>()) total.work += static_cast<double>(op.operands.size());
  if (const auto* view = op.as<op::View>()) {
    int64_t deepest = 1;
    for (const Expr& coordinate : view->map) deepest = std::max(deepest, coordinate.complexity());
    total.index_complexity += deepest - 1;
  }
  if (has_row(op)) {
    const auto length = static_cast<double>(estimate(row_length(graph, op)));
    total.work = (total.work + 2) * length;
    total.size *= length;
  }
  return total;
}

bool worth_storing(const Graph& graph, const Op& op, const Type& type, const Expense& expense, const Demand& demand,
                   const Residence& residence, double launch_work) {
  if (op.is<op::Constant>() || op.is<op::Undefined>() || op.is<op::Iota>()) return false;
  if (expense.size > kMaxInlinedSize) return true;
  if (op.is<op::View>()) return expense.index_complexity > kMaxIndexComplexity;
  if (chooses_matrices(graph, op)) return false;
  if (demand.in_memory) {
    const auto* elementwise = op.as<op::Elementwise>();
    return elementwise == nullptr || elementwise->arith != Arith::Cast || expense.work > 1 || type.dtype != DType::F32;
  }
  const double inlined_work = demand.reads * (expense.work + kLoadWork * static_cast<double>(expense.sources.size()));
  const bool cheaper_than_a_launch = !residence.constant && inlined_work < launch_work;
  if (op.is<op::Concat>() && !cheaper_than_a_launch &&
      (residence.destination != nullptr || expense.work > kMaxConcatWork))
    return true;
  if (elements(type) <= 1) return false;  // It leaves every loop.
  if (demand.scores > 0 && demand.reads == 0) return false;
  if (residence.constant && demand.per_call && expense.work > kMaxRepeatedWork) return true;
  if (expense.after_tile && demand.rearranged) return true;  // This is as far as the epilogue can reach.
  const double repeats = demand.reads / elements(type);
  if (repeats <= 1) return false;
  if (residence.destination != nullptr) return true;  // It will be in memory anyway.
  if (repeats > kWideBroadcastReads && cheaper_than_a_launch) return false;
  double traffic = 0;
  for (const auto& source : expense.sources) traffic += source.second;
  return expense.work > (repeats > kBroadcastReads ? kMaxBroadcastWork : kMaxRepeatedWork) || expense.after_tile ||
         traffic > kMaxTrafficRatio * bytes(type);
}

}  // namespace

bool is_unrolled(const Graph& graph, const Op& op) {
  const auto* reduce = op.as<op::Reduce>();
  const bool plain = reduce != nullptr && op.results.size() == 1;
  const Expr length = row_length(graph, op);
  return !is_tiled(op) && length.is_constant() && length.value() <= (plain ? kMaxUnrolledRow : 1);
}

std::vector<Residence> choose_residences(const Graph& graph, const std::vector<bool>& constant, bool conditional,
                                         double launch_work) {
  std::vector<Residence> residences(graph.value_count());
  find_constants(graph, constant, conditional, residences);
  find_input_updates(graph, residences);
  const std::vector<Demand> demands = find_demands(graph, residences);
  protect_from_collectives(graph, residences);
  // A kernel that can fault overwrites no input, so the check of one number, such as a learning rate, runs apart.
  const bool writes = std::ranges::any_of(graph.ops(), [](const Op& op) { return op.is<op::Write>(); });
  for (const Op& op : graph.ops()) {
    if (writes && op.is<op::Check>() && element_count(graph.type(op.results[0]).shape) == 1)
      residences[op.results[0].id].stored = true;
    if (is_control(op)) place_around_regions(graph, op, residences);
    if (!op.is<op::Search>()) continue;
    residences[op.operands[0].id].stored = true;
    residences[op.operands[0].id].destination = nullptr;  // Boundaries must be evenly spaced in memory.
  }
  std::vector<Expense> expenses(graph.value_count());
  const std::vector<bool> dequantized = find_dequantized_in_products(graph);
  const auto loaded = [&](Value value, bool after_tile) {
    residences[value.id].stored = true;
    expenses[value.id] = {.sources = {{value.id, bytes(graph.type(value))}}, .after_tile = after_tile};
  };
  for (const Input& input : graph.inputs()) loaded(input.value, false);
  for (const Op& op : graph.ops()) {
    const bool own_kernel = needs_own_kernel(graph, op);
    const Expense expense = own_kernel ? Expense{} : expense_of(graph, op, expenses);
    for (const Value result : op.results) {
      const Residence& residence = residences[result.id];
      if (own_kernel || residence.stored ||
          (!dequantized[result.id] &&
           worth_storing(graph, op, graph.type(result), expense, demands[result.id], residence, launch_work))) {
        loaded(result, is_tiled(op));
      } else {
        expenses[result.id] = expense;
      }
    }
  }
  return residences;
}

}  // namespace spotweld::loops
