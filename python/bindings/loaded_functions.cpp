#include "loaded_functions.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "loaded_arguments.h"
#include "loaded_results.h"

namespace spotweld::python {
namespace {

nb::module_ function_table() { return nb::module_::import_("spotweld._runtime.functions"); }

// A tensor is copied, since the function may keep it or write to it.
nb::object to_argument(const weld::HostArgument& argument, const std::vector<weld::Tensor>& tensors, bool as_torch) {
  if (argument.text) return nb::str(argument.text->data(), argument.text->size());
  nb::list values;
  for (size_t k = 0; k < tensors.size(); ++k) {
    const weld::Tensor& tensor = tensors[k];
    const bool is_torch = as_torch || traits_of(tensor.dtype).numpy_letter.empty();
    const nb::object copy = to_object(weld::copy_of(tensor, weld::row_major(tensor.shape)), is_torch);
    values.append(argument.values[k].is_number ? copy.attr("item")() : copy);
  }
  if (argument.is_list) return values;
  return tensors.empty() ? nb::none() : nb::object(values[0]);
}

void store_result(const std::string& function, nb::handle object, const weld::Tensor& result) {
  Borrowed borrowed;
  const std::optional<DLTensor> given = borrowed.read_array(object);
  const std::string wanted = fmt::format("{}{}", traits_of(result.dtype).torch_name, result.shape);
  if (!given || !weld::is_in_cpu_memory(*given)) {
    fail(ErrorKind::Runtime, "the function '{}' gave a {}, but must give an array {} in the CPU's memory", function,
         nb::inst_name(object).c_str(), wanted);
  }
  const std::vector<int64_t> shape(given->shape, given->shape + given->ndim);
  if (weld::find_dtype(given->dtype) != result.dtype || shape != result.shape) {
    fail(ErrorKind::Runtime, "the function '{}' gave {}{}, but the operator's fake kernel gave {}", function,
         weld::to_string(given->dtype), shape, wanted);
  }
  weld::copy_elements(weld::from_dlpack(*given, [&] { return "the result of " + function; }), result);
}

}  // namespace

weld::FindFunction python_functions(bool as_torch) {
  const auto run = [as_torch](const weld::HostCall& call, std::span<const std::vector<weld::Tensor>> values,
                              std::span<const weld::Tensor> results) {
    const nb::gil_scoped_acquire locked;
    nb::list arguments;
    for (size_t k = 0; k < values.size(); ++k) arguments.append(to_argument(call.arguments[k], values[k], as_torch));
    const nb::object made = function_table().attr("call")(call.function.c_str(), arguments, results.size());
    for (size_t k = 0; k < results.size(); ++k) store_result(call.function, made[k], results[k]);
  };
  return [run](const std::string& name) {
    const nb::gil_scoped_acquire locked;
    return nb::cast<bool>(function_table().attr("is_registered")(name.c_str())) ? weld::HostFunction(run) : nullptr;
  };
}

}  // namespace spotweld::python
