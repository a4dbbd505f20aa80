#include "graph/type_rules.h"

#include <algorithm>
#include <functional>
#include <string>

#include "graph/attributes.h"
#include "graph/collective.h"
#include "graph/index_map.h"
#include "graph/regions.h"
#include "graph/schema.h"
#include "graph/text.h"

namespace spotweld {
namespace {

using Types = std::vector<Type>;

bool may_hold_le(const Expr& a, const Expr& b) { return (b - a).range().hi >= 0; }

void check_axis(int axis, const Type& type) { ensure(axis >= 0 && axis < type.rank(), "an axis is out of range"); }

void check_argument(const op::Argument& argument, size_t operands, int depth) {
  if (const auto* operand = std::get_if<op::Argument::Operand>(&argument.value)) {
    ensure(static_cast<size_t>(operand->position) < operands, "an argument names an operand that does not exist");
  } else if (const auto* list = std::get_if<std::vector<op::Argument>>(&argument.value)) {
    ensure(depth < kMaxNesting, "an argument's lists are nested too deeply");
    for (const op::Argument& item : *list) check_argument(item, operands, depth + 1);
  }
}

// The operation whose dtypes a reduction accepts.
Arith step_of(op::Reduction kind) {
  const bool arithmetic = kind == op::Reduction::Sum || kind == op::Reduction::Prod || kind == op::Reduction::Dot;
  return arithmetic ? Arith::Add : Arith::Max;
}

// One overload for each kind of op.
struct Rules {
  const Graph& graph;
  std::span<const Value> operands;
  std::span<const Type> stated;
  std::span<const Graph> regions;

  const Type& operand(size_t position) const {
    ensure(position < operands.size(), "too few operands");
    return graph.type(operands[position]);
  }
  void takes(size_t count) const { ensure(operands.size() == count, "wrong number of operands"); }
  const Type& only_operand() const {
    takes(1);
    return operand(0);
  }
  const Type& open() const {
    ensure(!stated.empty(), "the result is missing");
    check_type(stated[0]);
    return stated[0];
  }
  static Type tensor(DType dtype, Shape shape) { return {.dtype = dtype, .shape = std::move(shape)}; }
  void share_shape(size_t first) const {
    for (size_t k = first + 1; k < operands.size(); ++k) {
      ensure(operand(k).shape == operand(first).shape, "the operands differ in shape");
    }
  }
  void share_dtype(size_t first) const {
    for (size_t k = first + 1; k < operands.size(); ++k) {
      ensure(operand(k).dtype == operand(first).dtype, "the operands differ in dtype");
    }
  }
  static void supports(Arith arith, DType dtype) { ensure(accepts(arith, dtype), "the op does not accept this dtype"); }

  // Operands from `first_index` on are indices into operand 0, and `domain` is their shape.
  void check_addressing(const op::Addressing& addressing, size_t first_index, const Shape& domain) const {
    const Shape& target = operand(0).shape;
    ensure(addressing.map.size() == target.size(), "the map needs one entry for each dimension");
    takes(first_index + std::ranges::count_if(addressing.map, [](const auto& entry) { return !entry; }));
    for (size_t k = first_index; k < operands.size(); ++k) ensure(is_integer(operand(k).dtype), "indices are integers");
    for (size_t k = 0; k < target.size(); ++k) {
      if (const auto& entry = addressing.map[k]) check_index(*entry, domain, target[k]);
    }
  }

  const Graph& scalar_region() const {
    ensure(regions.size() == 1, "this kind of op has one region");
    for (const Op& op : regions[0].ops()) {
      ensure(op.is<op::Constant>() || op.is<op::Elementwise>(), "the region holds only constants and elementwise ops");
    }
    return regions[0];
  }

  Types operator()(const op::Constant& constant) const {
    takes(0);
    return {tensor(constant.value.dtype(), open().shape)};
  }

  Types operator()(const op::Undefined& /*undefined*/) const {
    takes(0);
    return {tensor(open().dtype, open().shape)};
  }

