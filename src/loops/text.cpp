// The readable form of kernels and programs.
#include <fmt/ranges.h>

#include <algorithm>
#include <array>

#include "loops/analysis.h"
#include "loops/program.h"
#include "support/overloaded.h"

namespace spotweld::loops {
namespace {

std::string numbered(char letter, const std::vector<int>& ids) {
  std::string text;
  for (const int id : ids) text += fmt::format("{}{}{}", text.empty() ? "" : ", ", letter, id);
  return text;
}

std::string domain_text(const Kernel& kernel) {
  std::string text = "for";
  for (int var = 0; var < kernel.rank(); ++var) {
    text += var == kernel.parallel ? " row" : (var == 0 ? "" : ",");
    text += fmt::format(" i{}<{}", var, to_string(kernel.extents[var]));
  }
  if (kernel.tile) text += fmt::format(" tile {}x{}", kernel.tile->rows, kernel.tile->lanes);
  return text + (kernel.scatters ? " in order" : "") + (kernel.prepare ? " once" : "") + ":\n";
}

std::string control_text(const ControlStep& control) {
  const std::string results = numbered('b', control.results);
  switch (control.kind) {
    case ControlStep::Kind::Branch: return fmt::format("({}) = branch b{} {{\n", results, control.selector);
    case ControlStep::Kind::NextArm: return "} {\n";
    case ControlStep::Kind::Loop: return fmt::format("({}) = while b{} {{\n", results, control.selector);
    case ControlStep::Kind::EndBranch:
    case ControlStep::Kind::EndLoop: break;
  }
  return "}\n";
}

class BodyPrinter {
 public:
  explicit BodyPrinter(std::string indent) : indent_(std::move(indent)) {}

  std::string print(const Body& body) {
    std::string lines;
    for (Id id = 0; id < std::ssize(body); ++id) {
      const Instr& instr = body[id];
      lines += indent_ + (instr.is<ins::Store>() ? "" : fmt::format("v{}: {} = ", id, name_of(instr.dtype)));
      lines += mnemonic(instr);
      if (instr.buffer >= 0) lines += fmt::format(" b{}[{}]", instr.buffer, name(instr.index));
      if (!instr.operands.empty()) lines += " " + numbered('v', instr.operands);
      lines += attributes(instr);
      lines += instr.mask == kNoMask ? "\n" : fmt::format(" if v{}\n", instr.mask);
    }
    return definitions_ + lines;
  }

 private:
  // A compound index is defined once, above the instructions.
  std::string name(const Expr& index) {
    if (index.complexity() == 1) return to_string(index);
    const auto number = std::ranges::find(named_, index) - named_.begin();
    if (number == std::ssize(named_)) {
      named_.push_back(index);
      definitions_ += fmt::format("{}index{} = {}\n", indent_, number, to_string(index));
    }
    return fmt::format("index{}", number);
  }

  std::string attributes(const Instr& instr) {
    return std::visit(
        Overloaded{
            [](const ins::Constant& constant) { return " " + to_string(constant.value); },
            [&](const ins::Index&) { return " " + name(instr.index); },
            [&](const ins::Holds&) { return " " + name(instr.index) + " >= 0"; },
            [](const ins::Store& store) {
              return store.combine ? fmt::format(" by {}", info(*store.combine).name) : "";
            },
            [](const ins::Result& result) { return fmt::format(" #{}", result.number); },
            [](const ins::Parameter& parameter) { return fmt::format(" #{}", parameter.number); },
            [&](const ins::Indirect& indirect) {
              const char* outside = indirect.fault ? " check" : (indirect.clamp ? " clamp" : "");
              return fmt::format(" below {}{}{}", to_string(instr.index), indirect.wrap ? " wrap" : "", outside);
            },
            [&](const ins::Reduce&) { return instr.index == 0 ? "" : " at " + name(instr.index); },
            [](const ins::Attend& attend) {
              return std::string(attend.partial ? " partial" : (attend.zero_if_masked ? " or zero" : ""));
            },
            [](const ins::ByteProduct& product) {
              return fmt::format(" of {} bits{}", product.bits, product.limited ? " limited" : "");
            },
            [&](const ins::Scan& scan) {
              std::string text = " from";
              for (const Scalar& value : scan.initial) text += " " + to_string(value);
              return fmt::format("{} {{\n{}{}}} -> {}", text, BodyPrinter(indent_ + "  ").print(scan.combine->body),
                                 indent_, numbered('v', scan.combine->results));
            },
            [](const ins::Sort& sort) {
              static constexpr std::array kOrderings = {"stable", "top", "top_unsorted"};
              return fmt::format(" {} {} {}", sort.descending ? "descending" : "ascending",
                                 kOrderings.at(static_cast<size_t>(sort.ordering)), to_string(sort.count));
            },
            [](const ins::Search& search) {
              return fmt::format(" {} among {} step {}", search.right ? "right" : "left", to_string(search.length),
                                 to_string(search.stride));
            },
            [](const auto&) { return std::string(); },
        },
        instr.kind);
  }

