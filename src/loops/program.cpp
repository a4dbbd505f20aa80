#include "loops/program.h"

#include "loops/analysis.h"
#include "support/overloaded.h"

namespace spotweld::loops {

std::vector<int> buffers_read(const Task& task) {
  return std::visit(Overloaded{[](const Kernel& kernel) { return buffers_read(kernel); },
                               [](const AliasStep& alias) { return std::vector{alias.base}; },
                               [](const OpaqueStep& opaque) { return opaque.operands; },
                               [](const ControlStep& control) {
                                 return control.selector < 0 ? std::vector<int>{} : std::vector{control.selector};
                               }},
                    task);
}

std::vector<int> buffers_written(const Task& task) {
  return std::visit(Overloaded{[](const Kernel& kernel) { return buffers_written(kernel); },
                               [](const AliasStep& alias) { return std::vector{alias.buffer}; },
                               [](const OpaqueStep& opaque) { return opaque.results; },
                               [](const ControlStep& control) { return control.results; }},
                    task);
}

}  // namespace spotweld::loops