  Types operator()(const op::Iota& iota) const {
    takes(0);
    check_variables(iota.value, open().shape);
    return {tensor(DType::I64, open().shape)};
  }

  Types operator()(const op::Random& /*random*/) const {
    takes(0);
    return {tensor(DType::I64, open().shape)};
  }

  Types operator()(const op::Elementwise& elementwise) const {
    const ArithInfo& row = info(elementwise.arith);
    takes(row.operands);
    const size_t first = row.signature == Signature::Choose ? 1 : 0;
    const Type& source = operand(first);
    share_shape(0);
    share_dtype(first);
    supports(elementwise.arith, source.dtype);
    if (row.signature == Signature::Choose) ensure(operand(0).dtype == DType::Bool, "the condition is not Bool");
    if (row.signature == Signature::Compare) return {tensor(DType::Bool, source.shape)};
    if (row.signature == Signature::Split)
      return {tensor(source.dtype, source.shape), tensor(DType::I32, source.shape)};
    if (row.signature != Signature::Convert) return {tensor(source.dtype, source.shape)};
    ensure(elementwise.arith == Arith::Cast || byte_size(open().dtype) == byte_size(source.dtype),
           "the dtypes differ in size");
    return {tensor(open().dtype, source.shape)};
  }

  Types operator()(const op::Check& /*check*/) const {
    takes(2);
    share_shape(0);
    ensure(operand(1).dtype == DType::Bool, "the condition is not Bool");
    return {tensor(operand(0).dtype, operand(0).shape)};
  }

  Types operator()(const op::View& view) const {
    const Type& source = only_operand();
    const Shape& shape = open().shape;
    ensure(view.map.size() == source.shape.size(), "the map needs one entry for each dimension");
    for (size_t k = 0; k < view.map.size(); ++k) check_index(view.map[k], shape, source.shape[k]);
    return {tensor(source.dtype, shape)};
  }

  Types operator()(const op::Pad& pad) const {
    const Type& source = only_operand();
    const Shape& shape = open().shape;
    ensure(pad.fill.dtype() == source.dtype, "the fill has another dtype");
    ensure(pad.before.size() == shape.size() && source.shape.size() == shape.size(), "the ranks differ");
    for (size_t k = 0; k < shape.size(); ++k) {
      check_variables(pad.before[k], {});
      ensure(may_hold_le(0, pad.before[k]) && may_hold_le(pad.before[k] + source.shape[k], shape[k]),
             "the source does not fit in the result");
    }
    return {tensor(source.dtype, shape)};
  }

  Types operator()(const op::Concat& concat) const {
    check_axis(concat.axis, operand(0));
    share_dtype(0);
    Shape shape = operand(0).shape;
    for (size_t k = 1; k < operands.size(); ++k) {
      Shape joined = operand(k).shape;
      ensure(joined.size() == shape.size(), "the ranks differ");
      joined[concat.axis] = shape[concat.axis] = shape[concat.axis] + joined[concat.axis];
      ensure(joined == shape, "the parts differ in shape away from the axis");
    }
    return {tensor(operand(0).dtype, std::move(shape))};
  }

  Types operator()(const op::Reduce& reduce) const {
    const bool dot = reduce.kind == op::Reduction::Dot;
    takes(dot ? 2 : 1);
    share_shape(0);
    share_dtype(0);
    const Type& source = operand(0);
    supports(step_of(reduce.kind), source.dtype);
    ensure(!reduce.tile || (dot && reduce.tile->rows > 0 && reduce.tile->lanes > 0), "the tile is not valid");
    ensure(std::ranges::adjacent_find(reduce.axes, std::greater_equal()) == reduce.axes.end(), "axes must ascend");
    for (const int axis : reduce.axes) check_axis(axis, source);
    Shape kept;
    for (int k = 0; k < source.rank(); ++k) {
      if (!std::ranges::binary_search(reduce.axes, k)) kept.push_back(source.shape[k]);
    }
    if (reduce.kind != op::Reduction::ArgMin && reduce.kind != op::Reduction::ArgMax)
      return {tensor(source.dtype, kept)};
    return {tensor(source.dtype, kept), tensor(DType::I64, kept)};
  }

