/* Runs tvmdeploy packages inside an application. tvm_runner.hpp wraps this for C++.
 *
 * Errors     A function that can fail returns a tvmr_status. No exception leaves the library.
 * Ownership  Release what you create. Arguments are not kept after the call, unless the function
 *            says so. Strings and arrays that a session returns are valid until it is released.
 * Threads    An environment may be used from any number of threads at once. A session may be used
 *            by one thread at a time, which need not be the same one. Different sessions may run
 *            at the same time, even those that share a package.
 * Growth     A struct starts with its size. Zero it, then set struct_size to its sizeof. Later
 *            versions only append fields, and zero is the default of every option.
 * Tensors    Dense and row-major, in this CPU's byte order. Sizes are in bytes.
 */
#ifndef TVM_RUNNER_H_
#define TVM_RUNNER_H_

#include <stddef.h>
#include <stdint.h>

#define TVMR_API __attribute__((visibility("default")))

#define TVMR_API_VERSION 5 /* Grows when something is added. */
#define TVMR_ALIGNMENT 64  /* Of memory that is bound to an input or output. */
#define TVMR_KEY_SIZE 32

#ifdef __cplusplus
extern "C" {
#endif

typedef struct tvmr_env tvmr_env;
typedef struct tvmr_session tvmr_session;
typedef struct tvmr_generator tvmr_generator;

/* The values up to 4 are rtvm's exit codes. */
typedef enum tvmr_status {
  TVMR_OK = 0,
  TVMR_ERROR_INTERNAL = 1,
  TVMR_ERROR_USAGE = 2,      /* A wrong call, or a part that this build leaves out. */
  TVMR_ERROR_DEVICE = 3,     /* Memory, threads or OpenCL. */
  TVMR_ERROR_BAD_INPUT = 4,  /* The package, its key, a tensor or its size. */
  TVMR_ERROR_INTERRUPTED = 5 /* By tvmr_session_interrupt or tvmr_generator_cancel. */
} tvmr_status;

enum { TVMR_DEVICE_CPU = 0, TVMR_DEVICE_OPENCL = 1 };
enum { TVMR_LOG_INFO = 0, TVMR_LOG_WARNING = 1 };
enum {
  TVMR_FEATURE_OPENCL = 1,
  TVMR_FEATURE_NPZ = 2,
  TVMR_FEATURE_SEALING = 4,
  TVMR_FEATURE_GENERATION = 8
};

/* The TVMR_API_VERSION of the library, and the TVMR_FEATURE bits of what it was built with. */
TVMR_API int32_t tvmr_api_version(void);
TVMR_API uint32_t tvmr_features(void);

/* One line of UTF-8 about the calling thread's last failure, valid until its next one. */
TVMR_API const char* tvmr_last_error(void);

/* ---- Environments ---- */

/* The callbacks run on threads that are inside a tvmr_ call, perhaps on several at once. They must
 * not throw or call the library. They are used until the environment and its sessions are gone. */
typedef struct tvmr_env_options {
  size_t struct_size;
  int32_t threads; /* 1 to 64, counting the caller. 0 is one for each CPU but the little cores. */
  void* user_data; /* The first argument of each callback. */
  /* Both or neither. They supply tensors and scratch memory; allocate returns NULL on failure. */
  void* (*allocate)(void* user_data, size_t size, size_t alignment);
  void (*deallocate)(void* user_data, void* memory, size_t size);
  /* Without it nothing is printed. */
  void (*log)(void* user_data, int32_t level, const char* message);
} tvmr_env_options;

/* Starts the threads that sessions share. `options` may be NULL. */
TVMR_API tvmr_status tvmr_env_create(const tvmr_env_options* options, tvmr_env** env);
/* Its sessions keep it alive for as long as they need it. NULL is ignored. */
TVMR_API void tvmr_env_release(tvmr_env* env);

/* ---- Loading ---- */

typedef struct tvmr_session_options {
  size_t struct_size;
  int32_t device;             /* A TVMR_DEVICE. A CPU variant is the fallback if OpenCL fails. */
  int32_t verify_weights;     /* Non-zero overrules skip_weight_check. */
  const char* opencl_library; /* NULL searches the usual places. */
  const char* opencl_device;  /* A position or a part of a name. NULL prefers a GPU. */
  const char* program_cache;  /* A file for OpenCL binaries, written after the first run. */
  const uint8_t* key;         /* For a sealed package. */
  size_t key_size;            /* TVMR_KEY_SIZE, or 0 without a key. */
  int32_t skip_weight_check;  /* Non-zero leaves out their CRC-32, so damaged weights run. */
  int32_t reserved;           /* Fills the padding, so that any new field changes struct_size. */
  const char* method;         /* The entry point to run. NULL is the package's first. */
  const char* variant;        /* NULL is the first that fits. A name overrides `device`. */
  /* Bytes for the tensors and scratch memory that grow with open sizes. A run that would need more
   * fails as bad input. 0 is half of the device's memory. */
  uint64_t memory_limit;
} tvmr_session_options;

/* `options` may be NULL, and *session is NULL after a failure. */

/* Maps a package folder or tar, which must not be changed in place while the session lives. */
TVMR_API tvmr_status tvmr_session_open(tvmr_env* env, const char* path,
                                       const tvmr_session_options* options, tvmr_session** session);
/* Borrows a tar, which must outlive the session. Start it on a multiple of 4 to avoid a copy of the
 * weights, and of 64 for the best speed. */
TVMR_API tvmr_status tvmr_session_open_memory(tvmr_env* env, const void* tar, size_t size,
                                              const tvmr_session_options* options,
                                              tvmr_session** session);
/* Maps a tar at any offset of a file, such as an uncompressed APK asset. A size of 0 means the rest
 * of the file. The descriptor stays yours, keeps its position, and may be closed at once. */
TVMR_API tvmr_status tvmr_session_open_fd(tvmr_env* env, int fd, int64_t offset, int64_t size,
                                          const tvmr_session_options* options,
                                          tvmr_session** session);
/* Opens another session on the package that `loaded` runs. It shares the weights, the code and the
 * environment, and has tensors and state of its own, under the same memory_limit. Release them in
 * any order: a borrowed tar must outlive them all. A NULL `method` is that of `loaded`. A NULL
 * `variant` is that of `loaded` too, or for another method the first that fits the same device.
 * Another thread may be running `loaded` meanwhile. */
TVMR_API tvmr_status tvmr_session_share(const tvmr_session* loaded, const char* method,
                                        const char* variant, tvmr_session** session);
/* NULL is ignored. */
TVMR_API void tvmr_session_release(tvmr_session* session);

/* ---- Metadata ---- */

typedef struct tvmr_session_info {
  size_t struct_size;
  size_t input_count;
  size_t output_count;
  int32_t device; /* The TVMR_DEVICE in use. */
  int32_t threads;
  const char* opencl_device;   /* Its name, or "". */
  const char* fallback_reason; /* Why the CPU runs instead of OpenCL, or "". */
  const char* manifest;        /* The text of mod.json, which does not end with a zero byte. */
  size_t manifest_size;
  double module_ms; /* The stages of loading. */
  double graph_ms;
  double params_read_ms;
  double params_set_ms;
  double program_ms;
  const char* method; /* The method and the variant in use. */
  const char* variant;
  const char* const* methods; /* All the package's, the default first. */
  size_t method_count;
} tvmr_session_info;

typedef struct tvmr_tensor_info {
  size_t struct_size;
  const char* name;
  const char* dtype; /* NumPy's name, such as "float32". */
  size_t rank;
  const int64_t* shape;  /* An open axis has its upper bound here, or -1 if it has none. */
  size_t size;           /* Of that shape, or 0 if there is no such bound. */
  int32_t variable_axis; /* The first open axis, whose extent is decided at run time, or -1. */
  int32_t reserved;      /* Fills the padding, so that any new field changes struct_size. */
} tvmr_tensor_info;

/* Both bounds are inclusive, and are equal for a fixed axis. */
typedef struct tvmr_axis_info {
  size_t struct_size;
  const char*
      name; /* Axes of one name have one extent. "" if it is fixed or follows from others. */
  int64_t min;
  int64_t max;     /* -1 if there is none. */
  int64_t typical; /* What the kernels were chosen for, if the axis has a name. */
} tvmr_axis_info;

/* Set info->struct_size first. */
TVMR_API tvmr_status tvmr_session_get_info(const tvmr_session* session, tvmr_session_info* info);
TVMR_API tvmr_status tvmr_session_input_info(const tvmr_session* session, size_t index,
                                             tvmr_tensor_info* info);
TVMR_API tvmr_status tvmr_session_output_info(const tvmr_session* session, size_t index,
                                              tvmr_tensor_info* info);
TVMR_API tvmr_status tvmr_session_input_axis(const tvmr_session* session, size_t index, size_t axis,
                                             tvmr_axis_info* info);
TVMR_API tvmr_status tvmr_session_output_axis(const tvmr_session* session, size_t index,
                                              size_t axis, tvmr_axis_info* info);

TVMR_API tvmr_status tvmr_session_find_input(const tvmr_session* session, const char* name,
                                             size_t* index);
TVMR_API tvmr_status tvmr_session_find_output(const tvmr_session* session, const char* name,
                                              size_t* index);

/* ---- Running ---- */

/* Copies exactly the tensor's bytes. The value stays for later runs. An open input keeps its last
 * shape if that has `size` bytes. Otherwise it must have one open axis, which `size` sets. */
TVMR_API tvmr_status tvmr_session_set_input(tvmr_session* session, size_t index, const void* data,
                                            size_t size);
/* The same with a shape, which any input may be given. */
TVMR_API tvmr_status tvmr_session_set_input_shaped(tvmr_session* session, size_t index,
                                                   const void* data, size_t size,
                                                   const int64_t* shape, size_t rank);

/* Returns when the outputs are ready. Every input must have been set or bound, and axes of one name
 * must agree by now. After a failure the session can run again. */
TVMR_API tvmr_status tvmr_session_run(tvmr_session* session);
/* Ends the run in progress before its next step, and does nothing to a later run. Any thread or
 * signal handler may call it while the session lives. NULL is ignored. */
TVMR_API void tvmr_session_interrupt(tvmr_session* session);
/* Seeds the generator behind the model's random operators, which each run then advances. Without
 * this call the seed comes from the system. */
TVMR_API tvmr_status tvmr_session_seed(tvmr_session* session, uint64_t seed);

/* Writes the true shape of an output of the last run. `capacity` is at least its rank. */
TVMR_API tvmr_status tvmr_session_output_shape(const tvmr_session* session, size_t index,
                                               int64_t* shape, size_t capacity);
/* Copies an output of the last run, dense in its true shape. `size` may be NULL. */
TVMR_API tvmr_status tvmr_session_get_output(const tvmr_session* session, size_t index, void* data,
                                             size_t capacity, size_t* size);
/* The same without the copy. The bytes are valid until the next run or binding. With a NULL `data`
 * it gives only their number. */
TVMR_API tvmr_status tvmr_session_output_data(tvmr_session* session, size_t index,
                                              const void** data, size_t* size);

/* set_input for each input, run, and get_output for each output, in one call. The counts are the
 * model's. A NULL input keeps its value, and a NULL output is not copied. If an output of
 * variable size does not fit, the run has happened: fetch it with get_output. */
TVMR_API tvmr_status tvmr_session_run_with(tvmr_session* session, const void* const* inputs,
                                           const size_t* input_sizes, size_t input_count,
                                           void* const* outputs, const size_t* output_capacities,
                                           size_t output_count);

/* Zero-copy: later runs use your memory, which is aligned to TVMR_ALIGNMENT, has exactly the
 * tensor's size, and stays valid until it is replaced. An output may overlap no other bound memory,
 * and one with a variable axis is laid out in the shape of its bound. set_input ends an input's
 * binding, and NULL ends either kind. */
TVMR_API tvmr_status tvmr_session_bind_input(tvmr_session* session, size_t index, const void* data,
                                             size_t size);
TVMR_API tvmr_status tvmr_session_bind_output(tvmr_session* session, size_t index, void* data,
                                              size_t size);
TVMR_API tvmr_status tvmr_session_bind_input_shaped(tvmr_session* session, size_t index,
                                                    const void* data, size_t size,
                                                    const int64_t* shape, size_t rank);
/* As bind_output, but the output is dense in its true shape and may be shorter than the memory. A
 * run whose output is longer fails as bad input, and says what it needs. */
TVMR_API tvmr_status tvmr_session_bind_output_capacity(tvmr_session* session, size_t index,
                                                       void* data, size_t capacity);

/* Streaming state: from now on each run's `output` is the next run's `input`, with no copy. They
 * must have one type and shape. The state starts as zeros, set_input replaces it, get_output reads
 * it, and a run that fails leaves it as it was. An open input, such as a cache of keys, needs only
 * the output's dtype and rank. It starts at its smallest shape, and costs a copy for each run. */
TVMR_API tvmr_status tvmr_session_bind_state(tvmr_session* session, size_t output, size_t input);
/* Sets every bound state to zeros. */
TVMR_API tvmr_status tvmr_session_reset_state(tvmr_session* session);

/* Sets every input but the states from an .npz file, and writes the last run's outputs to one. */
TVMR_API tvmr_status tvmr_session_load_inputs(tvmr_session* session, const char* npz_path);
TVMR_API tvmr_status tvmr_session_save_outputs(const tvmr_session* session, const char* npz_path);

/* ---- Generating ---- */

/* A generator runs a language or speech model. It owns the model's cache and the history: every
 * token that was appended or generated. Like a session, it is for one thread at a time. A call that
 * fails leaves it usable, and the history as it was but for tokens that were handed out. */

enum { TVMR_SOURCE_NONE = 0, TVMR_SOURCE_TOKENS = 1, TVMR_SOURCE_AUDIO = 2 };
enum {
  TVMR_END_STOP_TOKEN = 1,
  TVMR_END_MAX_TOKENS = 2,
  TVMR_END_CONTEXT_FULL = 3,
  TVMR_END_CANCELLED = 4 /* By tvmr_generator_cancel, or by the callback. */
};

/* Applied in this order. */
typedef struct tvmr_sampling {
  double temperature; /* 0 is greedy. */
  int64_t top_k;      /* 0 is no limit. */
  double top_p;       /* Up to 1. 0 is no limit too. */
} tvmr_sampling;

typedef struct tvmr_generator_info {
  size_t struct_size;
  size_t context;    /* The most tokens that the history holds. */
  size_t vocabulary; /* Token ids are below this. */
  size_t max_source; /* The most tokens or samples that the encoder takes. 0 without one. */
  const int32_t* stop_tokens;
  size_t stop_token_count;
  const char* const* files; /* The names that tvmr_generator_file takes. */
  size_t file_count;
  tvmr_sampling sampling; /* As the model's authors advise. */
  int32_t source;         /* The TVMR_SOURCE that the encoder takes. */
  int32_t reserved;       /* Fills the padding, so that any new field changes struct_size. */
} tvmr_generator_info;

typedef struct tvmr_generate_options {
  size_t struct_size;
  size_t max_tokens;             /* 0 is no limit. */
  const tvmr_sampling* sampling; /* NULL is the package's. */
  const int32_t* stop_tokens;    /* NULL is the package's. */
  size_t stop_token_count;
  const int32_t* allowed_tokens; /* Only these are chosen. NULL is all but the suppressed ones. */
  size_t allowed_token_count;
  int32_t ignore_stop_tokens; /* Non-zero goes on past them. */
  int32_t reserved;           /* Fills the padding, so that any new field changes struct_size. */
} tvmr_generate_options;

/* Gets each token, a stop token too, on the thread that generates. Non-zero ends the generation.
 * Of its generator's functions it may call only cancel, history, file and get_info. */
typedef int32_t (*tvmr_token_callback)(void* user_data, int32_t token);

/* Makes a generator on the package that `loaded` runs, and shares as tvmr_session_share does. The
 * session may be released at once, or serve any number of generators. */
TVMR_API tvmr_status tvmr_generator_create(const tvmr_session* loaded, tvmr_generator** generator);
/* NULL is ignored. */
TVMR_API void tvmr_generator_release(tvmr_generator* generator);

/* Set info->struct_size first. */
TVMR_API tvmr_status tvmr_generator_get_info(const tvmr_generator* generator,
                                             tvmr_generator_info* info);
/* One of the tokenizer's files, such as "tokenizer.json", where it lies in the package. */
TVMR_API tvmr_status tvmr_generator_file(const tvmr_generator* generator, const char* name,
                                         const void** data, size_t* size);

/* Runs the encoder on token ids, or on mono 16 kHz samples from -1 to 1. The history becomes the
 * package's start tokens. If the encoder fails or is cancelled, the generator is reset. */
TVMR_API tvmr_status tvmr_generator_encode_tokens(tvmr_generator* generator, const int32_t* tokens,
                                                  size_t count);
TVMR_API tvmr_status tvmr_generator_encode_audio(tvmr_generator* generator, const float* samples,
                                                 size_t count);
/* Evaluates the tokens and adds all of them to the history, or else none. */
TVMR_API tvmr_status tvmr_generator_append(tvmr_generator* generator, const int32_t* tokens,
                                           size_t count);
/* As append, but one token at a time, and writes the natural logarithm of each one's probability.
 * The history must not be empty. */
TVMR_API tvmr_status tvmr_generator_score(tvmr_generator* generator, const int32_t* tokens,
                                          size_t count, float* log_probabilities);
/* Continues the history, and writes the TVMR_END that stopped it. A cancel is no failure here.
 * `options`, `on_token` and `end` may be NULL. */
TVMR_API tvmr_status tvmr_generator_generate(tvmr_generator* generator,
                                             const tvmr_generate_options* options,
                                             tvmr_token_callback on_token, void* user_data,
                                             int32_t* end);
/* The `vocabulary` logits of the next token. They are valid until the next call that changes the
 * generator, and so are the tokens of the history. */
TVMR_API tvmr_status tvmr_generator_logits(tvmr_generator* generator, const float** logits);
TVMR_API tvmr_status tvmr_generator_history(const tvmr_generator* generator, const int32_t** tokens,
                                            size_t* count);

/* Keeps the first `length` tokens of the history, and what was encoded. */
TVMR_API tvmr_status tvmr_generator_rewind(tvmr_generator* generator, size_t length);
/* Forgets both. */
TVMR_API tvmr_status tvmr_generator_reset(tvmr_generator* generator);
/* Seeds the sampler, which each sampled token then advances. Otherwise the system seeds it. */
TVMR_API tvmr_status tvmr_generator_seed(tvmr_generator* generator, uint64_t seed);

/* Ends the encode, append, score, generate or logits in progress before its next step. If there is
 * none it ends the next one, unless it is withdrawn first. Any thread or signal handler may call
 * these two while the generator lives. NULL is ignored. */
TVMR_API void tvmr_generator_cancel(tvmr_generator* generator);
TVMR_API void tvmr_generator_withdraw_cancel(tvmr_generator* generator);

#ifdef __cplusplus
}
#endif

#endif /* TVM_RUNNER_H_ */
