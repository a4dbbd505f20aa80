// The functions of spotweld/runtime.h. No exception leaves them.
#include <pthread.h>

#include <deque>

#include "runtime/threads.h"
#include "spotweld/runtime.h"
#include "support/memory.h"
#include "weld/arguments.h"
#include "weld/fork_gate.h"
#include "weld/program.h"

using namespace spotweld;

struct SpotweldProgram {
  SpotweldProgram(const char* path, weld::Loading how) : loaded(path, how) {
    const weld::Contents& contents = loaded.contents();
    for (size_t i = 0; i < contents.arguments.size(); ++i) {
      const Buffer& buffer = loaded.argument(i);
      const weld::Argument& argument = contents.arguments[i];
      SpotweldValue& input = inputs.emplace_back(describe(argument.name, buffer, buffer.storage == Storage::Number));
      input.is_written = loaded.writes(i) ? 1 : 0;
      input.fixed = argument.fixed ? &*argument.fixed : nullptr;
    }
    for (size_t i = 0; i < contents.outputs.size(); ++i) {
      outputs.push_back(describe(contents.outputs[i].name, loaded.output(i), contents.outputs[i].is_number));
    }
  }

  const int64_t* keep(const std::vector<Expr>& sizes) {
    std::vector<int64_t>& list = lists.emplace_back();
    for (const Expr& size : sizes) list.push_back(size.is_constant() ? size.value() : -1);
    return list.data();
  }

  SpotweldValue describe(const std::string& name, const Buffer& buffer, bool is_number) {
    return {.name = name.c_str(),
            .dtype = weld::to_dlpack(buffer.dtype),
            .ndim = static_cast<int32_t>(buffer.shape.size()),
            .shape = keep(buffer.shape),
            .strides = keep(buffer.strides),
            .is_number = is_number ? 1 : 0};
  }

  weld::Program loaded;
  std::deque<std::vector<int64_t>> lists;  // What the values point to.
  std::vector<SpotweldValue> inputs;
  std::vector<SpotweldValue> outputs;
  std::atomic<int> threads = 0;
  weld::SeedSequence seeds;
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

size_t spotweld_input_count(const SpotweldProgram* program) { return program != nullptr ? program->inputs.size() : 0; }

size_t spotweld_output_count(const SpotweldProgram* program) {
  return program != nullptr ? program->outputs.size() : 0;
}

const SpotweldValue* spotweld_input(const SpotweldProgram* program, size_t position) {
  return position < spotweld_input_count(program) ? &program->inputs[position] : nullptr;
}

const SpotweldValue* spotweld_output(const SpotweldProgram* program, size_t position) {
  return position < spotweld_output_count(program) ? &program->outputs[position] : nullptr;
}

SpotweldStatus spotweld_run(SpotweldProgram* program, const DLTensor* inputs, size_t input_count,
                            DLManagedTensor** outputs, size_t output_count) {
  return attempt(SPOTWELD_FAULT, [&] {
    if (output_count > 0) require(outputs, "outputs");
    std::fill_n(outputs, output_count, nullptr);
    require(program, "program");
    if (input_count > 0) require(inputs, "inputs");
    if (output_count != program->outputs.size()) {
      fail(ErrorKind::Guard, "the program gives {} outputs, but there is room for {}", program->outputs.size(),
           output_count);
    }
    weld::check_storage_offsets(program->loaded.contents().arguments, {inputs, input_count});
    const weld::Caller caller{.threads = program->threads, .draw_seed = std::cref(program->seeds)};
    std::vector<std::unique_ptr<Managed>> results;
    for (weld::Tensor& tensor : program->loaded.run({inputs, input_count}, caller)) {
      results.push_back(std::unique_ptr<Managed>(new Managed{std::move(tensor)}));
    }
    for (size_t i = 0; i < output_count; ++i) outputs[i] = &results[i].release()->dlpack;
  });
}

SpotweldStatus spotweld_set_threads(SpotweldProgram* program, int threads) {
  return attempt(SPOTWELD_INTERNAL, [&] {
    require(program, "program");
    if (threads < 0 || threads > runtime::kMaxThreads) {
      fail(ErrorKind::Guard, "'threads' is {}, but must be between 0 and {}", threads, runtime::kMaxThreads);
    }
    program->threads = threads;
  });
}

SpotweldStatus spotweld_set_seed(SpotweldProgram* program, uint64_t seed) {
  return attempt(SPOTWELD_INTERNAL, [&] {
    require(program, "program");
    program->seeds.restart(seed);
  });
}