  Types operator()(const op::Scan& scan) const {
    check_axis(scan.axis, operand(0));
    share_shape(0);
    takes(scan.initial.size());
    const Graph& combine = scalar_region();
    const size_t count = operands.size();
    ensure(combine.inputs().size() == 2 * count && combine.outputs().size() == count,
           "the region takes two values and returns one for each operand");
    Types types;
    for (size_t k = 0; k < count; ++k) {
      const DType dtype = operand(k).dtype;
      ensure(scan.initial[k].dtype() == dtype, "an initial value has another dtype");
      for (const Value value : {combine.inputs()[k].value, combine.inputs()[count + k].value, combine.outputs()[k]}) {
        ensure(same_elements(combine.type(value), {dtype}), "the region's values are 0-d, in the operands' dtypes");
      }
      types.push_back(tensor(dtype, operand(k).shape));
    }
    return types;
  }

  Types operator()(const op::Codelet& /*codelet*/) const {
    const Graph& body = scalar_region();
    takes(body.inputs().size());
    share_shape(0);
    ensure(!body.outputs().empty(), "the region returns nothing");
    const DType dtype = body.type(body.outputs()[0]).dtype;
    for (size_t k = 0; k < operands.size(); ++k) {
      ensure(same_elements(body.type(body.inputs()[k].value), {operand(k).dtype}),
             "the region takes an element of each operand");
    }
    for (const Value output : body.outputs()) {
      ensure(same_elements(body.type(output), {dtype}), "the region's outputs are 0-d, in one dtype");
    }
    Shape shape = operand(0).shape;
    shape.insert(shape.begin(), std::ssize(body.outputs()));
    return {tensor(dtype, std::move(shape))};
  }

  Types operator()(const op::Sort& sort) const {
    const Type& keys = only_operand();
    check_axis(sort.axis, keys);
    supports(Arith::Lt, keys.dtype);
    ensure(may_hold_le(0, sort.count) && may_hold_le(sort.count, keys.shape[sort.axis]), "the count is out of range");
    return {tensor(DType::I64, keys.shape)};
  }

  Types operator()(const op::Search& /*search*/) const {
    takes(2);
    share_dtype(0);
    supports(Arith::Lt, operand(0).dtype);
    const Shape& boundaries = operand(0).shape;
    const Shape& values = operand(1).shape;
    ensure(!boundaries.empty() && boundaries.size() <= values.size() + 1 &&
               std::equal(boundaries.begin(), boundaries.end() - 1, values.begin()),
           "the operands differ in their batch dimensions");
    return {tensor(DType::I64, values)};
  }

  Types operator()(const op::Gather& gather) const {
    share_shape(1);
    check_addressing(gather.from, 1, operand(1).shape);
    return {tensor(operand(0).dtype, operand(1).shape)};
  }

  Types operator()(const op::Scatter& scatter) const {
    share_shape(1);
    check_addressing(scatter.to, 2, operand(1).shape);
    ensure(operand(0).dtype == operand(1).dtype, "the updates have another dtype");
    if (scatter.combine) {
      constexpr std::array kCombiners = {Arith::Add, Arith::Mul, Arith::Min, Arith::Max, Arith::And, Arith::Or};
      ensure(std::ranges::count(kCombiners, *scatter.combine) == 1, "updates cannot be combined with this operation");
      supports(*scatter.combine, operand(0).dtype);
    }
    return {tensor(operand(0).dtype, operand(0).shape)};
  }

  // The dtype in which two operands of one rank, at least 2, are multiplied and summed.
  DType accumulator() const {
    takes(2);
    share_dtype(0);
    ensure(operand(0).rank() >= 2 && operand(0).rank() == operand(1).rank(), "the operands need one rank, 2 or more");
    supports(Arith::Mul, arithmetic_type(operand(0).dtype));
    return arithmetic_type(operand(0).dtype);
  }

