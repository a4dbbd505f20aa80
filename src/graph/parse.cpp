#include <algorithm>
#include <map>
#include <unordered_map>
#include <utility>

#include "graph/attributes.h"
#include "graph/text.h"
#include "index/parse.h"
#include "support/scanner.h"

namespace spotweld {
namespace {

template <size_t... Index>
op::Kind kind_at(size_t index, std::index_sequence<Index...> /*all*/) {
  op::Kind kind;
  ((index == Index ? void(kind.emplace<Index>()) : void()), ...);
  return kind;
}

class Parser {
 public:
  explicit Parser(std::string_view text) : later_(text) {}

  int line() const { return line_; }

  Graph read_all() {
    for (advance(); in_.accept_word("size"); advance()) read_size();
    Graph graph = read_graph(0);
    if (next_line()) in_.expected("nothing after 'return'");
    return graph;
  }

 private:
  // A graph and the names of its values so far.
  struct Scope {
    Graph graph;
    std::unordered_map<std::string_view, Value> names;

    void bind(std::string_view name, Value value) {
      if (!names.emplace(name, value).second) Scanner::malformed("a new name", name);
    }
  };

  bool at_line_end() { return in_.rest().empty() || in_.at("#"); }

  // Moves past empty lines and comments, once the current line is used up. False at the end of the text.
  bool next_line() {
    if (!at_line_end()) in_.expected("the end of the line");
    while (!later_.empty()) {
      const std::string_view line = later_.substr(0, later_.find('\n'));
      later_.remove_prefix(std::min(line.size() + 1, later_.size()));
      in_ = Scanner(line);
      ++line_;
      if (!at_line_end()) return true;
    }
    return false;
  }

  void advance() {
    if (!next_line()) fail(ErrorKind::Value, "the text ends before the graph does");
  }

  static void check_depth(int depth) {
    if (depth > kMaxNesting) fail(ErrorKind::Value, "nesting is limited to {} levels", kMaxNesting);
  }

  void read_size() {
    const std::string_view name = in_.word();
    if (!name.starts_with('s')) Scanner::malformed("a size such as s0", name);
    const int id = Scanner::convert<int>(name.substr(1));
    if (!in_.accept_word("in")) in_.expected("'in'");
    const auto [lo, hi] = read_pair<int64_t>();
    if (id < 0 || lo > hi) fail(ErrorKind::Value, "the size {} has no possible value", name);
    const int64_t example = in_.accept_word("like") ? in_.number<int64_t>() : 0;
    if (!sizes_.emplace(id, Expr(Var{VarKind::Size, id, {lo, hi}, example})).second)
      Scanner::malformed("a new size", name);
  }

  Graph read_graph(int depth) {
    check_depth(depth);
    Scope scope;
    for (; !in_.accept_word("return"); advance()) {
      domain_.clear();
      if (in_.accept_word("input")) {
        read_input(scope);
      } else {
        read_op(scope, depth);
      }
    }
    scope.graph.set_outputs(read_values(scope));
    return std::move(scope.graph);
  }

  void read_input(Scope& scope) {
    auto [name, type] = read_definition();
    Input input;
    attribute("name", input.name);
    attribute("constant", input.constant);
    attribute("bits", input.bits);
    scope.bind(name, scope.graph.add_input(std::move(input), std::move(type)));
  }

  void read_op(Scope& scope, int depth) {
    std::vector<std::string_view> names;
    std::vector<Type> types;
    if (in_.at("%")) {
      do {
        auto [name, type] = read_definition();
        names.push_back(name);
        types.push_back(std::move(type));
      } while (in_.accept(","));
      in_.expect("=");
    }
    op::Kind kind = read_kind();
    std::vector<Value> operands = read_values(scope);
    if (std::holds_alternative<op::Scatter>(kind) && operands.size() > 1) {
      domain_ = scope.graph.type(operands[1]).shape;
    } else if (!types.empty()) {
      domain_ = types[0].shape;
    }
    read_attributes(kind, types);
    Location location;
    if (in_.accept("@")) {
      read(location.file);
      in_.expect(":");
      read(location.line);
    }
    std::vector<Graph> regions;
    while (in_.accept("{")) {
      advance();
      regions.push_back(read_graph(depth + 1));
      advance();
      in_.expect("}");
    }
    const Op& op = scope.graph.add_op(std::move(kind), std::move(operands), std::move(types), std::move(location),
                                      std::move(regions));
    for (size_t k = 0; k < names.size(); ++k) scope.bind(names[k], op.results[k]);
  }