  std::string indent_;
  std::string definitions_;
  std::vector<Expr> named_;
};

}  // namespace

std::string to_string(const Kernel& kernel) {
  if (kernel.stages.empty()) return domain_text(kernel) + BodyPrinter("  ").print(kernel.body);
  std::string text = fmt::format("for t{}<{}:\n", kOuterTileVar, to_string(kernel.extents[0]));
  for (const Kernel& stage : kernel.stages) text += "  " + domain_text(stage) + BodyPrinter("    ").print(stage.body);
  return text;
}

std::string to_string(const Program& program) {
  static constexpr std::array kOrigins = {"input", "placed", "aliased", "opaque", "seed", "temporary"};
  std::vector<bool> used(program.buffers.size());
  std::string tasks;
  for (const Task& task : program.tasks) {
    for (const int buffer : buffers_read(task)) used[buffer] = true;
    for (const int buffer : buffers_written(task)) used[buffer] = true;
    tasks += "\n" + std::visit(Overloaded{
                                   [](const Kernel& kernel) {
                                     std::string text;
                                     for (const Location& line : kernel.locations) {
                                       text += fmt::format("# {:?}\n", to_string(line));
                                     }
                                     return text + to_string(kernel);
                                   },
                                   [](const AliasStep& alias) {
                                     return fmt::format("b{} = alias b{} + {} bytes\n", alias.buffer, alias.base,
                                                        to_string(alias.byte_offset));
                                   },
                                   [](const OpaqueStep& opaque) {
                                     return fmt::format("({}) = opaque {:?}({})\n", numbered('b', opaque.results),
                                                        opaque.name, numbered('b', opaque.operands));
                                   },
                                   [](const LibraryStep& call) {
                                     return fmt::format("({}) = library {}({})\n", numbered('b', buffers_written(call)),
                                                        call.function.name(), numbered('b', buffers_read(call)));
                                   },
                                   [](const CollectiveStep& step) {
                                     return step.waits ? fmt::format("wait b{}\n", step.target)
                                                       : fmt::format("b{} = start b{}\n", step.target, step.source);
                                   },
                                   [](const ControlStep& control) { return control_text(control); },
                                   [](const SizeStep& size) {
                                     return size.buffer < 0
                                                ? fmt::format("require {} >= 0\n", to_string(size.value))
                                                : fmt::format("{} = read b{}\n", to_string(size.value), size.buffer);
                                   },
                               },
                               task);
  }
  std::string text;
  for (size_t id = 0; id < program.buffers.size(); ++id) {
    const Buffer& buffer = program.buffers[id];
    if (!used[id]) continue;
    text += fmt::format("b{}: {}{} {}{}\n", id, buffer.constant ? "constant " : "",
                        kOrigins.at(static_cast<size_t>(buffer.origin)), name_of(buffer.type.dtype),
                        to_string(buffer.type.shape));
  }
  text += tasks + fmt::format("\nreturn {}\n", numbered('b', program.outputs));
  for (const std::string& refusal : program.refusals) text += fmt::format("# not fused: {:?}\n", refusal);
  return text;
}

}  // namespace spotweld::loops
