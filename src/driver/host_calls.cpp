#include "driver/host_calls.h"

#include <algorithm>

#include "graph/regions.h"
#include "graph/rewrite.h"
#include "support/overloaded.h"

namespace spotweld {
namespace {

// From "mine.softsign.default" to "mine::softsign".
std::string function_name(std::string name) {
  constexpr std::string_view kDefault = ".default";
  if (name.ends_with(kDefault)) name.resize(name.size() - kDefault.size());
  return name.replace(name.find('.'), 1, "::");
}

weld::HostValue host_constant(const Scalar& number) { return {-1, true, number.dtype(), number.bits()}; }

weld::HostArgument host_argument(const Graph& graph, const Op& op, const op::NamedArgument& named) {
  const auto value_of = [&](const op::Argument& any) {
    return std::visit(
        Overloaded{
            [&](op::Argument::Operand operand) {
              return weld::HostValue{operand.position, graph.type(op.operands[operand.position]).form == Form::Number};
            },
            [](bool flag) { return host_constant(Scalar::of_int(DType::Bool, flag)); },
            [](int64_t number) { return host_constant(Scalar::of_int(DType::I64, number)); },
            [](double number) { return host_constant(Scalar::of_float(DType::F64, number)); },
            [&](const auto&) -> weld::HostValue {
              fail(ErrorKind::Unsupported,
                   "cannot save the program, because the list '{}' of {} holds other things than tensors and numbers",
                   named.name, op.as<op::Call>()->name);
            },
        },
        any.value);
  };
  weld::HostArgument argument{named.name};
  std::visit(Overloaded{
                 [](std::monostate) {},
                 [&](const std::string& text) { argument.text = text; },
                 [&](DType dtype) { argument.text = traits_of(dtype).torch_name; },
                 [&](const std::vector<op::Argument>& list) {
                   argument.is_list = true;
                   std::ranges::transform(list, std::back_inserter(argument.values), value_of);
                 },
                 [&](const auto&) { argument.values = {value_of(named.argument)}; },
             },
             named.argument.value);
  return argument;
}

bool is_host_call(const Op& op) {
  const auto* call = op.as<op::Call>();
  return call != nullptr && call->opaque && is_custom_operator(call->name);
}

}  // namespace

bool is_custom_operator(std::string_view name) {
  return std::ranges::count(name, '.') == 2 && !name.starts_with("aten.") && !name.starts_with("prims.");
}

Graph with_host_calls(const Graph& graph, std::vector<weld::HostCall>& calls) {
  if (!any_op(graph, is_host_call)) return graph;
  const auto rule = [&](Builder& builder, const Op& op,
                        const std::vector<Value>& operands) -> std::optional<std::vector<Value>> {
    if (!is_host_call(op)) return std::nullopt;
    op::Call call = *op.as<op::Call>();
    weld::HostCall described{function_name(call.name), {}};
    for (const op::NamedArgument& named : call.arguments)
      described.arguments.push_back(host_argument(graph, op, named));
    call.id = std::ranges::find(calls, described) - calls.begin();
    if (call.id == std::ssize(calls)) calls.push_back(std::move(described));
    return builder.graph().add_op(std::move(call), operands, graph.types(op.results), op.location).results;
  };
  return rewrite(graph, rule);
}

}  // namespace spotweld
