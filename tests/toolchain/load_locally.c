/* Opens LIBRARY as JNI does, runs PACKAGE on 0.5, and prints the first output. */
#include <dlfcn.h>
#include <stdio.h>
#include <tvm_runner.h>

#define API(name) ((__typeof__(&name))dlsym(library, #name))

int main(int argc, char** argv) {
  if (argc != 3 || dlsym(dlopen(NULL, RTLD_NOW), "tanhf") != NULL) return 2;
  void* library = dlopen(argv[1], RTLD_NOW | RTLD_LOCAL);
  if (library == NULL) return puts(dlerror()), 1;
  tvmr_env* env;
  tvmr_session* session;
  float value = 0.5f;
  if (API(tvmr_env_create)(NULL, &env) || API(tvmr_session_open)(env, argv[2], NULL, &session) ||
      API(tvmr_session_set_input)(session, 0, &value, sizeof(value)) ||
      API(tvmr_session_run)(session) ||
      API(tvmr_session_get_output)(session, 0, &value, sizeof(value), NULL)) {
    return puts(API(tvmr_last_error)()), 1;
  }
  API(tvmr_session_release)(session);
  API(tvmr_env_release)(env);
  printf("%f\n", value);
  return dlclose(library);
}
