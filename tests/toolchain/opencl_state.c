/* Runs PACKAGE on OpenCL with a PROGRAM_CACHE, carrying output 1 to input 1, and prints output 0. */
#include <stdio.h>
#include <tvm_runner.h>

int main(int argc, char** argv) {
  if (argc != 3) return 2;
  tvmr_session_options options = {sizeof(options), TVMR_DEVICE_OPENCL, .program_cache = argv[2]};
  tvmr_env* env;
  tvmr_session* session;
  if (tvmr_env_create(NULL, &env) || tvmr_session_open(env, argv[1], &options, &session) ||
      tvmr_session_bind_state(session, 1, 1)) {
    return puts(tvmr_last_error()), 1;
  }
  for (int run = 0; run < 4; ++run) {
    float values[2] = {4, 8};
    if ((run == 3 && tvmr_session_reset_state(session)) ||
        tvmr_session_set_input(session, 0, values, sizeof(values)) || tvmr_session_run(session) ||
        tvmr_session_get_output(session, 0, values, sizeof(values), NULL)) {
      return puts(tvmr_last_error()), 1;
    }
    printf("%g %g\n", values[0], values[1]);
  }
  tvmr_session_release(session);
  tvmr_env_release(env);
  return 0;
}
