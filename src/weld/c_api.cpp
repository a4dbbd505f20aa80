// The functions of spotweld/runtime.h. No exception leaves them.
#include <pthread.h>

#include <algorithm>

#include "runtime/threads.h"
#include "spotweld/runtime.h"
#include "support/memory.h"
#include "weld/c_functions.h"
#include "weld/catalog.h"
#include "weld/fork_gate.h"
#include "weld/generation/generator.h"
#include "weld/session.h"

using namespace spotweld;

struct SpotweldSession {
  weld::Session session;
  std::shared_ptr<std::atomic<int>> threads;    // The program's setting.
  std::shared_ptr<weld::CFunctions> functions;  // Likewise.
  bool is_own = false;
  weld::SeedSequence seeds = {};
  std::mutex generator_mutex = {};  // Whoever holds it has a ForkDelay too.
  std::optional<weld::Generator> generator = {};
};

struct SpotweldProgram {
  SpotweldProgram(const char* path, weld::Loading how)
      : own{weld::Session(std::make_shared<weld::Module>(path, how)), std::make_shared<std::atomic<int>>(), nullptr,
            true},
        catalog(*own.session.module()) {
    own.functions = std::make_shared<weld::CFunctions>(own.session.module()->contents().calls);
  }

  SpotweldSession own;
  weld::Catalog catalog;
};

