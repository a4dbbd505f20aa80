#include "aten/control_flow.h"

#include <algorithm>
#include <utility>

#include "aten/selection.h"
#include "graph/complex.h"
#include "graph/regions.h"
#include "graph/rewrite.h"
#include "support/overloaded.h"

namespace spotweld::aten {
namespace {

using Role = Schema::Role;
using Tensors = std::vector<Tensor>;

std::vector<Value> values_of(const Tensors& tensors) {
  std::vector<Value> values;
  values.reserve(tensors.size());
  for (const Tensor& tensor : tensors) values.push_back(tensor.value());
  return values;
}

// A view that changes nothing, but turns an empty tensor into a constant, so that no region has to make it.
Tensor unless_empty(Builder& builder, Value value) { return {builder, builder.reshape(value, builder.shape(value))}; }

Tensors tensors_of(Builder& builder, const std::vector<Value>& values) {
  Tensors tensors;
  for (const Value value : values) tensors.push_back(unless_empty(builder, value));
  return tensors;
}

Tensors capture(Closure& closure, const Tensors& outer) {
  Tensors inner;
  for (const Tensor& tensor : outer) inner.push_back(unless_empty(closure.builder(), closure.capture(tensor.value())));
  return inner;
}

void append(Tensors& to, std::span<const Tensor> more) { to.insert(to.end(), more.begin(), more.end()); }

Tensor truth(Builder& builder) { return full(builder, Scalar::of_int(DType::Bool, 1)); }

Tensor slice_at(const Tensor& xs, const Tensor& position) { return gather(xs, slices_along(xs.shape(), 0, position)); }

Tensor with_slice(const Tensor& xs, const Tensor& position, const Tensor& slice) {
  return scatter(xs, slices_along(xs.shape(), 0, position), slice);
}

// An argument that is no operand, as a 0-d tensor. What is no number gives one that nothing reads.
Tensor literal_argument(Builder& builder, const op::Argument& argument, DType dtype) {
  if (const auto* size = std::get_if<Expr>(&argument.value)) return iota(builder, {}, *size).to(dtype);
  const Overloaded scalar{
      [&](bool flag) { return Scalar::of_int(dtype, flag ? 1 : 0); },
      [&](int64_t number) { return Scalar::of_int(dtype, number); },
      [&](double number) { return Scalar::of_float(dtype, number); },
      [&](const auto&) { return Scalar::of_int(dtype, 0); },
  };
  return full(builder, std::visit(scalar, argument.value));
}

class ControlLowering {
 public:
  ControlLowering(Builder& builder, Effects& effects, const Op& call, const Schema& schema, const Tensors& operands,
                  const LowerRegion& lower_region)
      : builder_(builder),
        effects_(effects),
        regions_(call.regions),
        schema_(schema),
        operands_(operands),
        lower_region_(lower_region),
        parameters_(schema.region_parameters()) {
    for (size_t k = 0; k < parameters_.size(); ++k) {
      arguments_.push_back(tensor_for(parameters_[k], regions_[0].type(regions_[0].inputs()[k].value).dtype));
      if (parameters_[k].written) written_.push_back(k);
    }
    append(arguments_, std::span(operands).subspan(schema.named_operands));
  }

  Tensors run() {
    switch (schema_.kind) {
      case HigherOrder::Cond: return branch((~selector().to(DType::Bool)).to(DType::I64));
      case HigherOrder::Switch: return branch(checked_index());
      case HigherOrder::WhileLoop: return while_loop();
      case HigherOrder::Scan:
      case HigherOrder::Map: return scan();
      case HigherOrder::AssociativeScan: return associative_scan();
      case HigherOrder::InvokeSubgraph: return call(builder_, effects_, regions_[0], arguments_);
      case HigherOrder::Other: break;
    }
    broken_invariant("an unknown higher-order operator is opaque");
  }

 private:
  // What one iteration makes of the state, and whether another follows.
  struct Iteration {
    Tensor go;
    Tensors state;
  };
  // Given the state, and the region's arguments as they were before the loop.
  using Body = std::function<Iteration(Builder&, Effects&, const Tensors& state, Tensors arguments)>;

  Tensor tensor_for(const Schema::Parameter& parameter, DType dtype) const {
    const auto* operand = std::get_if<op::Argument::Operand>(&parameter.argument.value);
    return operand != nullptr ? operands_[operand->position] : literal_argument(builder_, parameter.argument, dtype);
  }

  Tensor selector() const { return tensor_for(schema_.parameters[0], DType::I64).reshape({}); }

  Tensor checked_index() const {
    const Tensor index = selector().to(DType::I64);
    return check(index, (index >= 0) & (index < regions_.size()), ErrorKind::Runtime, "switch index out of range");
  }

  size_t count(Role role) const { return schema_.with_role(role).size(); }

  void append_written(Tensors& to, const Tensors& arguments) const {
    for (const size_t position : written_) to.push_back(arguments[position]);
  }

  void restore_written(Tensors& arguments, std::span<const Tensor> from) const {
    for (size_t k = 0; k < written_.size(); ++k) arguments[written_[k]] = from[k];
  }

