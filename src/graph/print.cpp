#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>
#include <map>

#include "graph/attributes.h"
#include "graph/text.h"
#include "support/overloaded.h"

namespace spotweld {
namespace {

bool is_word(std::string_view text) {
  return !text.empty() && std::ranges::all_of(text, [](char c) { return (c >= 'a' && c <= 'z') || c == '_'; });
}

class Printer {
 public:
  explicit Printer(bool with_locations) : with_locations_(with_locations) {}

  std::string finish() const {
    std::string header;
    for (const auto& [id, size] : sizes_) {
      header += fmt::format("size s{} in [{}, {}]{}\n", id, size.range.lo, size.range.hi,
                            size.example == 0 ? "" : fmt::format(" like {}", size.example));
    }
    return header + text_;
  }
  const std::string& body() const { return text_; }

  void write(const Type& type) {
    if (type.form != Form::Tensor) text_ += type.form == Form::Number ? "number " : "object ";
    text_ += name_of(type.dtype);
    write(type.shape);
    if (type.layout) {
      text_ += '{';
      each(type.layout->strides);
      if (type.layout->offset != 0) {
        text_ += "; ";
        write(type.layout->offset);
      }
      text_ += type.layout->complex ? "} complex" : "}";
    }
    if (type.device != Device{}) {
      text_ += fmt::format(" on {}:{}", type.device.kind == Device::Kind::Cpu ? "cpu" : "cuda", type.device.index);
    }
  }

  // Values are numbered as they appear, so the text does not depend on the order in which the graph was built.
  void write_graph(const Graph& graph, const std::string& indent) {
    std::vector<int> numbers(graph.value_count(), -1);
    int next = 0;
    const auto use = [&](Value value) {
      const bool known = static_cast<size_t>(value.id) < numbers.size() && numbers[value.id] >= 0;
      text_ += known ? fmt::format("%{}", numbers[value.id]) : "%?";
    };
    const auto define = [&](Value value) {
      numbers[value.id] = next++;
      use(value);
      text_ += ": ";
      write(graph.type(value));
    };
    const auto uses = [&](const std::vector<Value>& values) {
      if (!values.empty()) text_ += ' ';
      each(values, use);
    };
    for (const Input& input : graph.inputs()) {
      text_ += indent + "input ";
      define(input.value);
      attribute("name", input.name, {});
      attribute("constant", input.constant, false);
      attribute("bits", input.bits, 0);
      text_ += '\n';
    }
    for (const Op& op : graph.ops()) {
      text_ += indent;
      each(op.results, define);
      if (!op.results.empty()) text_ += " = ";
      text_ += op::name_of(op.kind);
      uses(op.operands);
      write_details(op, indent);
    }
    text_ += indent + "return";
    uses(graph.outputs());
    text_ += '\n';
  }

 private:
  void write_details(const Op& op, const std::string& indent) {
    std::visit(
        [&]<class K>(const K& kind) {
          const K usual = op::defaults<K>(op.results.size());
          op::for_each_attribute([&](const auto&... field) { this->attribute(field...); }, kind, usual);
        },
        op.kind);
    if (with_locations_ && op.location != Location{}) {
      text_ += " @ ";
      write(op.location.file);
      text_ += fmt::format(":{}", op.location.line);
    }
    for (const Graph& region : op.regions) {
      text_ += " {\n";
      write_graph(region, indent + "  ");
      text_ += indent + "}";
    }
    text_ += '\n';
  }

  template <class T>
  void attribute(std::string_view name, const T& value, const T& usual) {
    if (!name.empty() && value == usual) return;
    text_ += ' ';
    text_ += name;
    if constexpr (!std::is_same_v<T, bool>) {
      if (!name.empty()) text_ += '=';
      write(value);
    }
  }

  template <class T, class Write>
  void each(const std::vector<T>& items, Write write_item) {
    for (size_t k = 0; k < items.size(); ++k) {
      if (k > 0) text_ += ", ";
      write_item(items[k]);
    }
  }
  template <class T>
  void each(const std::vector<T>& items) {
    each(items, [&](const T& item) { write(item); });
  }

  template <class T>
  void write(const std::vector<T>& items) {
    constexpr bool kCall = std::is_same_v<T, op::NamedArgument>;
    text_ += kCall ? '(' : '[';
    each(items);
    text_ += kCall ? ')' : ']';
  }
  template <class T>
  void write(const std::optional<T>& maybe) {
    if (maybe) {
      write(*maybe);
    } else {
      text_ += '_';
    }
  }
  template <class Enum>
    requires std::is_enum_v<Enum>
  void write(Enum value) {
    text_ += op::names_of(value)[static_cast<size_t>(value)];
  }
  void write(Arith arith) { text_ += info(arith).name; }
  void write(DType dtype) { text_ += name_of(dtype); }
  void write(int value) { text_ += std::to_string(value); }
  void write(int64_t value) { text_ += std::to_string(value); }
  void write(double value) { write(Scalar::of_float(DType::F64, value)); }
  void write(const op::Tile& tile) { write(std::vector{tile.rows, tile.lanes}); }

  void write(const Expr& e) {
    for (const Var& var : e.vars()) {
      if (var.kind != VarKind::Size) continue;
      ensure(sizes_.emplace(var.id, var).first->second == var, "a size has two different ranges");
    }
    text_ += to_string(e);
  }

  void write(const Scalar& value) {
    const auto bits = std::bit_cast<uint64_t>(value.as_float());
    const bool plain_nan = bits == std::bit_cast<uint64_t>(std::numeric_limits<double>::quiet_NaN());
    text_ += std::isnan(value.as_float()) && !plain_nan ? fmt::format("nan_{:x}", bits) : to_string(value);
  }

  // The text stays printable ASCII, and on one line, whatever the string holds.
  void write(const std::string& string) {
    text_ += '"';
    for (const char c : string) {
      const auto byte = static_cast<unsigned char>(c);
      if (c == '"' || c == '\\') text_ += '\\';
      if (byte >= ' ' && byte <= '~') {
        text_ += c;
      } else {
        text_ += fmt::format("\\x{:02x}", byte);
      }
    }
    text_ += '"';
  }

  void write(const Fault& fault) {
    write(fault.kind);
    text_ += ':';
    write(fault.message);
  }

  void write(const op::NamedArgument& named) {
    if (is_word(named.name)) {
      text_ += named.name;
    } else {
      write(named.name);
    }
    text_ += '=';
    write(named.argument);
  }

  void write(const op::Argument& argument) {
    std::visit(
        Overloaded{[&](std::monostate) { text_ += "none"; }, [&](bool flag) { text_ += flag ? "true" : "false"; },
                   [&](op::Argument::Operand operand) { text_ += fmt::format("${}", operand.position); },
                   [&](op::Argument::Region region) { text_ += fmt::format("^{}", region.position); },
                   [&](op::Argument::Complex number) {
                     text_ += "complex";
                     write(std::vector{number.real, number.imag});
                   },
                   [&](const Expr& size) {
                     text_ += '(';
                     write(size);
                     text_ += ')';
                   },
                   [&](const auto& other) { this->write(other); }},
        argument.value);
  }

  bool with_locations_;
  std::string text_;
  std::map<int, Var> sizes_;
};

}  // namespace

std::string to_string(const Type& type) {
  Printer printer(false);
  printer.write(type);
  return printer.body();
}

std::string to_string(const Graph& graph, bool with_locations) {
  Printer printer(with_locations);
  printer.write_graph(graph, "");
  return printer.finish();
}

}  // namespace spotweld
