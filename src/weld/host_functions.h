// Calls from a saved program to the functions that its host has registered by name, for custom operators.
#pragma once

#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "weld/tensor.h"

namespace spotweld::weld {

// A tensor or a number among a call's arguments.
struct HostValue {
  int32_t operand = -1;  // Among those of the Opaque step. Without one, it is the constant `bits`.
  bool is_number = false;
  DType dtype = DType::I64;  // Of a constant.
  uint64_t bits = 0;
  bool operator==(const HostValue&) const = default;
};

// None has neither values nor text.
struct HostArgument {
  std::string name;
  std::vector<HostValue> values = {};
  bool is_list = false;
  std::optional<std::string> text = std::nullopt;
  bool operator==(const HostArgument&) const = default;
};

// What an Opaque step of a file does. The step's id is a position in Contents::calls.
struct HostCall {
  std::string function;
  std::vector<HostArgument> arguments;
  bool operator==(const HostCall&) const = default;
};

// It gets a tensor for each value of each argument, and fills `results`. It throws to end the program's call.
using HostFunction = std::function<void(const HostCall& call, std::span<const std::vector<Tensor>> values,
                                        std::span<const Tensor> results)>;
// Gives an empty function if none has that name.
using FindFunction = std::function<HostFunction(const std::string& name)>;

// Each once, in order.
std::vector<std::string> function_names(std::span<const HostCall> calls);

// Raises a Guard error that says how to register it, if the host has not.
HostFunction registered_function(const FindFunction& find, const HostCall& call);

// Constants point into `call`.
std::vector<std::vector<Tensor>> values_of(const HostCall& call, std::span<const Tensor> operands);

}  // namespace spotweld::weld
