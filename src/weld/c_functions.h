// The functions that an application has registered through the C API, for one program.
#pragma once

#include <mutex>

#include "spotweld/runtime.h"
#include "weld/host_functions.h"

namespace spotweld::weld {

// Any number of threads may use it at once.
class CFunctions {
 public:
  explicit CFunctions(std::span<const HostCall> calls) : names_(function_names(calls)), callbacks_(names_.size()) {}

  const std::vector<std::string>& names() const { return names_; }
  void set(std::string_view name, SpotweldFunction function, void* context);
  HostFunction operator()(const std::string& name) const;  // As a FindFunction.

 private:
  struct Callback {
    SpotweldFunction function = nullptr;
    void* context = nullptr;
  };

  std::vector<std::string> names_;
  mutable std::mutex mutex_;  // Whoever holds it has a ForkDelay too.
  std::vector<Callback> callbacks_;
};

}  // namespace spotweld::weld