namespace {

// A call from C never waits for the thread that forks, so fork() itself can wait for the call.
[[maybe_unused]] const int kGateForkHandlers =
    pthread_atfork(weld::before_fork, weld::after_fork_in_parent, weld::after_fork_in_child);

// Of a fixed size, so that reporting a lack of memory needs none.
thread_local std::array<char, 8192> last_error{};

SpotweldStatus report(SpotweldStatus status, std::string_view message) {
  last_error[message.copy(last_error.data(), last_error.size() - 1)] = 0;
  return status;
}

SpotweldStatus status_of(ErrorKind kind, SpotweldStatus otherwise) {
  switch (kind) {
    case ErrorKind::Unsupported: return SPOTWELD_UNSUPPORTED;
    case ErrorKind::Guard: return SPOTWELD_BAD_ARGUMENT;
    case ErrorKind::Internal: return SPOTWELD_INTERNAL;
    case ErrorKind::Index:
    case ErrorKind::Value:
    case ErrorKind::LinAlg:
    case ErrorKind::Runtime: break;
  }
  return otherwise;
}

template <class Work>
SpotweldStatus attempt(SpotweldStatus usual_failure, const Work& work) {
  try {
    work();
    return SPOTWELD_OK;
  } catch (const Error& error) {
    return report(status_of(error.kind(), usual_failure), error.what());
  } catch (const FileError& error) {
    return report(SPOTWELD_CANNOT_READ, error.what());
  } catch (const std::bad_alloc& error) {
    return report(SPOTWELD_OUT_OF_MEMORY, message_of(error));
  } catch (const std::exception& error) {
    return report(SPOTWELD_INTERNAL, error.what());
  }
}

void require(const void* pointer, const char* name) {
  if (pointer == nullptr) fail(ErrorKind::Guard, "'{}' is a null pointer", name);
}

SpotweldStatus load(const char* path, weld::Loading how, SpotweldProgram** program) {
  return attempt(SPOTWELD_BAD_FILE, [&] {
    require(program, "program");
    *program = nullptr;
    require(path, "path");
    *program = new SpotweldProgram(path, how);
  });
}

struct Managed {
  weld::Tensor tensor;
  DLManagedTensor dlpack{weld::to_dlpack(tensor), this,
                         [](DLManagedTensor* self) { delete static_cast<Managed*>(self->manager_ctx); }};
};

std::vector<std::string_view> names_in(const char* const* names, size_t count) {
  std::vector<std::string_view> list;
  for (size_t i = 0; names != nullptr && i < count; ++i) {
    require(names[i], "names[i]");
    list.emplace_back(names[i]);
  }
  return list;
}

// Without `names`, the inputs are the first ones in order.
void run(SpotweldSession& session, const char* entry_name, const char* const* names, std::span<const DLTensor> inputs,
         std::span<DLManagedTensor*> outputs) {
  const weld::LoadedEntry& entry = session.session.module()->entry(
      entry_name != nullptr ? std::optional<std::string_view>(entry_name) : std::nullopt);
  if (outputs.size() != entry.saved().outputs.size()) {
    fail(ErrorKind::Guard, "the program gives {} outputs, but there is room for {}", entry.saved().outputs.size(),
         outputs.size());
  }
  const std::vector<DLTensor> arguments = entry.complete(inputs, names_in(names, inputs.size()));
  weld::check_storage_offsets(entry.saved().arguments, arguments);
  const weld::Caller caller{.threads = *session.threads,
                            .draw_seed = std::cref(session.seeds),
                            .find_function = std::cref(*session.functions)};
  weld::Results results = session.session.run(entry, arguments, caller);
  std::vector<std::unique_ptr<Managed>> managed;
  for (weld::Tensor& tensor : results.tensors)
    managed.push_back(std::unique_ptr<Managed>(new Managed{std::move(tensor)}));
  for (size_t i = 0; i < outputs.size(); ++i) outputs[i] = &managed[i].release()->dlpack;
}

weld::Generator& generator_of(SpotweldSession& session) {
  const weld::ForkDelay delay;
  const std::scoped_lock lock(session.generator_mutex);
  return session.generator ? *session.generator : session.generator.emplace(session.session.module());
}

static_assert(static_cast<int>(weld::Stop::Listener) == SPOTWELD_STOP_CALLBACK);

weld::Stop generate(SpotweldSession& session, std::span<const std::string_view> names, std::span<const DLTensor> inputs,
                    const char* overrides, const std::function<int(size_t, int64_t)>& callback) try {
  weld::Generator& generator = generator_of(session);
  const weld::Settings settings = generator.model().description().settings(overrides != nullptr ? overrides : "");
  std::vector<bool> has_ended;
  const auto on_tokens = [&](const weld::Tokens& tokens) {
    has_ended.resize(tokens.size());
    for (size_t row = 0; row < tokens.size(); ++row) {
      if (has_ended[row]) continue;
      if (callback(row, tokens[row]) != 0) return false;
      has_ended[row] = std::ranges::count(settings.eos_token_id, tokens[row]) > 0;
    }
    return true;
  };
  const weld::Caller caller{.threads = *session.threads, .draw_seed = std::cref(session.seeds)};
  const weld::Prompt prompt = weld::prompt_of(generator.model(), names, inputs);
  return generator.generate(prompt, settings, {.on_tokens = on_tokens}, caller).stop;
} catch (const Error& error) {
  throw Error(error.kind() == ErrorKind::Value ? ErrorKind::Guard : error.kind(), error.what());
}

// Clears the outputs, and checks the pointers that every call has.
void begin_call(const void* owner, const char* name, const DLTensor* inputs, size_t input_count,
                DLManagedTensor** outputs, size_t output_count) {
  if (output_count > 0) require(outputs, "outputs");
  std::fill_n(outputs, output_count, nullptr);
  require(owner, name);
  if (input_count > 0) require(inputs, "inputs");
}

template <class Item>
using CatalogList = const std::vector<Item>& (weld::Catalog::*)() const;

template <class Item>
std::span<const Item> list_of(const SpotweldProgram* program, CatalogList<Item> list) {
  return program != nullptr ? std::span<const Item>((program->catalog.*list)()) : std::span<const Item>();
}

template <class Item>
const Item* item_at(std::span<const Item> items, size_t position) {
  return position < items.size() ? &items[position] : nullptr;
}

template <class Item>
const Item* item_named(std::span<const Item> items, const char* name) {
  if (name == nullptr) return nullptr;
  return item_at(items, std::ranges::find(items, std::string_view(name), &Item::name) - items.begin());
}

SpotweldEntry only_entry(const SpotweldProgram* program) {
  return spotweld_entry_count(program) == 1 ? *spotweld_entry(program, 0) : SpotweldEntry{};
}

}  // namespace

const char* spotweld_version() { return SPOTWELD_VERSION; }

const char* spotweld_last_error() { return last_error.data(); }

