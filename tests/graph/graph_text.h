// Graphs as text, in tests.
#pragma once

#include <gmock/gmock.h>

#include <string>
#include <string_view>

#include "graph/text.h"
#include "graph/verify.h"

namespace spotweld {

// The text of a valid graph, with its values numbered in order.
inline std::string checked_text(const Graph& graph) {
  verify(graph);
  return to_string(graph);
}
inline std::string canonical(std::string_view text) { return checked_text(parse_graph(text)); }

// Matches a callable that throws an Error of this kind whose message holds `part`.
inline auto fails_with(ErrorKind kind, const std::string& part) {
  return testing::Throws<Error>(
      testing::AllOf(testing::Property(&Error::kind, kind), testing::Property(&Error::what, testing::HasSubstr(part))));
}

}  // namespace spotweld