  Types operator()(const op::Matmul& /*matmul*/) const {
    const DType dtype = accumulator();
    Shape shape = operand(0).shape;
    const Shape& b = operand(1).shape;
    ensure(std::equal(b.begin(), b.end() - 2, shape.begin()), "the operands differ in their batch dimensions");
    ensure(shape.back() == b[b.size() - 2], "the inner dimensions differ");
    shape.back() = b.back();
    return {tensor(dtype, std::move(shape))};
  }

  Types operator()(const op::Convolution& convolution) const {
    const DType dtype = accumulator();
    const Shape& input = operand(0).shape;
    const Shape& weight = operand(1).shape;
    const size_t spatial = input.size() - 2;
    ensure(convolution.stride.size() == spatial && convolution.dilation.size() == spatial,
           "each spatial dimension needs a stride and a dilation");
    ensure(convolution.groups > 0 && input[1] == weight[1] * convolution.groups &&
               mod(weight[0], convolution.groups).range().lo == 0,
           "the channels do not match the groups");
    Shape shape = {input[0], weight[0]};
    for (size_t k = 0; k < spatial; ++k) {
      ensure(convolution.stride[k] > 0 && convolution.dilation[k] > 0, "strides and dilations are positive");
      const Expr reach = (weight[k + 2] - 1) * convolution.dilation[k] + 1;
      ensure(may_hold_le(reach, input[k + 2]), "the window is larger than the input");
      shape.push_back(floor_div(input[k + 2] - reach, convolution.stride[k]) + 1);
    }
    return {tensor(dtype, std::move(shape))};
  }

  Types operator()(const op::Library& library) const {
    if (library.is_builtin()) {
      Types types;
      for (const Type& type : stated) {
        check_type(type);
        types.push_back(tensor(type.dtype, type.shape));
      }
      return types;
    }
    share_dtype(0);
    const DType dtype = operand(0).dtype;
    ensure(is_float(dtype) && operand(1).rank() == operand(0).rank() && operand(0).rank() >= 3,
           "the operands are float tensors of one rank");
    Shape shape = operand(0).shape;
    if (library.convolves()) {
      takes(2);
      ensure(open().rank() == operand(0).rank(), "the result has the operands' rank");
      return {tensor(dtype, open().shape)};
    }
    if (library.routine == LibraryRoutine::Attention) {
      ensure(shape.size() == 4 && operand(2).rank() == 4 && operands.size() <= 4, "attention takes batches of heads");
      return {tensor(dtype, {shape[0], shape[1], shape[2], operand(2).shape[3]}),
              tensor(DType::F32, {shape[0], shape[1], shape[2], 1})};
    }
    const Expr columns = operand(1).shape.back();
    ensure(shape.size() == 3 && operand(1).shape == Shape{shape[0], shape[2], columns}, "the matrices do not match");
    shape[2] = columns;
    if (operands.size() == 2) return {tensor(open().dtype == dtype ? dtype : arithmetic_type(dtype), shape)};
    takes(3);
    ensure(operand(2).shape == shape || operand(2).shape == Shape{columns}, "the addend has another shape");
    return {tensor(dtype, shape)};
  }

  // The last dimension of operand 0.
  int64_t group_size() const {
    const Expr size = operand(0).rank() > 0 ? operand(0).shape.back() : 0;
    ensure(size.range().within(op::kMinGroup, op::kMaxGroup) && size.is_constant() &&
               std::has_single_bit(static_cast<uint64_t>(size.value())),
           "a group has 16, 32 or 64 elements");
    return size.value();
  }

  Types operator()(const op::Quantize& /*quantize*/) const {
    const Type& source = only_operand();
    ensure(source.dtype == DType::F32 && group_size() > 0, "the operand is F32");
    const Shape groups(source.shape.begin(), source.shape.end() - 1);
    return {tensor(DType::I8, source.shape), tensor(DType::F32, groups), tensor(DType::I32, groups)};
  }