SpotweldStatus spotweld_load(const char* path, SpotweldProgram** program) {
  return load(path, weld::Loading::Read, program);
}

SpotweldStatus spotweld_load_mmap(const char* path, SpotweldProgram** program) {
  return load(path, weld::Loading::Map, program);
}

void spotweld_free(SpotweldProgram* program) { delete program; }

size_t spotweld_entry_count(const SpotweldProgram* program) { return list_of(program, &weld::Catalog::entries).size(); }

const SpotweldEntry* spotweld_entry(const SpotweldProgram* program, size_t position) {
  return item_at(list_of(program, &weld::Catalog::entries), position);
}

const SpotweldEntry* spotweld_find_entry(const SpotweldProgram* program, const char* name) {
  return item_named(list_of(program, &weld::Catalog::entries), name);
}

size_t spotweld_state_count(const SpotweldProgram* program) { return list_of(program, &weld::Catalog::state).size(); }

const SpotweldValue* spotweld_state(const SpotweldProgram* program, size_t position) {
  return item_at(list_of(program, &weld::Catalog::state), position);
}

size_t spotweld_attachment_count(const SpotweldProgram* program) {
  return list_of(program, &weld::Catalog::attachments).size();
}

const SpotweldAttachment* spotweld_attachment(const SpotweldProgram* program, size_t position) {
  return item_at(list_of(program, &weld::Catalog::attachments), position);
}

const SpotweldAttachment* spotweld_find_attachment(const SpotweldProgram* program, const char* name) {
  return item_named(list_of(program, &weld::Catalog::attachments), name);
}

size_t spotweld_input_count(const SpotweldProgram* program) { return only_entry(program).input_count; }

size_t spotweld_output_count(const SpotweldProgram* program) { return only_entry(program).output_count; }

const SpotweldValue* spotweld_input(const SpotweldProgram* program, size_t position) {
  return position < spotweld_input_count(program) ? only_entry(program).inputs[position] : nullptr;
}

const SpotweldValue* spotweld_output(const SpotweldProgram* program, size_t position) {
  return position < spotweld_output_count(program) ? only_entry(program).outputs[position] : nullptr;
}

SpotweldStatus spotweld_run(SpotweldProgram* program, const DLTensor* inputs, size_t input_count,
                            DLManagedTensor** outputs, size_t output_count) {
  return attempt(SPOTWELD_FAULT, [&] {
    begin_call(program, "program", inputs, input_count, outputs, output_count);
    run(program->own, nullptr, nullptr, {inputs, input_count}, {outputs, output_count});
  });
}

size_t spotweld_function_count(const SpotweldProgram* program) {
  return program != nullptr ? program->own.functions->names().size() : 0;
}

const char* spotweld_function_name(const SpotweldProgram* program, size_t position) {
  return position < spotweld_function_count(program) ? program->own.functions->names()[position].c_str() : nullptr;
}

SpotweldStatus spotweld_register_function(SpotweldProgram* program, const char* name, SpotweldFunction function,
                                          void* context) {
  return attempt(SPOTWELD_INTERNAL, [&] {
    require(program, "program");
    require(name, "name");
    require(reinterpret_cast<const void*>(function), "function");
    program->own.functions->set(name, function, context);
  });
}

SpotweldStatus spotweld_set_threads(SpotweldProgram* program, int threads) {
  return attempt(SPOTWELD_INTERNAL, [&] {
    require(program, "program");
    if (threads < 0 || threads > runtime::kMaxThreads) {
      fail(ErrorKind::Guard, "'threads' is {}, but must be between 0 and {}", threads, runtime::kMaxThreads);
    }
    *program->own.threads = threads;
  });
}

SpotweldStatus spotweld_set_seed(SpotweldProgram* program, uint64_t seed) {
  return attempt(SPOTWELD_INTERNAL, [&] {
    require(program, "program");
    program->own.seeds.restart(seed);
  });
}

SpotweldSession* spotweld_own_session(SpotweldProgram* program) { return program != nullptr ? &program->own : nullptr; }

