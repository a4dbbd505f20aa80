/* Runs programs that Spotweld has saved, without Python, PyTorch or LLVM. Link with -lspotweld_runtime.
 *
 * A .weld file holds machine code. Load only one that you would trust as a shared library.
 * A program is a loaded file: its weights, and the code of its entries. A session holds the state that calls write.
 * Any number of threads may use a program or a session at once, with any function but the one that frees it. Any thread
 * may fork: fork() waits for first calls, and for calls that use a session's state. */
#ifndef SPOTWELD_RUNTIME_H_
#define SPOTWELD_RUNTIME_H_

#include <stddef.h>
#include <stdint.h>

#include "dlpack/dlpack.h"

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

typedef enum SpotweldStatus {
  SPOTWELD_OK = 0,
  SPOTWELD_CANNOT_READ = 1,  /* The system would not open the file. */
  SPOTWELD_BAD_FILE = 2,     /* It is truncated, altered, or no .weld file. */
  SPOTWELD_UNSUPPORTED = 3,  /* It needs a newer Spotweld, or instructions that this CPU lacks. */
  SPOTWELD_BAD_ARGUMENT = 4, /* Nothing has run. */
  SPOTWELD_FAULT = 5,        /* PyTorch would have raised an error too, as for an index out of range. */
  SPOTWELD_OUT_OF_MEMORY = 6,
  SPOTWELD_INTERNAL = 7 /* A bug in Spotweld. */
} SpotweldStatus;

typedef struct SpotweldProgram SpotweldProgram;
typedef struct SpotweldSession SpotweldSession;

/* An input, an output or a tensor of the state. The program owns it, and later versions may add members at its end. */
typedef struct SpotweldValue {
  const char* name;
  DLDataType dtype;          /* A bool has DLPack's code 6, and 8 bits. */
  int32_t ndim;              /* -1 for an output whose rank or dtype depends on the inputs' sizes. */
  const int64_t* shape;      /* -1 for a size that may differ from call to call. */
  const int64_t* strides;    /* In elements, or -1 likewise. An input with others is copied, as a rule. */
  int32_t is_number;         /* In Python it is a bool, an int or a float. Here it is a tensor without dimensions. */
  int32_t is_written;        /* An input that the program overwrites. */
  const double* fixed;       /* If not null, an input's only allowed value, which capturing built into the program. */
  const void* default_value; /* If not null, the one element that an input has if it is left out. */
} SpotweldValue;

/* One of the functions in a file. The program owns it, and later versions may add members at its end. */
typedef struct SpotweldEntry {
  const char* name;
  size_t input_count;
  const SpotweldValue* const* inputs;
  size_t output_count;
  const SpotweldValue* const* outputs;
} SpotweldEntry;

/* Bytes that were saved with the program, such as a tokenizer. The program owns them. */
typedef struct SpotweldAttachment {
  const char* name;
  const void* data;
  size_t size;
} SpotweldAttachment;

/* The library's version, as in "0.1.0". */
const char* spotweld_version(void);

/* Why the last call that failed on this thread did so. It is never null, and lasts until the thread's next failure. */
const char* spotweld_last_error(void);

/* Sets *program, to null on failure. The file is read into memory, and may then be changed or removed. */
SpotweldStatus spotweld_load(const char* path, SpotweldProgram** program);
/* The same, but it maps the file, so processes that load it share its pages. As with a shared library, the file may be
 * replaced by renaming, but must not be written to until the program is freed. */
SpotweldStatus spotweld_load_mmap(const char* path, SpotweldProgram** program);
/* Outputs, and sessions that were created or copied, stay valid after this. A null program is ignored. */
void spotweld_free(SpotweldProgram* program);

/* Each function that takes a position or a name returns null if there is no such thing. */
size_t spotweld_entry_count(const SpotweldProgram* program);
const SpotweldEntry* spotweld_entry(const SpotweldProgram* program, size_t position);
const SpotweldEntry* spotweld_find_entry(const SpotweldProgram* program, const char* name);
/* A tied tensor is listed under each of its names. */
size_t spotweld_state_count(const SpotweldProgram* program);
const SpotweldValue* spotweld_state(const SpotweldProgram* program, size_t position);
size_t spotweld_attachment_count(const SpotweldProgram* program);
const SpotweldAttachment* spotweld_attachment(const SpotweldProgram* program, size_t position);
const SpotweldAttachment* spotweld_find_attachment(const SpotweldProgram* program, const char* name);

/* These describe the entry of a file that has only one. With several, they give 0 or null. */
size_t spotweld_input_count(const SpotweldProgram* program);
size_t spotweld_output_count(const SpotweldProgram* program);
const SpotweldValue* spotweld_input(const SpotweldProgram* program, size_t position);
const SpotweldValue* spotweld_output(const SpotweldProgram* program, size_t position);

/* Runs the only entry, on the program's own session. The last inputs may be left out if they have defaults.
 *
 * Sets each of `outputs` to a tensor that the caller releases with `output->deleter(output)`, or all to null on
 * failure. An output has PyTorch's strides, which need not be row-major. One that is an input, or a view of one, points
 * into that input's memory, with strides that follow the input's; where no strides can, it is a copy, as in `reshape`.
 * An input's strides may be null, for row-major. If the program calls as_strided, an input that the result depends on
 * must have the captured strides, and its `byte_offset` stands for the storage offset. */
SpotweldStatus spotweld_run(SpotweldProgram* program, const DLTensor* inputs, size_t input_count,
                            DLManagedTensor** outputs, size_t output_count);

