#include "generator.h"

#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <chrono>

#include "loaded.h"
#include "loaded_arguments.h"
#include "loaded_results.h"
#include "weld/generation/generator.h"

namespace spotweld::python {
namespace {

// Reads a Prompt of spotweld/_runtime/generating.py. `borrowed` holds its features.
weld::Prompt read_prompt(const weld::TextModel& model, nb::handle record, Borrowed& borrowed) {
  const auto table = [&](const char* name) { return nb::cast<weld::Table>(record.attr(name)); };
  weld::Prompt prompt{table("tokens"), table("mask"), table("positions"), table("source_tokens"), table("source_mask")};
  if (const nb::object features = record.attr("features"); !features.is_none() && model.encoder() != nullptr) {
    prompt.features = borrowed.read_argument(features, model.encoder()->argument(0), false);
  }
  return prompt;
}

// Looking for Ctrl-C takes the GIL, for which a busy Python thread makes it wait longer than a token takes.
weld::Caller patient_caller(const Framework* framework) {
  using Clock = std::chrono::steady_clock;
  static constexpr std::chrono::milliseconds kInterval(100);
  weld::Caller caller = caller_in(framework);
  caller.check_interrupt = [check = caller.check_interrupt, due = Clock::now() + kInterval]() mutable {
    if (Clock::now() < due) return;
    check();
    due = Clock::now() + kInterval;
  };
  return caller;
}

template <class Argument>
std::function<bool(const Argument&)> calling(nb::handle callback) {
  if (callback.is_none()) return {};
  return [callback](const Argument& argument) {
    const nb::gil_scoped_acquire locked;
    callback(argument);
    return true;
  };
}

nb::tuple generate_tokens(weld::Generator& generator, nb::handle record, const std::string& overrides,
                          nb::handle on_prompt, nb::handle on_tokens, const Framework* framework, int threads) {
  Borrowed borrowed;
  const weld::Prompt prompt = read_prompt(generator.model(), record, borrowed);
  const weld::Settings settings = generator.model().description().settings(overrides);
  weld::Listener listener{.on_tokens = calling<weld::Tokens>(on_tokens)};
  if (!on_prompt.is_none()) listener.on_prompt = calling<weld::Table>(on_prompt);
  weld::Caller caller = patient_caller(framework);
  if (threads > 0) caller.threads = threads;
  weld::Generated generated;
  {
    const nb::gil_scoped_release unlocked;
    generated = generator.generate(prompt, settings, listener, caller);
  }
  return nb::make_tuple(generated.sequences, generated.prompt_length, generated.reused,
                        generated.stop == weld::Stop::Capacity);
}

nb::object compute_logits(weld::Generator& generator, nb::handle record, int64_t count, const Framework* framework,
                          bool as_torch) {
  Borrowed borrowed;
  const weld::Prompt prompt = read_prompt(generator.model(), record, borrowed);
  const weld::Caller caller = patient_caller(framework);
  weld::Tensor logits;
  {
    const nb::gil_scoped_release unlocked;
    logits = generator.logits(prompt, count, caller);
  }
  return to_object(logits, as_torch);
}

}  // namespace

void bind_generator(nb::module_& module) {
  using weld::Generator;
  nb::class_<Generator>(module, "Generator")
      .def("__init__", [](Generator* self, const SharedModule& shared) { new (self) Generator(shared.module); })
      .def_prop_ro("capacity", [](const Generator& self) { return self.model().capacity(); })
      .def("generate", generate_tokens, nb::arg("prompt"), nb::arg("settings"), nb::arg("on_prompt").none(),
           nb::arg("on_tokens").none(), nb::arg("framework").none(), nb::arg("threads"))
      .def("logits", compute_logits, nb::arg("prompt"), nb::arg("count"), nb::arg("framework").none(),
           nb::arg("as_torch"))
      .def("reset", &Generator::reset, nb::call_guard<nb::gil_scoped_release>());
}

}  // namespace spotweld::python
