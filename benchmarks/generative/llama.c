// The few calls that the benchmark needs of llama.cpp, without structures, for ctypes.

#include <llama.h>

int peer_quantize(const char* source, const char* destination) {
  llama_model_quantize_params settings = llama_model_quantize_default_params();
  settings.ftype = LLAMA_FTYPE_MOSTLY_Q4_0;
  return (int)llama_model_quantize(source, destination, &settings);
}

struct llama_context* peer_open(const char* path, int context, int threads, int flash_attention) {
  llama_backend_init();
  struct llama_model_params loading = llama_model_default_params();
  // A mapped file would stay in memory beside the weights that are repacked from it.
  loading.load_mode = LLAMA_LOAD_MODE_NONE;
  struct llama_model* model = llama_model_load_from_file(path, loading);
  if (!model) return NULL;
  struct llama_context_params settings = llama_context_default_params();
  settings.n_ctx = settings.n_batch = context;
  settings.n_outputs_max = 1;
  settings.n_threads = settings.n_threads_batch = threads;
  settings.flash_attn_type =
      flash_attention ? LLAMA_FLASH_ATTN_TYPE_ENABLED : LLAMA_FLASH_ATTN_TYPE_DISABLED;
  return llama_init_from_model(model, settings);
}

int peer_vocabulary(struct llama_context* context) {
  return llama_vocab_n_tokens(llama_model_get_vocab(llama_get_model(context)));
}

void peer_rewind(struct llama_context* context, int length) {
  llama_memory_seq_rm(llama_get_memory(context), 0, length, -1);
}

// Returns the last position's logits, or null.
const float* peer_append(struct llama_context* context, llama_token* tokens, int count) {
  if (llama_decode(context, llama_batch_get_one(tokens, count))) return NULL;
  return llama_get_logits_ith(context, -1);
}