  // The region's outputs, and then the written arguments.
  Tensors call(Builder& builder, Effects& effects, const Graph& region, const Tensors& arguments) const {
    RegionResults results = lower_region_(builder, effects, region, arguments);
    append_written(results.outputs, results.inputs);
    return results.outputs;
  }

  Tensors branch(const Tensor& index) {
    std::vector<Graph> arms;
    std::vector<Value> captured;
    for (const Graph& region : regions_) {
      Closure closure(builder_);
      arms.push_back(
          closure.finish(values_of(call(closure.builder(), effects_, region, capture(closure, arguments_)))));
      captured = closure.captured();
    }
    return tensors_of(builder_, builder_.branch(index.value(), captured, std::move(arms)));
  }

  Tensors loop(const Tensor& go, const Tensors& state, const Body& body) {
    Closure closure(builder_);
    Builder& builder = closure.builder();
    std::vector<Value> parameters;
    for (const Tensor& value : state) parameters.push_back(closure.add_parameter({value.dtype(), value.shape()}));
    Iteration next = body(builder, effects_, tensors_of(builder, parameters), capture(closure, arguments_));
    next.state.insert(next.state.begin(), next.go);
    Graph region = closure.finish(values_of(next.state));
    return tensors_of(builder_, builder_.loop(go.value(), values_of(state), closure.captured(), std::move(region)));
  }

  // Runs once for each position from `first` up to `length`. `body` is given the position after the state.
  Tensors counted_loop(const Expr& first, const Expr& length, Tensors state,
                       const std::function<Tensors(Builder&, Effects&, const Tensors&, Tensors)>& body) {
    state.push_back(iota(builder_, {}, first));
    const Tensor go = state.back() < iota(builder_, {}, length);
    Tensors results = loop(go, state, [&](Builder& builder, Effects& effects, const Tensors& now, Tensors arguments) {
      Tensors next = body(builder, effects, now, std::move(arguments));
      next.push_back(now.back() + 1);
      return Iteration{next.back() < iota(builder, {}, length), next};
    });
    results.pop_back();
    return results;
  }

  // The condition is tested once before the loop and then at the end of the body, with which it can fuse.
  Tensors while_loop() {
    const size_t carried = count(Role::Carried);
    const auto test = [&](Builder& builder, Effects& effects, const Tensors& arguments) {
      const RegionResults results = lower_region_(builder, effects, regions_[0], arguments);
      Iteration next{results.outputs[0], {}};
      append(next.state, std::span(arguments).first(carried));
      append_written(next.state, results.inputs);
      return next;
    };
    const Iteration start = test(builder_, effects_, arguments_);
    return loop(start.go, start.state,
                [&](Builder& builder, Effects& effects, const Tensors& state, Tensors arguments) {
                  std::copy_n(state.begin(), carried, arguments.begin());
                  restore_written(arguments, std::span(state).subspan(carried));
                  RegionResults results = lower_region_(builder, effects, regions_[1], arguments);
                  std::ranges::copy(results.outputs, results.inputs.begin());
                  return test(builder, effects, results.inputs);
                });
  }

  // A map is a scan that carries nothing. The state is the carries, the stacked outputs and the written arguments.
  Tensors scan() {
    const size_t carried = count(Role::Carried);
    const Graph& region = regions_[0];
    const size_t outputs = region.outputs().size();
    const Expr length = arguments_[carried].size(0);
    Tensors state;
    append(state, std::span(arguments_).first(carried));
    for (size_t k = carried; k < outputs; ++k) {
      Type type = as_pairs(region.type(region.outputs()[k]));
      type.shape.insert(type.shape.begin(), length);
      state.emplace_back(builder_, builder_.undefined(type.dtype, type.shape));
    }
    append_written(state, arguments_);
    return counted_loop(0, length, state, [&](Builder& builder, Effects& effects, const Tensors& now, Tensors whole) {
      const Tensor& position = now.back();
      std::copy_n(now.begin(), carried, whole.begin());
      restore_written(whole, std::span(now).subspan(outputs));
      Tensors arguments = whole;
      for (size_t k = carried; k < carried + count(Role::Sliced); ++k) arguments[k] = slice_at(whole[k], position);
      RegionResults results = lower_region_(builder, effects, region, arguments);
      Tensors& next = results.outputs;
      for (size_t k = carried; k < outputs; ++k) next[k] = with_slice(now[k], position, next[k]);
      for (const size_t k : written_) {
        const bool sliced = parameters_[k].role == Role::Sliced;
        next.push_back(sliced ? with_slice(whole[k], position, results.inputs[k]) : results.inputs[k]);
      }
      return next;
    });
  }