  Types operator()(const op::QuantizedDot& dot) const {
    const bool scaled = operands.size() != 3;
    takes(scaled ? 5 : 3);
    ensure(dot.bits == 8 || (dot.bits == 4 && scaled), "the weights have 8 or 4 bits");
    ensure(dot.group_axes >= 0 && dot.group_axes < operand(0).rank() - 1, "an axis is out of range");
    ensure(!dot.tile || (dot.tile->rows > 0 && dot.tile->lanes > 0), "the tile is not valid");
    Shape shape = operand(0).shape;
    shape.back() = group_size() * dot.bits / 8;
    ensure(operand(0).dtype == DType::I8 && same_elements(operand(1), tensor(DType::U8, shape)),
           "the weights do not match the codes");
    shape.pop_back();
    for (size_t k = 2; k < operands.size(); ++k) {
      ensure(same_elements(operand(k), tensor(k == 2 ? DType::I32 : DType::F32, shape)),
             "the sums or scales do not match the codes");
    }
    shape.resize(shape.size() - dot.group_axes);
    return {tensor(scaled ? DType::F32 : DType::I32, shape)};
  }

  Types operator()(const op::Attention& attention) const {
    const DType dtype = arithmetic_type(operand(0).dtype);
    ensure(is_float(dtype) && operand(0).rank() >= 2 && operand(2).rank() >= 2, "the operands are float matrices");
    const auto matrix = [&](const Expr& rows, const Expr& columns) {
      Shape shape(operand(0).shape.begin(), operand(0).shape.end() - 2);
      shape.insert(shape.end(), {rows, columns});
      return shape;
    };
    const Expr m = operand(0).shape.end()[-2];
    const Expr n = operand(2).shape.end()[-2];
    const Expr e = operand(2).shape.back();
    ensure(operand(1).shape == matrix(n, operand(0).shape.back()) && operand(2).shape == matrix(n, e),
           "the keys or values do not match the queries");
    const Graph& score = scalar_region();
    const size_t first_span = operands.size() - (attention.spans ? 2 : 0);
    ensure(first_span >= 3 && score.inputs().size() == first_span - 2 && score.outputs().size() == 1 &&
               same_elements(score.type(score.inputs()[0].value), {dtype}) &&
               same_elements(score.type(score.outputs()[0]), {dtype}),
           "the region takes a product and each side, and returns a score");
    for (size_t k = 1; k < first_span; ++k) {
      ensure(k < 3 ? arithmetic_type(operand(k).dtype) == dtype
                   : operand(k).shape == matrix(m, n) &&
                         same_elements(score.type(score.inputs()[k - 2].value), {operand(k).dtype}),
             "an operand has the wrong type");
    }
    const Shape queries(operand(0).shape.begin(), operand(0).shape.end() - 1);
    for (size_t k = first_span; k < operands.size(); ++k) {
      ensure(operand(k).dtype == DType::I64 &&
                 operand(k).shape == Shape(queries.begin(), queries.end() - (attention.partial ? 1 : 0)),
             "a span has the wrong type");
    }
    if (!attention.partial && !attention.statistics) return {tensor(dtype, matrix(e, m))};
    ensure(!attention.partial || (attention.spans && !attention.statistics), "partial attention has spans alone");
    return {tensor(dtype, attention.partial ? matrix(m, e) : matrix(e, m)), tensor(dtype, queries),
            tensor(dtype, queries)};
  }

  // The types that a region of a Branch or Loop returns.
  Types control_region(const Graph& region) const {
    takes(operand_for_input(region.inputs().size()));
    for (size_t k = 0; k < region.inputs().size(); ++k) {
      ensure(same_elements(region.type(region.inputs()[k].value), operand(operand_for_input(k))),
             "a region's inputs do not match the operands");
    }
    for (const Op& op : region.ops()) {
      ensure(!op.is<op::Place>() && !op.is<op::Alias>() && !op.is<op::Write>() && !op.is<op::Call>(),
             "a region never returns to the host");
    }
    Types types;
    for (const Value output : region.outputs()) {
      types.push_back(tensor(region.type(output).dtype, region.type(output).shape));
    }
    return types;
  }

