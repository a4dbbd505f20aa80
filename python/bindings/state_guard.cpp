#include "state_guard.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <span>

namespace spotweld::python {
namespace {

// In links. Running a model evicts the Python objects from the caches, and this many misses can be in flight at once.
constexpr size_t kPrefetchDistance = 16;

// A number that no other dict has had, and that each change replaces. Python keeps it so until 3.11; later it is 0.
uint64_t version_of([[maybe_unused]] PyObject* dict) {
#if PY_VERSION_HEX < 0x030C0000
  return reinterpret_cast<PyDictObject*>(dict)->ma_version_tag;
#else
  return 0;
#endif
}

// A tensor's first field points to what PyTorch knows of it. For any other object this is a harmless guess.
void prefetch_contents(nb::handle object) {
  if (!object.is_valid() || Py_TYPE(object.ptr())->tp_basicsize < Py_ssize_t{sizeof(PyObject) + sizeof(void*)}) return;
  const char* contents = nullptr;
  std::memcpy(static_cast<void*>(&contents), object.ptr() + 1, sizeof(contents));
  for (const uintptr_t offset : {0, 64, 128, 176})
    __builtin_prefetch(std::bit_cast<const void*>(std::bit_cast<uintptr_t>(contents) + offset));
}

template <class Enum>
Enum enum_field(nb::handle object, const char* name) {
  return static_cast<Enum>(nb::cast<int>(object.attr(name)));
}

// As a dict compares keys. The hashes come first, since two tensors do not compare to a bool.
bool is_same_key(PyObject* a, PyObject* b) { return nb::hash(a) == nb::hash(b) && is_same_constant(a, b); }

// Every way to a node must lead to one object.
bool reach(nb::object& known, PyObject* object) {
  if (!known.is_valid()) known = nb::borrow(object);
  return known.ptr() == object;
}

// Takes over a new reference. An object that lacks what was asked for gives a null one.
nb::object or_absent(PyObject* result) {
  if (result == nullptr) {
    if (PyErr_ExceptionMatches(PyExc_Exception) == 0) throw nb::python_error();
    PyErr_Clear();
  }
  return nb::steal(result);
}

}  // namespace

StateGuard::StateGuard(nb::handle nodes, nb::handle names, size_t leaves) : names_(nb::borrow(names)), leaves_(leaves) {
  for (const nb::handle node : nodes) {
    const nb::object tree = node.attr("tree");
    const nb::object root = node.attr("root");
    nodes_.push_back({.root = root.is_none() ? nb::object() : root,
                      .type = node.attr("exact_type"),
                      .input = nb::cast<int>(node.attr("input")),
                      .tree = tree.is_none() ? -1 : static_cast<int>(trees_.size()),
                      .first_leaf = nb::cast<int>(node.attr("first_leaf")),
                      .first_entry = static_cast<uint32_t>(entries_.size()),
                      .item_count = nb::cast<uint32_t>(node.attr("item_count")),
                      .first_link = static_cast<uint32_t>(links_.size()),
                      .items = enum_field<Items>(node, "items"),
                      .is_distinct = nb::cast<bool>(node.attr("is_distinct"))});
    if (!tree.is_none()) trees_.emplace_back(tree);
    Node& added = nodes_.back();
    for (const nb::handle entry : node.attr("entries")) {
      const auto check = enum_field<Check>(entry, "check");
      const nb::object value = entry.attr("value");
      const int child = check == Check::Node ? nb::cast<int>(value) : -1;
      entries_.push_back({entry.attr("key"), value, child, enum_field<Access>(entry, "access"), check});
      if (added.entry_count < added.item_count && (check == Check::Node || check == Check::Empty)) {
        links_.push_back({nullptr, child, added.entry_count});
        ++added.link_count;
      }
      ++added.entry_count;
    }
  }
  addresses_.resize(nodes_.size());
}

nb::object StateGuard::fetch(PyObject* owner, const Entry& entry) {
  switch (entry.access) {
    // Past any __getattribute__, __getitem__ or __missing__, as when the state was recorded.
    case Access::Attribute: return or_absent(PyObject_GenericGetAttr(owner, entry.key.ptr()));
    case Access::Item: return nb::borrow(PyDict_GetItem(owner, entry.key.ptr()));
    case Access::Dict: return or_absent(PyObject_GenericGetDict(owner, nullptr));
    case Access::Call: return or_absent(PyObject_CallFunctionObjArgs(entry.key.ptr(), owner, nullptr));
    case Access::Root:
    case Access::Input: break;
  }
  return {};
}

bool StateGuard::accepts(const Entry& entry, PyObject* value, Reached& reached) {
  if (value == nullptr) return entry.check == Check::Absent;
  switch (entry.check) {
    case Check::Any: return true;
    case Check::Absent: return false;
    case Check::Identical: return value == entry.value.ptr();
    case Check::Equal: return value == entry.value.ptr() || is_same_constant(nb::borrow(value), entry.value);
    case Check::Empty: return nb::handle(value).type().is(entry.value) && PyDict_Size(value) == 0;
    case Check::Node: break;
  }
  return reach(reached[entry.node], value);
}

std::optional<int> StateGuard::check_by_key(const Node& node, PyObject* owner, uint32_t first, uint32_t end,
                                            Reached& reached) const {
  for (uint32_t i = first; i < end; ++i) {
    const Entry& entry = entries_[node.first_entry + i];
    if (entry.check != Check::Any && !accepts(entry, fetch(owner, entry).ptr(), reached)) return i;
  }
  return std::nullopt;
}

std::optional<int> StateGuard::check_sequence(const Node& node, PyObject* sequence, Reached& reached) const {
  const bool is_list = PyList_Check(sequence);
  const nb::object items =
      is_list || PyTuple_Check(sequence) ? nb::borrow(sequence) : checked(PySequence_Tuple(sequence));
  const auto size = [&] { return is_list ? PyList_Size(sequence) : PyTuple_Size(items.ptr()); };
  for (uint32_t i = 0; i < node.item_count && size() == node.item_count; ++i) {
    PyObject* item = is_list ? PyList_GetItem(sequence, i) : PyTuple_GetItem(items.ptr(), i);
    if (!accepts(entries_[node.first_entry + i], item, reached)) return i;
  }
  return size() == node.item_count ? std::nullopt : std::optional(-1);
}

std::optional<int> StateGuard::check_mapping(const Node& node, PyObject* dict, Reached& reached) const {
  if (PyDict_Size(dict) != node.item_count) return -1;
  Py_ssize_t position = 0;
  for (uint32_t i = 0; i < node.item_count; ++i) {
    const Entry& entry = entries_[node.first_entry + i];
    PyObject* key = nullptr;
    PyObject* value = nullptr;
    if (PyDict_Next(dict, &position, &key, &value) == 0) return -1;
    if (key != entry.key.ptr()) {  // Comparing may run Python, which may free the value.
      if (!is_same_key(nb::borrow(key).ptr(), entry.key.ptr())) return -1;
      value = PyDict_GetItem(dict, entry.key.ptr());
    }
    if (!accepts(entry, value, reached)) return i;
  }
  return std::nullopt;
}

std::optional<int> StateGuard::check_namespace(const Node& node, PyObject* dict, Reached& reached) const {
  const std::span items = std::span(entries_).subspan(node.first_entry, node.item_count);
  Py_ssize_t position = 0;
  PyObject* key = nullptr;
  PyObject* value = nullptr;
  uint32_t matched = 0;
  for (; matched < items.size() && PyDict_Next(dict, &position, &key, &value) != 0; ++matched) {
    if (key != items[matched].key.ptr()) break;
    if (!accepts(items[matched], value, reached)) return matched;
  }
  if (matched == items.size() && PyDict_Size(dict) == std::ssize(items)) return std::nullopt;

  // Its keys have changed, which matters only for those that the code names.
  if (const auto entry = check_by_key(node, dict, matched, node.item_count, reached)) return entry;
  for (const nb::handle name : checked(PyDict_Keys(dict))) {
    const auto is_its_entry = [&](const Entry& entry) { return is_same_key(name.ptr(), entry.key.ptr()); };
    if (PySet_Contains(names_.ptr(), name.ptr()) != 0 && std::ranges::none_of(items, is_its_entry)) return -1;
  }
  return std::nullopt;
}

std::optional<int> StateGuard::check_items(const Node& node, PyObject* object, Reached& reached) const {
  switch (node.items) {
    case Items::None: break;
    case Items::Sequence: return check_sequence(node, object, reached);
    case Items::Mapping: return check_mapping(node, object, reached);
    case Items::Namespace: return check_namespace(node, object, reached);
    case Items::Listed: return check_by_key(node, object, 0, node.item_count, reached);
  }
  return std::nullopt;
}

std::optional<int> StateGuard::check_links(const Node& node, Reached& reached) const {
  for (size_t i = node.first_link; i < node.first_link + node.link_count; ++i) {
    if (i + kPrefetchDistance < links_.size()) __builtin_prefetch(links_[i + kPrefetchDistance].object);
    const Link& link = links_[i];
    if (link.node < 0 ? PyDict_Size(link.object) != 0 : !reach(reached[link.node], link.object)) return link.entry;
  }
  return std::nullopt;
}

void StateGuard::remember_links(const Node& node, PyObject* dict, uint64_t version, const Reached& reached) const {
  const std::span links = std::span(links_).subspan(node.first_link, node.link_count);
  std::vector<PyObject*> objects;  // A lookup may run Python, and with it another thread's check.
  for (const Link& link : links) {
    const Entry& entry = entries_[node.first_entry + link.entry];
    objects.push_back(link.node < 0 ? PyDict_GetItem(dict, entry.key.ptr()) : reached[link.node].ptr());
  }
  if (version_of(dict) != version) return;
  for (size_t i = 0; i < links.size(); ++i) links[i].object = objects[i];
  node.version = version;
}

std::optional<int> StateGuard::check_entries(const Node& node, PyObject* object, Reached& reached) const {
  const bool is_dict = node.items != Items::None && node.items != Items::Sequence;
  const uint64_t version = is_dict ? version_of(object) : 0;
  const bool is_unchanged = version != 0 && version == node.version;
  if (const auto entry = is_unchanged ? check_links(node, reached) : check_items(node, object, reached)) return entry;
  if (version != 0 && !is_unchanged) remember_links(node, object, version, reached);
  return check_by_key(node, object, node.item_count, node.entry_count, reached);
}

// Code can tell two objects from one, by `is` or by writing to one of them.
std::optional<StateGuard::Difference> StateGuard::check_distinct(const Reached& reached) const {
  const auto address = [](const nb::object& object) -> const void* { return object.ptr(); };
  if (std::ranges::equal(reached, addresses_, {}, address)) return std::nullopt;
  std::vector<std::pair<uintptr_t, int>> sorted;
  for (int i = 0; i < std::ssize(nodes_); ++i) {
    if (nodes_[i].is_distinct) sorted.emplace_back(std::bit_cast<uintptr_t>(reached[i].ptr()), i);
  }
  std::ranges::sort(sorted);
  const auto twice = std::ranges::adjacent_find(sorted, {}, &std::pair<uintptr_t, int>::first);
  if (twice != sorted.end()) return Difference{std::next(twice)->second};
  std::ranges::transform(reached, addresses_.begin(), address);
  return std::nullopt;
}

std::optional<StateGuard::Difference> StateGuard::check(std::vector<nb::object>& inputs) const {
  const size_t first_leaf = inputs.size();
  Reached reached(nodes_.size());
  for (size_t i = 0; i < nodes_.size(); ++i) {
    if (nodes_[i].root.is_valid()) reached[i] = nodes_[i].root;
    if (nodes_[i].input >= 0) reached[i] = inputs.at(nodes_[i].input);
  }
  inputs.resize(first_leaf + leaves_);
  std::vector<nb::object> leaves;
  for (int i = 0; i < std::ssize(nodes_); ++i) {
    const Node& node = nodes_[i];
    const nb::handle object = reached[i];
    if (i + kPrefetchDistance < nodes_.size()) __builtin_prefetch(addresses_[i + kPrefetchDistance]);
    if (const size_t soon = i + kPrefetchDistance / 2; soon < nodes_.size() && nodes_[soon].tree >= 0)
      prefetch_contents(reached[soon]);
    if (!node.type.is_none() && !object.type().is(node.type)) return Difference{i};
    if (node.tree >= 0) {
      leaves.clear();
      if (!trees_[node.tree].flatten(object, leaves)) return Difference{i};
      if (node.first_leaf >= 0) std::ranges::move(leaves, &inputs[first_leaf + node.first_leaf]);
    }
    if (const auto entry = check_entries(node, object.ptr(), reached)) return Difference{i, *entry};
  }
  return check_distinct(reached);
}

int StateGuard::traverse(visitproc visit, void* arg) const {
  for (const Node& node : nodes_) {
    Py_VISIT(node.root.ptr());
    Py_VISIT(node.type.ptr());
  }
  for (const Entry& entry : entries_) {
    Py_VISIT(entry.key.ptr());
    Py_VISIT(entry.value.ptr());
  }
  for (const Tree& tree : trees_) {
    if (const int status = tree.traverse(visit, arg)) return status;
  }
  return 0;
}

}  // namespace spotweld::python