  op::Kind read_kind() {
    const std::string_view name = in_.word();
    if (const std::optional<Arith> arith = parse_arith(name)) return op::Elementwise{*arith};
    const auto* found = std::ranges::find(op::kKindNames, name);
    if (found == op::kKindNames.end()) Scanner::malformed("an op", name);
    return kind_at(found - op::kKindNames.begin(), std::make_index_sequence<op::kKindNames.size()>());
  }

  void read_attributes(op::Kind& kind, const std::vector<Type>& types) {
    scalar_dtypes_.clear();
    for (size_t k = types.size(); k-- > 0;) scalar_dtypes_.push_back(types[k].dtype);
    std::visit(
        [&]<class K>(K& attributes) {
          if constexpr (!std::is_same_v<K, op::Elementwise>) attributes = op::defaults<K>(types.size());
          op::for_each_attribute([&](std::string_view name, auto& field) { this->attribute(name, field); }, attributes);
        },
        kind);
  }

  std::vector<Value> read_values(const Scope& scope) {
    std::vector<Value> values;
    if (!in_.at("%")) return values;
    do {
      in_.expect("%");
      const std::string_view name = in_.word();
      const auto found = scope.names.find(name);
      if (found == scope.names.end()) Scanner::malformed("a value that is defined above", name);
      values.push_back(found->second);
    } while (in_.accept(","));
    return values;
  }

  std::pair<std::string_view, Type> read_definition() {
    in_.expect("%");
    const std::string_view name = in_.word();
    in_.expect(":");
    Type type;
    if (in_.accept_word("number")) {
      type.form = Form::Number;
    } else if (in_.accept_word("object")) {
      type.form = Form::Object;
    }
    type.dtype = read_dtype();
    read(type.shape);
    if (type.shape.size() > kMaxRank) fail(ErrorKind::Value, "the rank is limited to {}", kMaxRank);
    if (in_.accept("{")) {
      Layout& layout = type.layout.emplace();
      if (!in_.at("}") && !in_.at(";")) read_items(layout.strides);
      if (in_.accept(";")) read(layout.offset);
      in_.expect("}");
      layout.complex = in_.accept_word("complex");
    }
    if (in_.accept_word("on")) {
      const std::string_view device = in_.word();
      if (device != "cpu" && device != "cuda") Scanner::malformed("cpu or cuda", device);
      type.device.kind = device == "cpu" ? Device::Kind::Cpu : Device::Kind::Cuda;
      in_.expect(":");
      read(type.device.index);
    }
    return {name, std::move(type)};
  }

  template <class T>
  void attribute(std::string_view name, T& value) {
    if (!name.empty() && !in_.accept_word(name)) return;
    if constexpr (std::is_same_v<T, bool>) {
      value = true;
    } else {
      if (!name.empty()) in_.expect("=");
      read(value);
    }
  }

  template <class T>
  T named(std::optional<T> (*parse)(std::string_view), std::string_view what) {
    const std::string_view name = in_.word();
    const std::optional<T> value = parse(name);
    if (!value) Scanner::malformed(what, name);
    return *value;
  }

  DType read_dtype() {
    return named<DType>([](std::string_view name) { return parse_dtype(name); }, "a dtype");
  }

  template <class T>
  std::pair<T, T> read_pair() {
    std::vector<T> pair;
    read(pair);
    if (pair.size() != 2) fail(ErrorKind::Value, "expected two numbers, but found {}", pair.size());
    return {pair[0], pair[1]};
  }

  template <class T>
  void read_items(std::vector<T>& items) {
    do {
      read(items.emplace_back());
    } while (in_.accept(","));
  }

