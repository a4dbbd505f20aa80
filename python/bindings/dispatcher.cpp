#include "dispatcher.h"

#include <nanobind/stl/vector.h>

#include <algorithm>
#include <bit>
#include <string_view>
#include <utility>

#include "support/hash.h"

#include "runtime/overlap.h"

namespace spotweld::python {
namespace {

constexpr size_t kMaxSizedVariants = 32;  // Each new signature may be offered to all of them.

// The first word of an argument's part of a signature. A tensor's is its rank.
enum Tag : int8_t { kBool = -1, kInt = -2, kFloat = -3, kOther = -4, kWideInt = -5 };

bool append_wide_int(nb::handle object, std::vector<int64_t>& signature) {
  const auto text = nb::cast<nb::str>(object.attr("__format__")("x"));
  const std::string_view digits = text.c_str();
  signature.insert(signature.end(), {kWideInt, std::ssize(digits)});
  signature.insert(signature.end(), digits.begin(), digits.end());
  return true;
}

// Returns false for anything but a bool, a float or an int, and for an int beyond 64 bits unless its value counts.
bool append_number(nb::handle object, bool with_value, std::vector<int64_t>& signature) {
  int64_t bits = 0;
  if (PyFloat_Check(object.ptr())) {
    signature.push_back(kFloat);
    bits = std::bit_cast<int64_t>(PyFloat_AsDouble(object.ptr()));
  } else if (PyLong_Check(object.ptr())) {
    int overflow = 0;
    bits = PyLong_AsLongLongAndOverflow(object.ptr(), &overflow);
    if (overflow != 0) return with_value && append_wide_int(object, signature);
    signature.push_back(PyBool_Check(object.ptr()) ? kBool : kInt);
  } else {
    return false;
  }
  if (with_value) signature.push_back(bits);
  return true;
}

}  // namespace

size_t Dispatcher::Hash::operator()(const Signature& signature) const {
  uint64_t hash = 0;
  for (const int64_t word : signature) hash = hash_combine(hash, word);
  return hash;
}

Dispatcher::Dispatcher(std::shared_ptr<Framework> framework, nb::object specialize, std::vector<uint8_t> traits,
                       size_t capacity)
    : framework_(std::move(framework)),
      specialize_(std::move(specialize)),
      traits_(std::move(traits)),
      capacity_(capacity) {}

Dispatcher::Signature Dispatcher::read(const nb::args& objects, std::vector<Argument>& arguments, bool sizes) const {
  if (objects.size() != traits_.size()) {
    fail(ErrorKind::Value, "the graph takes {} arguments, but {} were given", traits_.size(), objects.size());
  }
  arguments.resize(objects.size());
  Signature signature;
  if (!entries_.empty()) signature.reserve(entries_.front().signature.size());
  std::vector<int64_t> spill;
  for (size_t i = 0; i < arguments.size(); ++i) {
    const nb::handle object = objects[i];
    const uint8_t traits = traits_[i];
    const bool by_value = (traits & kValue) != 0 || (sizes && (traits & kSize) != 0);
    arguments[i] = {object};
    if ((traits & kIdentify) == 0 && framework_->is_tensor(object)) {
      const TensorView view = framework_->read(object, spill);
      arguments[i] = {object, view.data, view.extent_bytes()};
      if (view.data == nullptr && arguments[i].bytes > 0) {
        fail(ErrorKind::Runtime, "argument {} has elements, but no memory is allocated for them", i);
      }
      signature.push_back(std::ssize(view.shape));
      signature.push_back(view.kind);
      for (size_t d = 0; sizes && d < view.shape.size(); ++d) {
        signature.push_back(view.shape[d]);
        signature.push_back(view.strides[d]);
      }
      if ((traits & kOffset) != 0) signature.push_back(nb::cast<int64_t>(object.attr("storage_offset")()));
      if (by_value) append_number(object.attr("item")(), true, signature);
    } else if ((traits & kIdentify) != 0 || !append_number(object, by_value, signature)) {
      signature.push_back(kOther);
      if (object.is_none()) {
        signature.push_back(-1);
        continue;
      }
      const nb::object words = framework_->identify(object);
      signature.push_back(static_cast<int64_t>(nb::len(words)));
      for (const nb::handle word : words) signature.push_back(nb::cast<int64_t>(word));
    }
  }
  return signature;
}

void Dispatcher::check_overlap(const std::vector<Argument>& arguments) const {
  if (std::ranges::none_of(traits_, [](uint8_t traits) { return (traits & kWritten) != 0; })) return;
  std::vector<runtime::MemoryUse> uses;
  uses.reserve(arguments.size());
  for (const Argument& argument : arguments)
    uses.push_back({argument.data, argument.bytes, (traits_[uses.size()] & kWritten) != 0});
  if (const auto overlap = runtime::find_overlap(uses)) throw Overlap(overlap->written, overlap->other);
}

const Dispatcher::Entry* Dispatcher::find(const Signature& signature) {
  if (entries_.empty() || entries_.front().signature != signature) {
    const auto found = index_.find(signature);
    if (found == index_.end()) return nullptr;
    entries_.splice(entries_.begin(), entries_, found->second);
  }
  return &entries_.front();
}

const Dispatcher::Entry* Dispatcher::find_sized(Signature signature, const nb::args& objects,
                                                std::vector<Argument>& arguments) {
  if (sized_.empty()) return nullptr;
  const Signature kinds = read(objects, arguments, false);
  for (size_t k = 0; k < sized_.size(); ++k) {
    Entry entry = sized_[k];  // A copy, since reading a tensor may run Python, and other threads with it.
    if (entry.signature != kinds || !entry.variant->accepts(arguments)) continue;
    entry.signature = std::move(signature);
    return &add(std::move(entry));
  }
  return nullptr;
}

const Dispatcher::Entry& Dispatcher::add(Entry entry) {
  const Signature signature = entry.signature;
  if (entries_.size() >= capacity_) {
    std::list<Entry> dropped;  // Destroying it runs Python, so the lists must be whole by then.
    index_.erase(entries_.back().signature);
    dropped.splice(dropped.begin(), entries_, std::prev(entries_.end()));
  }
  if (!index_.contains(signature)) index_.emplace(signature, entries_.insert(entries_.begin(), std::move(entry)));
  return *find(signature);
}

// Null also for arguments that cannot be read or that overlap. Admitting them then raises the error.
const Dispatcher::Entry* Dispatcher::find_quietly(const nb::args& objects, std::vector<Argument>& arguments) {
  try {
    Signature signature = read(objects, arguments);
    check_overlap(arguments);
    const Entry* known = find(signature);
    return known != nullptr ? known : find_sized(std::move(signature), objects, arguments);
  } catch (const nb::python_error& error) {
    if (!error.matches(PyExc_Exception)) throw;
    return nullptr;
  } catch (const std::runtime_error&) {
    return nullptr;
  }
}

// It has no signature yet. New traits change every signature, so they empty the cache.
Dispatcher::Entry Dispatcher::entry_for(const nb::object& answer) {
  Entry entry{.callable = answer[0]};
  if (nb::isinstance<Variant>(entry.callable)) entry.variant = nb::cast<const Variant*>(entry.callable);
  if (auto traits = nb::cast<std::vector<uint8_t>>(answer[1]); traits != traits_) {
    ensure(traits.size() == traits_.size(), "the number of a graph's arguments changed");
    std::ranges::copy(traits, traits_.begin());
    const auto dropped = std::pair(std::exchange(entries_, {}), std::exchange(sized_, {}));
    index_.clear();
  }
  return entry;
}

const Dispatcher::Entry& Dispatcher::find_or_specialize(const nb::args& objects, std::vector<Argument>& arguments) {
  Signature signature = read(objects, arguments);
  check_overlap(arguments);
  if (const Entry* known = find(signature)) return *known;
  if (const Entry* sized = find_sized(std::move(signature), objects, arguments)) return *sized;

  // Python code runs here, and other threads with it, so no iterator is held across it.
  Entry entry = entry_for(specialize_(*objects));
  if (entry.variant != nullptr && !entry.variant->accepts(arguments)) {
    entry = entry_for(specialize_(*objects, nb::arg("symbolic") = false));
  }
  entry.signature = read(objects, arguments);
  if (entry.variant != nullptr) {
    entry.variant->check(arguments);
    if (entry.variant->is_sized()) {
      sized_.push_front({read(objects, arguments, false), entry.callable, entry.variant});
      if (sized_.size() > kMaxSizedVariants) {
        const Entry dropped = std::move(sized_.back());
        sized_.pop_back();
      }
    }
  }
  return add(std::move(entry));
}

nb::object Dispatcher::run(const Entry& entry, const nb::args& objects, const std::vector<Argument>& arguments) {
  const nb::object callable = entry.callable;  // Keeps the variant alive, should another thread evict it.
  if (entry.variant == nullptr) return callable(*objects);
  const nb::handle watch = entry.variant->watch();
  return watch ? watch(callable, *objects) : entry.variant->run(arguments);
}

nb::object Dispatcher::call(const nb::args& objects) {
  std::vector<Argument> arguments;
  return run(find_or_specialize(objects, arguments), objects, arguments);
}

nb::object Dispatcher::call_consuming(nb::list list) {
  auto objects = nb::steal<nb::args>(PyList_AsTuple(list.ptr()));
  if (!objects.is_valid()) throw nb::python_error();
  list.clear();
  std::vector<Argument> arguments;
  const Entry& entry = find_or_specialize(objects, arguments);
  if (entry.variant == nullptr || entry.variant->watch()) return run(entry, objects, arguments);
  const nb::object alive = entry.callable;
  return entry.variant->run(arguments, std::move(objects));
}

void Dispatcher::admit(const nb::args& objects) {
  std::vector<Argument> arguments;
  find_or_specialize(objects, arguments);
}

bool Dispatcher::knows(const nb::args& objects) {
  std::vector<Argument> arguments;
  return find_quietly(objects, arguments) != nullptr;
}

nb::object Dispatcher::call_if_known(const nb::args& objects) {
  std::vector<Argument> arguments;
  const Entry* entry = find_quietly(objects, arguments);
  return entry != nullptr ? run(*entry, objects, arguments) : nb::object();
}

}  // namespace spotweld::python
