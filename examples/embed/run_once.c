/* Runs a float32 model on inputs of ones, and prints the start of each output.
 *
 *   run_once PACKAGE
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <tvm_runner.h>

static void check(tvmr_status status) {
  if (status == TVMR_OK) return;
  fprintf(stderr, "Error: %s\n", tvmr_last_error());
  exit(status);
}

static float* allocate_floats(const tvmr_tensor_info* tensor) {
  if (strcmp(tensor->dtype, "float32") != 0) {
    fprintf(stderr, "Error: %s is %s, not float32.\n", tensor->name, tensor->dtype);
    exit(TVMR_ERROR_BAD_INPUT);
  }
  float* values = malloc(tensor->size + 1);
  if (values == NULL) abort();
  return values;
}

int main(int argc, char** argv) {
  if (argc != 2) {
    fputs("Usage: run_once PACKAGE\n", stderr);
    return TVMR_ERROR_USAGE;
  }
  tvmr_env* env;
  tvmr_session* session;
  check(tvmr_env_create(NULL, &env));
  check(tvmr_session_open(env, argv[1], NULL, &session));

  tvmr_session_info info = {.struct_size = sizeof(info)};
  tvmr_tensor_info tensor = {.struct_size = sizeof(tensor)};
  check(tvmr_session_get_info(session, &info));
  for (size_t input = 0; input < info.input_count; ++input) {
    check(tvmr_session_input_info(session, input, &tensor));
    float* values = allocate_floats(&tensor);
    for (size_t i = 0; i < tensor.size / sizeof(float); ++i) values[i] = 1;
    check(tvmr_session_set_input(session, input, values, tensor.size));
    free(values);
  }

  check(tvmr_session_run(session));

  for (size_t output = 0; output < info.output_count; ++output) {
    check(tvmr_session_output_info(session, output, &tensor));
    float* values = allocate_floats(&tensor);
    size_t size;
    check(tvmr_session_get_output(session, output, values, tensor.size, &size));
    printf("%s:", tensor.name);
    for (size_t i = 0; i < size / sizeof(float) && i < 8; ++i) printf(" %g", values[i]);
    putchar('\n');
    free(values);
  }

  tvmr_session_release(session);
  tvmr_env_release(env);
  return 0;
}
