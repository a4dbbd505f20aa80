#include "weld/c_functions.h"

#include <algorithm>

#include "support/error.h"
#include "weld/fork_gate.h"

namespace spotweld::weld {
namespace {

std::vector<DLTensor> all_to_dlpack(std::span<const Tensor> tensors) {
  std::vector<DLTensor> list(tensors.size());
  std::ranges::transform(tensors, list.begin(), [](const Tensor& tensor) { return to_dlpack(tensor); });
  return list;
}

}  // namespace

void CFunctions::set(std::string_view name, SpotweldFunction function, void* context) {
  const auto found = std::ranges::find(names_, name);
  const ForkDelay delay;
  const std::scoped_lock lock(mutex_);
  if (found != names_.end()) callbacks_[found - names_.begin()] = {function, context};
}

HostFunction CFunctions::operator()(const std::string& name) const {
  const ForkDelay delay;
  const std::scoped_lock lock(mutex_);
  const Callback callback = callbacks_.at(std::ranges::find(names_, name) - names_.begin());
  if (callback.function == nullptr) return nullptr;
  return
      [callback](const HostCall& call, std::span<const std::vector<Tensor>> values, std::span<const Tensor> results) {
        std::vector<std::vector<DLTensor>> lists(values.size());
        std::vector<SpotweldArgument> arguments;
        for (size_t k = 0; k < values.size(); ++k) {
          const HostArgument& argument = call.arguments[k];
          lists[k] = all_to_dlpack(values[k]);
          arguments.push_back({argument.name.c_str(), lists[k].data(), lists[k].size(),
                               argument.text ? argument.text->c_str() : nullptr});
        }
        const int status = callback.function(callback.context, arguments.data(), arguments.size(),
                                             all_to_dlpack(results).data(), results.size());
        if (status != 0) fail(ErrorKind::Runtime, "the function '{}' failed with {}", call.function, status);
      };
}

}  // namespace spotweld::weld
