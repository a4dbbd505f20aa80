// The results of one recipe of prepare steps, for each set of weights that it has met. Used only under the GIL.
#pragma once

#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "framework.h"
#include "runtime/executable.h"

namespace spotweld::python {

struct Weight {
  nb::handle tensor;
  const std::byte* data = nullptr;
  int64_t bytes = 0;
};

class PreparedSets {
 public:
  // What `prepare` gave for these very weights, unless one of them has changed since; else it is called again.
  std::shared_ptr<const runtime::Prepared> find_or_prepare(std::span<const Weight> weights, const Framework& framework,
                                                           const std::function<runtime::Prepared()>& prepare);
  // Drops whatever was made from one of these tensors.
  void forget(const nb::iterable& tensors);
  int64_t bytes() const;

 private:
  struct Stamp {
    const void* data = nullptr;
    int64_t version = 0;
    uint64_t sample = 0;
    bool operator==(const Stamp&) const = default;
  };
  struct Entry {
    std::vector<const PyObject*> identities;
    std::vector<Stamp> stamps;
    std::shared_ptr<const runtime::Prepared> prepared;  // Null once a weight or its storage has died.
    std::vector<nb::object> watchers;
  };
  void drop_superseded(const Entry& newcomer);

  std::vector<std::shared_ptr<Entry>> entries_;  // Oldest first.
};

}  // namespace spotweld::python
