// Builds a visitor for std::visit from one lambda for each alternative.
#pragma once

namespace spotweld {

template <class... Cases>
struct Overloaded : Cases... {
  using Cases::operator()...;
};
template <class... Cases>
Overloaded(Cases...) -> Overloaded<Cases...>;

}  // namespace spotweld
