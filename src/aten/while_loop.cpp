#include "aten/while_loop.h"

#include "graph/regions.h"

namespace spotweld::aten {

std::vector<Tensor> repeat_while(const Tensor& go, const std::vector<Tensor>& state, const std::vector<Tensor>& fixed,
                                 const LoopBody& body) {
  Closure closure(go.builder());
  std::vector<Value> first;
  std::vector<Tensor> parameters;
  for (const Tensor& tensor : state) {
    first.push_back(tensor.value());
    parameters.emplace_back(closure.builder(), closure.add_parameter({tensor.dtype(), tensor.shape()}));
  }
  std::vector<Tensor> captured;
  captured.reserve(fixed.size());
  for (const Tensor& tensor : fixed) captured.emplace_back(closure.builder(), closure.capture(tensor.value()));
  const NextIteration next = body(parameters, captured);
  std::vector<Value> outputs = {next.go.reshape({}).value()};
  for (size_t k = 0; k < state.size(); ++k) outputs.push_back(next.state[k].reshape(state[k].shape()).value());
  Graph region = closure.finish(std::move(outputs));
  std::vector<Tensor> last;
  for (const Value value : go.builder().loop(go.reshape({}).value(), first, closure.captured(), std::move(region)))
    last.push_back(go.with(value));
  return last;
}

}  // namespace spotweld::aten
