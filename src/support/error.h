// The errors that Spotweld raises. A user's mistake and a broken invariant are different kinds.
#pragma once

#include <fmt/core.h>

#include <cstdint>
#include <stdexcept>
#include <string>
#include <utility>

namespace spotweld {

enum class ErrorKind : uint8_t {
  Unsupported,  // Spotweld lacks this operator, dtype or case; eager can run it.
  Index,        // Eager raises IndexError.
  Value,        // Eager raises ValueError, or an argument given to Spotweld itself is wrong.
  Runtime,      // Eager raises RuntimeError.
  Internal,     // A bug in Spotweld.
  Guard,        // The arguments are not of the kind that the program was compiled for.
  LinAlg,       // Eager raises torch.linalg.LinAlgError, which is a RuntimeError.
};

class Error : public std::runtime_error {
 public:
  Error(ErrorKind kind, const std::string& message) : std::runtime_error(message), kind_(kind) {}
  ErrorKind kind() const { return kind_; }

 private:
  ErrorKind kind_;
};

// An error that a kernel can report while it runs.
struct Fault {
  ErrorKind kind = ErrorKind::Runtime;
  std::string message;
  bool operator==(const Fault&) const = default;
};

template <class... Args>
[[noreturn]] void fail(ErrorKind kind, fmt::format_string<Args...> format, Args&&... args) {
  throw Error(kind, fmt::vformat(format, fmt::make_format_args(args...)));
}

[[noreturn]] void broken_invariant(const char* what);

// States an invariant. It throws and never aborts, so the host process survives a compiler bug.
inline void ensure(bool condition, const char* what) {
  if (!condition) broken_invariant(what);
}

}  // namespace spotweld