  Types operator()(const op::Branch& /*branch*/) const {
    ensure(same_elements(operand(0), {DType::I64}) && !regions.empty(), "a 0-d I64 chooses among the regions");
    Types types = control_region(regions[0]);
    for (const Graph& region : regions.subspan(1)) ensure(control_region(region) == types, "the branches disagree");
    return types;
  }

  Types operator()(const op::Loop& /*loop*/) const {
    ensure(same_elements(operand(0), {DType::Bool}) && regions.size() == 1, "a 0-d Bool repeats the one region");
    const Types types = control_region(regions[0]);
    ensure(!types.empty(), "the region does not say whether to go on");
    for (size_t k = 0; k < types.size(); ++k) ensure(same_elements(types[k], operand(k)), "the state changes its type");
    return {types.begin() + 1, types.end()};
  }

  Types operator()(const op::Pack& pack) const {
    const Type& source = only_operand();
    check_index(pack.address, source.shape, INT64_MAX);
    return {tensor(source.dtype, source.shape)};
  }

  Types operator()(const op::Place& /*place*/) const {
    const Type& type = open();
    ensure(same_elements(type, only_operand()), "the result has another dtype or shape");
    if (!type.layout) broken_invariant("the result has no strides");
    for (int k = 0; k < type.rank(); ++k) {
      ensure(type.layout->strides[k] != 0 || may_hold_le(type.shape[k], 1) || type.empty(), "the strides overlap");
    }
    return {type};
  }

  Types operator()(const op::Alias& alias) const {
    takes(1);
    const Op* base = graph.producer(operands[0]);
    ensure(base == nullptr || base->is<op::Place>() || base->is<op::Alias>() || base->is<op::Call>(),
           "the base is not a tensor of the host's");
    ensure(open().layout.has_value(), "the result has no strides");
    check_variables(alias.byte_offset, {});
    return {open()};
  }

  Types operator()(const op::Write& /*write*/) const {
    takes(2);
    share_shape(0);
    share_dtype(0);
    ensure(graph.producer(operands[0]) == nullptr && operand(0).form == Form::Tensor,
           "only an input tensor can be overwritten");
    return {};
  }

  Types operator()(const op::ReadSize& read) const {
    ensure(same_elements(only_operand(), {DType::I64}), "a size is read from a 0-d I64");
    check_variables(read.size, {});
    const bool argument = graph.producer(operands[0]) == nullptr && operand(0).form == Form::Number;
    ensure(argument || read.size.is_constant() || read.size.kind() == ExprKind::Var, "data gives a lone size");
    return {};
  }

  Types operator()(const op::Require& require) const {
    takes(0);
    check_variables(require.margin, {});
    return {};
  }

  template <class Kind>
  const Type& only_operand_from() const {
    const Type& type = only_operand();
    const Op* producer = graph.producer(operands[0]);
    ensure(producer != nullptr && producer->is<Kind>(), "the operand comes from another kind of op");
    return type;
  }

  Types operator()(const op::Start& start) const {
    const Type& source = only_operand_from<op::Place>();
    const size_t counts =
        start.pattern == op::Pattern::AllToAll ? 2 * static_cast<size_t>(start.ranks) : start.members.size();
    ensure(!start.members.empty() && start.counts.size() == counts, "the counts do not match the members");
    ensure(start.root >= 0 && start.root < start.ranks, "the root is not in the group");
    ensure(open().layout && open().dtype == source.dtype, "the result has no strides, or another dtype");
    return {works_in_place(start.pattern) ? source : open()};
  }

  Types operator()(const op::Wait& /*wait*/) const { return {only_operand_from<op::Start>()}; }

