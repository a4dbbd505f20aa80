// The shape of a nest of Python containers: checks and flattens arguments, and builds results.
#pragma once

#include <nanobind/nanobind.h>

#include <cstdint>
#include <vector>

namespace spotweld::python {

namespace nb = nanobind;

// A function, and what it must return.
struct Probe {
  nb::object function;
  nb::object expected;
};
std::vector<Probe> to_probes(nb::handle pairs);
std::vector<nb::object> to_objects(nb::handle items);

// Equal and of the same types, down to the items of tuples. The two zeros differ, and NaN is itself.
bool is_same_constant(nb::handle a, nb::handle b);

// Takes over the new reference that a function of Python's C API returned, or throws its exception.
nb::object checked(PyObject* result);

class Tree {
 public:
  // From a Tree of spotweld/_calling/trees.py, which documents the fields.
  explicit Tree(nb::handle tree);

  // Appends the leaves of `object`, or returns false if it is nested otherwise or one of its constants differs.
  bool flatten(nb::handle object, std::vector<nb::object>& leaves) const;
  // Takes the leaves from position `next` of a list.
  nb::object build(nb::handle leaves, Py_ssize_t& next) const;
  int traverse(visitproc visit, void* arg) const;

 private:
  enum class Kind : uint8_t { Tensor, Number, Constant, Tuple, List, Dict, Other };

  bool has_type(nb::handle object) const;
  bool flatten_items(nb::handle items, std::vector<nb::object>& leaves) const;
  bool flatten_dict(nb::handle dict, std::vector<nb::object>& leaves) const;

  Kind kind_;
  bool ordered_;
  bool by_identity_;
  nb::object value_, split_, make_;
  std::vector<nb::object> types_, keys_;
  std::vector<Probe> probes_;
  std::vector<Tree> children_;
};

}  // namespace spotweld::python
