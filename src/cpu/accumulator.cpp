#include "cpu/accumulator.h"

#include <array>
#include <numeric>

#include "cpu/arith.h"
#include "cpu/vec.h"
#include "graph/builder.h"

namespace spotweld::cpu {
namespace {

using op::Reduction;
namespace ins = loops::ins;

Vec apply(Arith arith, const Vec& a, const Vec& b) { return emit_arith(arith, std::array{a, b}, a.dtype)[0]; }

Vec lanes_from(const Vec& vector, int first, int count) {
  std::vector<int> picks(count);
  std::iota(picks.begin(), picks.end(), first);
  return shuffle(vector, vector, picks);
}

}  // namespace

Accumulator::Accumulator(Emitter& emitter, Id reduce, int lanes, int64_t length)
    : emitter_(&emitter), instr_(&emitter.kernel().body[reduce]), kind_(instr_->as<ins::Reduce>()->kind) {
  Function& function = emitter.function();
  value_ = function.variable(function.constant(identity_of(kind_, instr_->dtype), lanes));
  if ((kind_ == Reduction::Sum || kind_ == Reduction::Dot) && is_float(instr_->dtype) && length > 2 * kFlushInterval) {
    total_ = function.variable(function.constant(Scalar::of_int(DType::F64, 0), lanes));
  }
  if (kind_ == Reduction::ArgMin || kind_ == Reduction::ArgMax) {
    // If nothing ever beats the identity, every element equals it, and the first is the answer.
    position_ = function.variable(function.constant(Scalar::of_int(index_type(instr_->index), 0), lanes));
    const loops::Kernel& kernel = emitter.kernel();
    const std::span row = std::span(kernel.extents).subspan(kernel.parallel);
    positions_ascend_ = instr_->index == linearize(counters(VarKind::Loop, row, kernel.parallel), row);
  }
}

Vec Accumulator::beats(const Vec& challenger, const Vec& holder) const {
  const bool largest = kind_ == Reduction::ArgMax;
  const Vec not_better =
      emit_arith(Arith::Le, largest ? std::array{challenger, holder} : std::array{holder, challenger}, DType::Bool)[0];
  // NOLINTNEXTLINE(misc-redundant-expression): false for NaN
  return is_float(holder.dtype) ? ~not_better & (holder == holder) : ~not_better;
}

std::vector<Vec> Accumulator::combine(const std::vector<Vec>& a, const std::vector<Vec>& b) const {
  switch (kind_) {
    case Reduction::Sum:
    case Reduction::Dot: return {a[0] + b[0]};
    case Reduction::Prod: return {a[0] * b[0]};
    case Reduction::Min: return {apply(Arith::Min, b[0], a[0])};
    case Reduction::Max: return {apply(Arith::Max, b[0], a[0])};
    case Reduction::ArgMin:
    case Reduction::ArgMax: break;
  }
  const Vec second = beats(b[0], a[0]) | (~beats(a[0], b[0]) & (b[1] < a[1]));
  return {select(second, b[0], a[0]), select(second, b[1], a[1])};
}

void Accumulator::add(Point& point, const Vec& mask) {
  const Vec element = emitter_->value(point, instr_->operands[0]);
  std::vector<Vec> before = {value_.get()};
  std::vector<Vec> after;
  if (position_) {
    before.push_back(position_->get());
    const Vec position = emitter_->index(point, instr_->index, before[1].dtype);
    if (positions_ascend_) {
      const Vec better = beats(element, before[0]);
      after = {select(better, element, before[0]), select(better, position, before[1])};
    } else {
      after = combine(before, {element, position});
    }
    position_->set(mask ? select(mask, after[1], before[1]) : after[1]);
  } else if (kind_ == Reduction::Dot) {
    const Vec other = emitter_->value(point, instr_->operands[1]);
    after = {is_float(element.dtype) ? fma(element, other, before[0]) : element * other + before[0]};
  } else {
    after = combine(before, {element});
  }
  value_.set(mask ? select(mask, after[0], before[0]) : after[0]);
}

void Accumulator::flush() {
  if (!total_) return;
  total_->set(state()[0]);
  value_.set(like(value_.get(), 0));
}

std::vector<Vec> Accumulator::state() const {
  if (total_) return {total_->get() + cast(value_.get(), DType::F64)};
  if (position_) return {value_.get(), position_->get()};
  return {value_.get()};
}

std::vector<Vec> Accumulator::results(std::vector<Vec> state) const {
  state[0] = cast(state[0], instr_->dtype);
  if (position_) state[1] = cast(state[1], DType::I64);
  return state;
}

std::vector<Vec> Accumulator::finish() const { return results(state()); }

std::vector<Vec> Accumulator::finish_together(std::span<const Accumulator> chains) {
  const Accumulator& first = chains[0];
  std::vector<std::vector<Vec>> states;
  for (const Accumulator& chain : chains) states.push_back(chain.state());
  for (size_t next = 0; next + 1 < states.size(); next += 2)
    states.push_back(first.combine(states[next], states[next + 1]));
  std::vector<Vec> state = states.back();
  for (int half = state[0].lanes / 2; half > 0; half /= 2) {
    std::vector<Vec> low;
    std::vector<Vec> high;
    for (const Vec& part : state) {
      low.push_back(lanes_from(part, 0, half));
      high.push_back(lanes_from(part, half, half));
    }
    state = first.combine(low, high);
  }
  return first.results(state);
}

Scanner::Scanner(Emitter& emitter, Id scan, int lanes, bool along_lanes)
    : emitter_(&emitter), id_(scan), lanes_(lanes), along_lanes_(along_lanes) {
  Function& function = emitter.function();
  for (const Scalar& initial : emitter.kernel().body[scan].as<ins::Scan>()->initial) {
    carry_.push_back(function.variable(function.constant(initial, lanes)));
  }
}

std::vector<Vec> Scanner::combine(const std::vector<Vec>& earlier, const std::vector<Vec>& later) const {
  const loops::Combine& block = *emitter_->kernel().body[id_].as<ins::Scan>()->combine;
  std::vector<std::vector<Vec>> values;
  for (const loops::Instr& instr : block.body) {
    if (const auto* parameter = instr.as<ins::Parameter>()) {
      const size_t number = parameter->number;
      values.push_back({number < earlier.size() ? earlier[number] : later[number - earlier.size()]});
    } else if (const auto* constant = instr.as<ins::Constant>()) {
      values.push_back({emitter_->function().constant(constant->value)});
    } else if (const auto* result = instr.as<ins::Result>()) {
      values.push_back({values[instr.operands[0]][result->number]});
    } else {
      std::vector<Vec> operands;
      for (const Id operand : instr.operands) operands.push_back(values[operand][0]);
      values.push_back(emit_arith(instr.as<ins::Apply>()->arith, operands, instr.dtype));
    }
  }
  std::vector<Vec> results;
  for (const Id result : block.results) results.push_back(broadcast(values[result][0], lanes_));
  return results;
}

// Sklansky's network: at each level, the upper half of every block takes in the last prefix of its lower half.
std::vector<Vec> Scanner::prefixes(std::vector<Vec> values, const Point& point) const {
  for (int half = 1; half < point.active; half *= 2) {
    std::vector<int> picks;
    std::vector<Scalar> upper;
    for (int k = 0; k < lanes_; ++k) {
      picks.push_back((k & ~(2 * half - 1)) + half - 1);
      upper.push_back(Scalar::of_int(DType::Bool, k & half));
    }
    std::vector<Vec> lower;
    lower.reserve(values.size());
    for (const Vec& value : values) lower.push_back(shuffle(value, value, picks));
    const std::vector<Vec> joined = combine(lower, values);
    const Vec mask = emitter_->function().constants(upper);
    for (size_t k = 0; k < values.size(); ++k) values[k] = select(mask, joined[k], values[k]);
  }
  return values;
}

void Scanner::advance(Point& point) {
  std::vector<Vec> values;
  std::vector<Vec> carried;
  for (const Id operand : emitter_->kernel().body[id_].operands) {
    values.push_back(broadcast(emitter_->value(point, operand), lanes_));
  }
  carried.reserve(carry_.size());
  for (const Variable& carry : carry_) carried.push_back(carry.get());
  const std::vector<Vec> results = combine(carried, along_lanes_ ? prefixes(values, point) : values);
  for (size_t k = 0; k < results.size(); ++k) {
    if (along_lanes_ && point.missing != 0) {
      const Pointer spilled = emitter_->allocate_scratch(results[k].dtype, lanes_);
      emitter_->function().store(spilled, results[k]);
      carry_[k].set(emitter_->function().load(spilled + emitter_->scalar(point.active - 1 - point.missing), 1));
      continue;
    }
    const std::vector<int> last(lanes_, point.active - 1);
    carry_[k].set(along_lanes_ ? shuffle(results[k], results[k], last) : results[k]);
  }
  emitter_->supply(point, id_, results);
}

}  // namespace spotweld::cpu
