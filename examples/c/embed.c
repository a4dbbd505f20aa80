/* Prints a sentence's embedding, from the model that save_minilm.py saved and the sentence's token ids.
 *
 *     embed minilm.weld 101 7592 2088 102
 *
 * To show that threads can share one program, several of them each work it out. */
#include <pthread.h>
#include <spotweld/runtime.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { kCallers = 4, kMaxTokens = 512 };

typedef struct Request {
  SpotweldProgram* program;
  const DLTensor* inputs;
  DLManagedTensor* embedding;
} Request;

static void show(const char* role, const SpotweldValue* value) {
  fprintf(stderr, "%s %s [", role, value->name);
  for (int dim = 0; dim < value->ndim; ++dim) fprintf(stderr, dim ? ", %lld" : "%lld", (long long)value->shape[dim]);
  fprintf(stderr, "]\n");
}

static void* embed(void* argument) {
  Request* request = argument;
  if (spotweld_run(request->program, request->inputs, 2, &request->embedding, 1) != SPOTWELD_OK) {
    fprintf(stderr, "%s\n", spotweld_last_error()); /* Each thread has its own. */
  }
  return NULL;
}

/* Returns whether all callers succeeded and agree. */
static int embed_and_print(SpotweldProgram* program, const DLTensor* inputs) {
  Request requests[kCallers];
  pthread_t threads[kCallers];
  int started = 0;
  for (; started < kCallers; ++started) {
    requests[started] = (Request){program, inputs, NULL};
    if (pthread_create(&threads[started], NULL, embed, &requests[started]) != 0) break;
  }
  int ok = started == kCallers;
  for (int i = 0; i < started; ++i) {
    pthread_join(threads[i], NULL);
    ok = ok && requests[i].embedding != NULL;
  }
  for (int64_t k = 0; ok && k < requests[0].embedding->dl_tensor.shape[1]; ++k) {
    const int64_t at = k * requests[0].embedding->dl_tensor.strides[1];
    const float* first = requests[0].embedding->dl_tensor.data;
    for (int i = 1; i < kCallers; ++i) {
      const float* other = requests[i].embedding->dl_tensor.data;
      ok = ok && memcmp(&first[at], &other[at], sizeof(float)) == 0;
    }
    printf("%.9g\n", first[at]);
  }
  for (int i = 0; i < started; ++i) {
    if (requests[i].embedding != NULL) requests[i].embedding->deleter(requests[i].embedding);
  }
  return ok;
}

static int embed_tokens(SpotweldProgram* program, char** tokens, int count) {
  const SpotweldValue* first = spotweld_input(program, 0);
  const SpotweldValue* result = spotweld_output(program, 0);
  if (first == NULL || first->ndim != 2 || result == NULL || result->ndim != 2 || result->dtype.code != kDLFloat ||
      result->dtype.bits != 32) {
    fprintf(stderr, "This program does not turn tokens into float32 embeddings.\n");
    return 0;
  }
  /* A model that was saved for one length gets padding, which the mask hides. */
  int64_t shape[2] = {1, first->shape[1] < 0 ? count : first->shape[1]};
  if (count > shape[1] || shape[1] > kMaxTokens) {
    fprintf(stderr, "There are too many tokens.\n");
    return 0;
  }
  int64_t ids[kMaxTokens] = {0};
  int64_t mask[kMaxTokens] = {0};
  for (int i = 0; i < count; ++i) {
    ids[i] = strtoll(tokens[i], NULL, 10);
    mask[i] = 1;
  }
  const DLTensor inputs[2] = {
      {.data = ids, .device = {kDLCPU, 0}, .ndim = 2, .dtype = {kDLInt, 64, 1}, .shape = shape},
      {.data = mask, .device = {kDLCPU, 0}, .ndim = 2, .dtype = {kDLInt, 64, 1}, .shape = shape},
  };
  return embed_and_print(program, inputs);
}

int main(int argc, char** argv) {
  if (argc < 3) {
    fprintf(stderr, "usage: embed MODEL.weld TOKEN_ID...\n");
    return 2;
  }
  SpotweldProgram* program = NULL;
  if (spotweld_load(argv[1], &program) != SPOTWELD_OK) {
    fprintf(stderr, "%s\n", spotweld_last_error());
    return 1;
  }
  for (size_t i = 0; i < spotweld_input_count(program); ++i) show("input", spotweld_input(program, i));
  for (size_t i = 0; i < spotweld_output_count(program); ++i) show("output", spotweld_output(program, i));
  const int ok = embed_tokens(program, argv + 2, argc - 2);
  spotweld_free(program);
  return ok ? 0 : 1;
}