  Tensors associative_scan() {
    const size_t leaves = count(Role::Sliced);
    Tensors xs;
    append(xs, std::span(arguments_).first(leaves));
    if (xs[0].size(0).range().hi < 2) return xs;
    if (std::optional<Tensors> results = pointwise_scan(xs)) return *std::move(results);
    return counted_loop(1, xs[0].size(0), xs,
                        [&](Builder& builder, Effects& effects, const Tensors& now, Tensors given) {
                          const Tensor& position = now.back();
                          for (size_t k = 0; k < leaves; ++k) {
                            given[k] = slice_at(now[k], position - 1);
                            given[leaves + k] = slice_at(now[k], position);
                          }
                          Tensors next = lower_region_(builder, effects, regions_[0], given).outputs;
                          for (size_t k = 0; k < leaves; ++k) next[k] = with_slice(now[k], position, next[k]);
                          return next;
                        });
  }

  // The combine region on 0-d values, with one more input for each argument after the slices, if it is pointwise.
  // Broadcasts of those arguments are left to the caller, who is told of them in `sides`.
  std::optional<Graph> scalar_combine(const Tensors& xs, Tensors& sides) {
    Graph region;
    Builder builder(region);
    Tensors inputs;
    for (const Input& input : regions_[0].inputs()) {
      const Type type = as_pairs(regions_[0].type(input.value));
      inputs.emplace_back(builder, region.add_input("", {type.dtype, type.shape}));
    }
    Effects effects;
    const std::vector<Value> outputs = values_of(lower_region_(builder, effects, regions_[0], inputs).outputs);
    if (effects.next_stream > 0 || any_op(region, may_fail)) return std::nullopt;

    // What does not depend on the slices is computed outside, and what does must be elementwise.
    std::vector<Value> outside(region.value_count(), kDropped);
    for (size_t k = 2 * xs.size(); k < inputs.size(); ++k) outside[inputs[k].value().id] = arguments_[k].value();
    Graph scalar;
    std::vector<Value> inside(region.value_count(), kDropped);
    for (size_t k = 0; k < 2 * xs.size(); ++k) inside[inputs[k].value().id] = scalar.add_input("", {inputs[k].dtype()});
    const auto scalars = [&](std::vector<Value> values) {
      for (Value& value : values) {
        if (inside[value.id] == kDropped) {
          const Tensor side(builder_, outside[value.id]);
          const std::optional<Scalar> constant = side.constant();
          inside[value.id] = constant ? Builder(scalar).constant(*constant) : scalar.add_input("", {side.dtype()});
          if (!constant) sides.push_back(side);
        }
        value = inside[value.id];
      }
      return values;
    };
    for (const Op& op : region.ops()) {
      std::vector<Value> operands = op.operands;
      for (Value& operand : operands) operand = outside[operand.id];
      const bool invariant = std::ranges::count(operands, kDropped) == 0;
      if (!invariant && !op.is<op::Elementwise>()) return std::nullopt;
      std::vector<Type> types;
      for (const Value result : op.results) types.push_back({region.type(result).dtype});
      const std::vector<Value> results = invariant ? copy_op(builder_, region, op, operands)
                                                   : scalar.add_op(op.kind, scalars(op.operands), types).results;
      for (size_t k = 0; k < results.size(); ++k) (invariant ? outside : inside)[op.results[k].id] = results[k];
    }
    scalar.set_outputs(scalars(outputs));
    return scalar;
  }

  // A Scan starts from an identity, which a user's function need not have. So a flag runs along, false only at the
  // start. What the function closes over runs along too, unchanged.
  std::optional<Tensors> pointwise_scan(const Tensors& xs) {
    if (std::ranges::any_of(xs, [&](const Tensor& x) { return x.shape() != xs[0].shape(); })) return std::nullopt;
    Tensors sides;
    const std::optional<Graph> combine = scalar_combine(xs, sides);
    if (!combine) return std::nullopt;
    Tensors sources = xs;
    sides.push_back(truth(builder_));
    for (const Tensor& side : sides) sources.push_back(side.expand(xs[0].shape()));
    std::vector<Scalar> initial;
    for (const Tensor& source : sources) initial.push_back(Scalar::of_int(source.dtype(), 0));
    Tensors results = aten::scan(sources, 0, std::move(initial), [&](const Tensors& earlier, const Tensors& later) {
      Tensors arguments;
      append(arguments, std::span(earlier).first(xs.size()));
      append(arguments, later);
      const std::vector<Value> combined = inline_region(later[0].builder(), *combine, values_of(arguments));
      Tensors next = later;
      for (size_t k = 0; k < xs.size(); ++k) next[k] = where(earlier.back(), later[k].with(combined[k]), later[k]);
      return next;
    });
    results.erase(results.begin() + std::ssize(xs), results.end());
    return results;
  }

  Builder& builder_;
  Effects& effects_;
  const std::vector<Graph>& regions_;
  const Schema& schema_;
  const Tensors& operands_;
  const LowerRegion& lower_region_;
  std::vector<Schema::Parameter> parameters_;
  Tensors arguments_;            // For each input of a region. A sliced one is whole here.
  std::vector<size_t> written_;  // Their positions.
};

}  // namespace

std::vector<Tensor> lower_higher_order(Builder& builder, Effects& effects, const Op& call, const Schema& schema,
                                       const std::vector<Tensor>& operands, const LowerRegion& lower_region) {
  return ControlLowering(builder, effects, call, schema, operands, lower_region).run();
}

}  // namespace spotweld::aten