SpotweldStatus spotweld_session_create(SpotweldProgram* program, SpotweldSession** session) {
  return attempt(SPOTWELD_INTERNAL, [&] {
    require(session, "session");
    *session = nullptr;
    require(program, "program");
    *session =
        new SpotweldSession{weld::Session(program->own.session.module()), program->own.threads, program->own.functions};
  });
}

SpotweldStatus spotweld_session_copy(const SpotweldSession* original, SpotweldSession** session) {
  return attempt(SPOTWELD_FAULT, [&] {
    require(session, "session");
    *session = nullptr;
    require(original, "original");
    *session = new SpotweldSession{original->session, original->threads, original->functions};
  });
}

void spotweld_session_free(SpotweldSession* session) {
  if (session != nullptr && !session->is_own) delete session;
}

SpotweldStatus spotweld_session_run(SpotweldSession* session, const char* entry, const DLTensor* inputs,
                                    size_t input_count, DLManagedTensor** outputs, size_t output_count) {
  return attempt(SPOTWELD_FAULT, [&] {
    begin_call(session, "session", inputs, input_count, outputs, output_count);
    run(*session, entry, nullptr, {inputs, input_count}, {outputs, output_count});
  });
}

SpotweldStatus spotweld_session_run_named(SpotweldSession* session, const char* entry, const char* const* names,
                                          const DLTensor* inputs, size_t input_count, DLManagedTensor** outputs,
                                          size_t output_count) {
  return attempt(SPOTWELD_FAULT, [&] {
    begin_call(session, "session", inputs, input_count, outputs, output_count);
    if (input_count > 0) require(static_cast<const void*>(names), "names");
    run(*session, entry, names, {inputs, input_count}, {outputs, output_count});
  });
}

SpotweldStatus spotweld_session_reset(SpotweldSession* session) {
  return attempt(SPOTWELD_INTERNAL, [&] {
    require(session, "session");
    session->session.reset();
    if (weld::can_generate(session->session.module()->contents())) generator_of(*session).reset();
  });
}

SpotweldStatus spotweld_session_get_state(const SpotweldSession* session, const char* name, DLManagedTensor** value) {
  return attempt(SPOTWELD_FAULT, [&] {
    require(value, "value");
    *value = nullptr;
    require(session, "session");
    require(name, "name");
    *value = &(new Managed{session->session.get(session->session.module()->find_state(name))})->dlpack;
  });
}

SpotweldStatus spotweld_session_set_state(SpotweldSession* session, const char* name, const DLTensor* value) {
  return attempt(SPOTWELD_INTERNAL, [&] {
    require(session, "session");
    require(name, "name");
    require(value, "value");
    session->session.set(std::array{std::pair(session->session.module()->find_state(name), *value)});
  });
}

SpotweldStatus spotweld_session_set_seed(SpotweldSession* session, uint64_t seed) {
  return attempt(SPOTWELD_INTERNAL, [&] {
    require(session, "session");
    session->seeds.restart(seed);
  });
}

SpotweldStatus spotweld_generate(SpotweldSession* session, const int64_t* tokens, size_t count, const char* settings,
                                 SpotweldTokenCallback callback, void* context, SpotweldStop* stop) {
  std::array<int64_t, 2> shape{1, static_cast<int64_t>(count)};
  const DLTensor input{const_cast<int64_t*>(tokens), {kDLCPU, 0}, 2, weld::to_dlpack(DType::I64), shape.data()};
  const char* name = "input_ids";
  return spotweld_generate_named(session, &name, &input, 1, settings, callback, context, stop);
}

SpotweldStatus spotweld_generate_named(SpotweldSession* session, const char* const* names, const DLTensor* inputs,
                                       size_t input_count, const char* settings, SpotweldTokenCallback callback,
                                       void* context, SpotweldStop* stop) {
  return attempt(SPOTWELD_FAULT, [&] {
    begin_call(session, "session", inputs, input_count, nullptr, 0);
    if (input_count > 0) require(static_cast<const void*>(names), "names");
    require(reinterpret_cast<const void*>(callback), "callback");
    const weld::Stop reason = generate(*session, names_in(names, input_count), {inputs, input_count}, settings,
                                       std::bind_front(callback, context));
    if (stop != nullptr) *stop = static_cast<SpotweldStop>(reason);
  });
}
