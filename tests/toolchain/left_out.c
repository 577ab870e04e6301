/* Asks the minimal library for each part that it lacks, and prints what it says. */
#include <stdio.h>
#include <tvm_runner.h>

static void print_warning(void* user_data, int32_t level, const char* message) {
  if (level == TVMR_LOG_WARNING) puts(message);
}

int main(int argc, char** argv) {
  static const uint8_t key[TVMR_KEY_SIZE];
  const tvmr_env_options logged = {sizeof(logged), .log = print_warning};
  const tvmr_session_options sealed = {sizeof(sealed), .key = key, .key_size = sizeof(key)};
  const tvmr_session_options opencl = {sizeof(opencl), .device = TVMR_DEVICE_OPENCL};
  tvmr_env* env;
  tvmr_session* session;
  if (argc != 2 || tvmr_features() != 0 || tvmr_env_create(&logged, &env)) return 1;
  if (tvmr_session_open(env, argv[1], &sealed, &session) != TVMR_ERROR_USAGE) return 2;
  puts(tvmr_last_error());
  if (tvmr_session_open(env, argv[1], &opencl, &session)) return 3;
  if (tvmr_session_load_inputs(session, "in.npz") != TVMR_ERROR_USAGE) return 4;
  puts(tvmr_last_error());
  tvmr_generator* generator;
  if (tvmr_generator_create(session, &generator) != TVMR_ERROR_USAGE || generator) return 5;
  puts(tvmr_last_error());
  return 0;
}