  template <class T>
  void read(std::vector<T>& items) {
    constexpr bool kCall = std::is_same_v<T, op::NamedArgument>;
    constexpr std::string_view kClose = kCall ? ")" : "]";
    items.clear();
    in_.expect(kCall ? "(" : "[");
    if (!in_.at(kClose)) read_items(items);
    in_.expect(kClose);
  }
  template <class T>
  void read(std::optional<T>& maybe) {
    if (in_.accept_word("_")) return;
    T value{};
    read(value);
    maybe = std::move(value);
  }
  template <class Enum>
    requires std::is_enum_v<Enum>
  void read(Enum& value) {
    const auto names = op::names_of(value);
    const std::string_view name = in_.word();
    const auto found = std::ranges::find(names, name);
    if (found == names.end()) Scanner::malformed(fmt::format("a name such as '{}'", names[1]), name);
    value = static_cast<Enum>(found - names.begin());
  }
  void read(Arith& arith) { arith = named(parse_arith, "an elementwise operation"); }
  void read(int& value) { value = in_.number<int>(); }
  void read(int64_t& value) { value = in_.number<int64_t>(); }
  void read(double& value) { value = in_.scalar(DType::F64).as_float(); }
  void read(std::string& string) { string = in_.quoted(); }
  void read(op::Tile& tile) {
    const auto [rows, lanes] = read_pair<int>();
    tile = {rows, lanes};
  }

  void read(Expr& e) {
    e = parse_expr(in_, [&](VarKind kind, int id) {
      if (kind == VarKind::Dim && static_cast<size_t>(id) < domain_.size()) return Expr::counter(kind, id, domain_[id]);
      const auto size = sizes_.find(id);
      if (kind != VarKind::Size || size == sizes_.end()) {
        fail(ErrorKind::Value, "a variable is neither a declared size nor a coordinate of the op");
      }
      return size->second;
    });
  }

  void read(Scalar& value) {
    if (scalar_dtypes_.empty()) fail(ErrorKind::Value, "the op has more scalars than results");
    if (is_complex(scalar_dtypes_.back())) fail(ErrorKind::Value, "a scalar is never complex");
    value = in_.scalar(scalar_dtypes_.back());
    scalar_dtypes_.pop_back();
  }

  void read(Fault& fault) {
    read(fault.kind);
    in_.expect(":");
    read(fault.message);
  }

  void read(op::NamedArgument& named) {
    named.name = in_.at("\"") ? in_.quoted() : std::string(in_.word());
    in_.expect("=");
    read(named.argument);
  }

  void read(op::Argument& argument) {
    auto& value = argument.value;
    const std::string_view word = in_.peek_word();
    if (in_.at("[")) {
      check_depth(++list_depth_);
      std::vector<op::Argument> items;
      read(items);
      value = std::move(items);
      --list_depth_;
    } else if (in_.at("\"")) {
      value = in_.quoted();
    } else if (in_.accept("(")) {
      read(value.emplace<Expr>());
      in_.expect(")");
    } else if (in_.accept("$")) {
      value = op::Argument::Operand{in_.number<int>()};
    } else if (in_.accept("^")) {
      value = op::Argument::Region{in_.number<int>()};
    } else if (word == "true" || word == "false") {
      value = in_.word() == "true";
    } else if (in_.accept_word("complex")) {
      const auto [real, imag] = read_pair<double>();
      value = op::Argument::Complex{real, imag};
    } else if (parse_dtype(word)) {
      value = read_dtype();
    } else if (word.find_first_not_of("-0123456789") == std::string_view::npos) {
      value = in_.number<int64_t>();
    } else if (!in_.accept_word("none")) {
      value = in_.scalar(DType::F64).as_float();
    }
  }

  Scanner in_{""};  // The current line.
  std::string_view later_;
  int line_ = 0;
  std::map<int, Expr> sizes_;
  Shape domain_;                      // Whose coordinates the current op's expressions use.
  std::vector<DType> scalar_dtypes_;  // Of its scalars still to come, last first: each has a result's dtype.
  int list_depth_ = 0;
};

}  // namespace

Graph parse_graph(std::string_view text) {
  Parser parser(text);
  try {
    return parser.read_all();
  } catch (const Error& error) {
    fail(ErrorKind::Value, "line {} of the graph: {}", parser.line(), error.what());
  }
}

}  // namespace spotweld