  Types operator()(const op::Call& call) const {
    for (const Type& type : stated) check_type(type);
    for (const op::NamedArgument& named : call.arguments) check_argument(named.argument, operands.size(), 0);
    ensure(call.aliases.size() == stated.size(), "each result needs an entry in `aliases`");
    for (const int base : call.aliases) {
      ensure(base >= -1 && base < static_cast<int>(operands.size()), "a result aliases an operand that does not exist");
    }
    if (is_higher_order(call)) {
      check_higher_order(graph, call, operands, stated, regions);
      return {stated.begin(), stated.end()};
    }
    ensure(regions.size() <= 1, "a call has at most one region");
    for (const Graph& body : regions) {
      const auto input_type = [&](const Input& input) -> const Type& { return body.type(input.value); };
      const auto output_type = [&](Value value) -> const Type& { return body.type(value); };
      const auto operand_type = [&](Value value) -> const Type& { return graph.type(value); };
      ensure(std::ranges::equal(body.inputs(), operands, same_elements, input_type, operand_type),
             "the region's inputs do not match the operands");
      ensure(std::ranges::equal(body.outputs(), stated, same_elements, output_type),
             "the region's outputs do not match the results");
    }
    return {stated.begin(), stated.end()};
  }
};

void check_primitive(const Graph& graph, const op::Kind& kind, std::span<const Value> operands, size_t regions) {
  ensure(regions == 0 || std::holds_alternative<op::Scan>(kind) || std::holds_alternative<op::Attention>(kind) ||
             std::holds_alternative<op::Branch>(kind) || std::holds_alternative<op::Loop>(kind) ||
             std::holds_alternative<op::Codelet>(kind),
         "this kind of op has no region");
  if (std::holds_alternative<op::Alias>(kind)) return;
  for (const Value value : operands) {
    const Op* producer = graph.producer(value);
    ensure(graph.type(value).form != Form::Object, "only calls take objects");
    ensure(!is_complex(graph.type(value).dtype), "only calls take complex tensors");
    ensure(producer == nullptr || !producer->is<op::Alias>(), "kernels never read an alias");
    ensure(producer == nullptr || !producer->is<op::Start>() || std::holds_alternative<op::Wait>(kind),
           "only a wait takes what is in flight");
  }
}

}  // namespace

void check_type(const Type& type) {
  if (type.shape.size() > kMaxRank) fail(ErrorKind::Unsupported, "a tensor has more than {} dimensions", kMaxRank);
  ensure(type.form != Form::Number || type.shape.empty(), "a number is 0-d");
  for (const Expr& size : type.shape) {
    check_variables(size, {});
    ensure(size.range().hi >= 0, "a size is negative");
  }
  if (!type.layout) return;
  ensure(type.layout->strides.size() == type.shape.size(), "each dimension needs one stride");
  for (const Expr& stride : type.layout->strides) check_variables(stride, {});
  check_variables(type.layout->offset, {});
  ensure(!type.layout->complex || (is_float(type.dtype) && !is_half(type.dtype) && type.rank() > 0 &&
                                   type.shape.back() == 2 && type.layout->strides.back() == 1),
         "a complex number is two adjacent floats");
}

std::vector<Type> result_types(const Graph& graph, const op::Kind& kind, std::span<const Value> operands,
                               std::span<const Type> stated, std::span<const Graph> regions) {
  for (const Value value : operands) {
    ensure(static_cast<size_t>(value.id) < graph.value_count(), "an operand is not a value of the graph");
  }
  try {
    if (!std::holds_alternative<op::Call>(kind)) check_primitive(graph, kind, operands, regions.size());
    return std::visit(Rules{graph, operands, stated, regions}, kind);
  } catch (const Error& error) {
    std::string types;
    for (const Value value : operands) types += (types.empty() ? "" : ", ") + to_string(graph.type(value));
    const auto* call = std::get_if<op::Call>(&kind);
    fail(error.kind(), "{}, in {}({})", error.what(), call != nullptr ? call->name : op::name_of(kind), types);
  }
}

}  // namespace spotweld
