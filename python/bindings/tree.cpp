#include "tree.h"

#include <algorithm>
#include <bit>

namespace spotweld::python {

bool is_same_constant(nb::handle a, nb::handle b) {
  if (a.is(b)) return true;
  if (!a.type().is(b.type())) return false;
  if (PyFloat_Check(a.ptr())) {
    return std::bit_cast<uint64_t>(PyFloat_AsDouble(a.ptr())) == std::bit_cast<uint64_t>(PyFloat_AsDouble(b.ptr()));
  }
  if (!PyTuple_Check(a.ptr())) return a.equal(b);
  const Py_ssize_t size = PyTuple_Size(a.ptr());
  if (size != PyTuple_Size(b.ptr())) return false;
  for (Py_ssize_t i = 0; i < size; ++i) {
    if (!is_same_constant(PyTuple_GetItem(a.ptr(), i), PyTuple_GetItem(b.ptr(), i))) return false;
  }
  return true;
}

std::vector<nb::object> to_objects(nb::handle items) {
  std::vector<nb::object> objects;
  for (const nb::handle item : items) objects.push_back(nb::borrow(item));
  return objects;
}

std::vector<Probe> to_probes(nb::handle pairs) {
  std::vector<Probe> probes;
  for (const nb::handle pair : pairs) probes.push_back({pair[0], pair[1]});
  return probes;
}

nb::object checked(PyObject* result) {
  if (result == nullptr) throw nb::python_error();
  return nb::steal(result);
}

Tree::Tree(nb::handle tree)
    : kind_(static_cast<Kind>(nb::cast<int>(tree.attr("kind").attr("value")))),
      ordered_(nb::cast<bool>(tree.attr("ordered"))),
      by_identity_(nb::cast<bool>(tree.attr("by_identity"))),
      value_(tree.attr("value")),
      split_(tree.attr("split")),
      make_(tree.attr("make")),
      types_(to_objects(tree.attr("types"))),
      keys_(to_objects(tree.attr("keys"))),
      probes_(to_probes(tree.attr("probes"))) {
  for (const nb::handle child : tree.attr("children")) children_.emplace_back(child);
}

bool Tree::has_type(nb::handle object) const {
  return types_.empty() || std::ranges::any_of(types_, [&](nb::handle type) { return object.type().is(type); });
}

bool Tree::flatten_items(nb::handle items, std::vector<nb::object>& leaves) const {
  if (nb::len(items) != children_.size()) return false;
  for (size_t i = 0; i < children_.size(); ++i) {
    if (!children_[i].flatten(checked(PySequence_GetItem(items.ptr(), static_cast<Py_ssize_t>(i))), leaves)) {
      return false;
    }
  }
  return true;
}

bool Tree::flatten_dict(nb::handle dict, std::vector<nb::object>& leaves) const {
  if (nb::len(dict) != children_.size()) return false;
  Py_ssize_t position = 0;
  for (size_t i = 0; i < children_.size(); ++i) {
    PyObject* item = nullptr;
    if (ordered_) {
      PyObject* key = nullptr;
      if (PyDict_Next(dict.ptr(), &position, &key, &item) == 0 || !is_same_constant(nb::borrow(key), keys_[i])) {
        return false;
      }
    } else {
      item = PyDict_GetItem(dict.ptr(), keys_[i].ptr());
    }
    if (item == nullptr || !children_[i].flatten(nb::borrow(item), leaves)) return false;
  }
  return true;
}

bool Tree::flatten(nb::handle object, std::vector<nb::object>& leaves) const {
  if (!has_type(object)) return false;
  switch (kind_) {
    case Kind::Number:
      leaves.push_back(nb::borrow(object));
      return value_.is_none() || is_same_constant(object, value_);
    case Kind::Tensor:
      leaves.push_back(nb::borrow(object));
      return std::ranges::all_of(probes_,
                                 [&](const Probe& probe) { return probe.function(object).is(probe.expected); });
    case Kind::Constant: return by_identity_ ? object.is(value_) : is_same_constant(object, value_);
    case Kind::Tuple:
    case Kind::List: return flatten_items(object, leaves);
    case Kind::Dict: return flatten_dict(object, leaves);
    case Kind::Other: break;
  }
  const nb::object items = split_(object);
  return !items.is_none() && flatten_items(items, leaves);
}

nb::object Tree::build(nb::handle leaves, Py_ssize_t& next) const {
  if (kind_ == Kind::Tensor || kind_ == Kind::Number) return checked(PySequence_GetItem(leaves.ptr(), next++));
  if (kind_ == Kind::Constant) return value_;
  if (kind_ == Kind::Dict) {
    nb::dict dict;
    for (size_t i = 0; i < children_.size(); ++i) dict[keys_[i]] = children_[i].build(leaves, next);
    return dict;
  }
  nb::list items;
  for (const Tree& child : children_) items.append(child.build(leaves, next));
  if (kind_ == Kind::List) return items;
  return kind_ == Kind::Tuple ? nb::tuple(items) : make_(items);
}

int Tree::traverse(visitproc visit, void* arg) const {
  for (const nb::handle object : {value_, split_, make_}) Py_VISIT(object.ptr());
  for (const nb::object& type : types_) Py_VISIT(type.ptr());
  for (const Tree& child : children_) {
    if (const int status = child.traverse(visit, arg)) return status;
  }
  return 0;
}

}  // namespace spotweld::python
