#include "loops/program.h"

#include "loops/analysis.h"
#include "support/overloaded.h"

namespace spotweld::loops {

bool depends_on_data(const Program& program, const Expr& size) {
  return std::ranges::any_of(size.vars(), [&](const Var& var) { return program.data_sizes.contains(var.id); });
}

std::vector<int> buffers_read(const Task& task) {
  return std::visit(
      Overloaded{[](const Kernel& kernel) { return buffers_read(kernel); },
                 [](const AliasStep& alias) { return std::vector{alias.base}; },
                 [](const OpaqueStep& opaque) { return opaque.operands; },
                 [](const SizeStep& size) { return size.buffer < 0 ? std::vector<int>{} : std::vector{size.buffer}; },
                 [](const ControlStep& control) {
                   return control.selector < 0 ? std::vector<int>{} : std::vector{control.selector};
                 }},
      task);
}

std::vector<int> buffers_written(const Task& task) {
  return std::visit(Overloaded{[](const Kernel& kernel) { return buffers_written(kernel); },
                               [](const AliasStep& alias) { return std::vector{alias.buffer}; },
                               [](const OpaqueStep& opaque) { return opaque.results; },
                               [](const SizeStep&) { return std::vector<int>{}; },
                               [](const ControlStep& control) { return control.results; }},
                    task);
}

}  // namespace spotweld::loops
