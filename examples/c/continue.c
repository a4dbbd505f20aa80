/* Continues a prompt of token ids with a model from `spotweld compile`, and prints each new id as it comes. */
#include <inttypes.h>
#include <spotweld/runtime.h>
#include <stdio.h>
#include <stdlib.h>

static int print_token(void* stream, size_t sequence, int64_t token) {
  (void)sequence;
  fprintf(stream, "%" PRId64 "\n", token);
  return fflush(stream); /* Anything but 0 ends generation. */
}

int main(int argc, char** argv) {
  if (argc < 3) {
    fprintf(stderr, "usage: %s MODEL.weld TOKEN...\n", argv[0]);
    return 2;
  }
  const size_t count = (size_t)argc - 2;
  int64_t* tokens = malloc(count * sizeof(*tokens));
  if (tokens == NULL) return 1;
  for (size_t i = 0; i < count; ++i) tokens[i] = strtoll(argv[i + 2], NULL, 10);

  SpotweldProgram* program;
  SpotweldStatus status = spotweld_load(argv[1], &program);
  if (status == SPOTWELD_OK) {
    const char* settings = "{\"max_new_tokens\": 32}";
    status = spotweld_generate(spotweld_own_session(program), tokens, count, settings, print_token, stdout, NULL);
  }
  if (status != SPOTWELD_OK) fprintf(stderr, "%s\n", spotweld_last_error());
  spotweld_free(program);
  free(tokens);
  return status != SPOTWELD_OK;
}
