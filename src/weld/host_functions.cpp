#include "weld/host_functions.h"

#include <algorithm>

#include "support/error.h"

namespace spotweld::weld {

std::vector<std::string> function_names(std::span<const HostCall> calls) {
  std::vector<std::string> names;
  for (const HostCall& call : calls) {
    if (std::ranges::count(names, call.function) == 0) names.push_back(call.function);
  }
  return names;
}

HostFunction registered_function(const FindFunction& find, const HostCall& call) {
  HostFunction function = find ? find(call.function) : nullptr;
  if (function) return function;
  fail(ErrorKind::Guard,
       "the program calls the function '{}', which is not registered.\nRegister it with spotweld.register_function, or "
       "in C with spotweld_register_function.",
       call.function);
}

std::vector<std::vector<Tensor>> values_of(const HostCall& call, std::span<const Tensor> operands) {
  std::vector<std::vector<Tensor>> values;
  for (const HostArgument& argument : call.arguments) {
    std::vector<Tensor>& tensors = values.emplace_back();
    for (const HostValue& value : argument.values) {
      if (value.operand >= std::ssize(operands)) {
        fail(ErrorKind::Value, "the call of '{}' takes an operand that does not exist", call.function);
      }
      auto* constant = reinterpret_cast<std::byte*>(const_cast<uint64_t*>(&value.bits));
      tensors.push_back(value.operand >= 0 ? operands[value.operand] : Tensor{.dtype = value.dtype, .data = constant});
    }
  }
  return values;
}

}  // namespace spotweld::weld