/* An argument of a custom operator. Later versions keep this layout. */
typedef struct SpotweldArgument {
  const char* name;
  /* One for a tensor or a number, one for each item of a list, and none for None or text. A number is a bool, an int64
   * or a float64 without dimensions. Tensors have PyTorch's strides, and must not be written to. */
  const DLTensor* values;
  size_t count;
  const char* text; /* A string, or the name of a dtype or device. Otherwise null. */
} SpotweldArgument;

/* Computes a custom operator, on the thread that called the program. It gets all arguments in the schema's order, and
 * fills `results`, whose strides need not be row-major. Their memory lasts until it returns. Anything but 0 ends the
 * program's call with SPOTWELD_FAULT. */
typedef int (*SpotweldFunction)(void* context, const SpotweldArgument* arguments, size_t argument_count,
                                const DLTensor* results, size_t result_count);

/* The names of the custom operators that the file calls, such as "mine::softsign". */
size_t spotweld_function_count(const SpotweldProgram* program);
const char* spotweld_function_name(const SpotweldProgram* program, size_t position);
/* For all of the program's sessions. It replaces an earlier function, and ignores a name that the file does not call.
 * An entry whose functions are not all registered fails with SPOTWELD_BAD_ARGUMENT. */
SpotweldStatus spotweld_register_function(SpotweldProgram* program, const char* name, SpotweldFunction function,
                                          void* context);

/* The threads that one call may use, in any session of the program, up to 1024. With 0, the default, it is
 * OMP_NUM_THREADS, or else the processors that the affinity mask and the cgroup's quota allow. */
SpotweldStatus spotweld_set_threads(SpotweldProgram* program, int threads);
/* As spotweld_session_set_seed, for the program's own session. */
SpotweldStatus spotweld_set_seed(SpotweldProgram* program, uint64_t seed);

/* The session that spotweld_run uses. It is freed with the program. */
SpotweldSession* spotweld_own_session(SpotweldProgram* program);
/* Sets *session to a new one whose state is as it was saved, or to null on failure. */
SpotweldStatus spotweld_session_create(SpotweldProgram* program, SpotweldSession** session);
/* Likewise, with the state that `original` has between two calls. Its random numbers are its own. */
SpotweldStatus spotweld_session_copy(const SpotweldSession* original, SpotweldSession** session);
/* A null session is ignored, and so is a program's own. */
void spotweld_session_free(SpotweldSession* session);

/* As spotweld_run, for the entry of that name. `entry` may be null if there is only one. Calls that use one session's
 * state take turns, and those of different sessions run at the same time.
 *
 * A call that fails leaves the state as it was. The exception is a large tensor that it had begun to write: until that
 * is set or the session is reset, whatever needs it fails with SPOTWELD_BAD_ARGUMENT. */
SpotweldStatus spotweld_session_run(SpotweldSession* session, const char* entry, const DLTensor* inputs,
                                    size_t input_count, DLManagedTensor** outputs, size_t output_count);
/* The same, with one of `names` for each of `inputs`, in any order. Any input that has a default may be left out. */
SpotweldStatus spotweld_session_run_named(SpotweldSession* session, const char* entry, const char* const* names,
                                          const DLTensor* inputs, size_t input_count, DLManagedTensor** outputs,
                                          size_t output_count);

/* Returns the state to what was saved, and frees its memory and the cache of generation. */
SpotweldStatus spotweld_session_reset(SpotweldSession* session);
/* Sets *value to a copy in the CPU's memory, which the caller releases like an output, or to null on failure. */
SpotweldStatus spotweld_session_get_state(const SpotweldSession* session, const char* name, DLManagedTensor** value);
/* Copies `value`, which is in the CPU's memory and has the state's dtype and shape. On failure nothing changes. */
SpotweldStatus spotweld_session_set_state(SpotweldSession* session, const char* name, const DLTensor* value);
/* Makes the random numbers of the calls that follow repeatable. Until then they differ in each session. */
SpotweldStatus spotweld_session_set_seed(SpotweldSession* session, uint64_t seed);

/* Why generation ended. */
typedef enum SpotweldStop {
  SPOTWELD_STOP_END_TOKEN = 0,
  SPOTWELD_STOP_LENGTH = 1,   /* By the setting max_new_tokens or max_length. */
  SPOTWELD_STOP_CAPACITY = 2, /* By the max_length that the model was compiled with. */
  SPOTWELD_STOP_TIME = 3,
  SPOTWELD_STOP_CALLBACK = 4
} SpotweldStop;

/* Gets each new token on the caller's thread, up to its sequence's end token. Anything but 0 ends all sequences. */
typedef int (*SpotweldTokenCallback)(void* context, size_t sequence, int64_t token);

/* Continues `tokens`, for a file from spotweld.for_generation. If the model has an encoder, they are its input.
 *
 * `settings` is null, or a JSON object with transformers' names that overrides the model's own settings, such as
 * {"max_new_tokens": 100, "do_sample": true}. `stop` may be null. The session keeps its cache, so a prompt that extends
 * the last one costs only its new tokens. Calls run at the same time, even in one session. */
SpotweldStatus spotweld_generate(SpotweldSession* session, const int64_t* tokens, size_t count, const char* settings,
                                 SpotweldTokenCallback callback, void* context, SpotweldStop* stop);
/* The same for a batch, or for other inputs. `names` are transformers', such as "input_ids", "attention_mask",
 * "input_features" and "decoder_input_ids". */
SpotweldStatus spotweld_generate_named(SpotweldSession* session, const char* const* names, const DLTensor* inputs,
                                       size_t input_count, const char* settings, SpotweldTokenCallback callback,
                                       void* context, SpotweldStop* stop);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif

#endif
