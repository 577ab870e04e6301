// The few calls that the benchmark needs of whisper.cpp, without structures, for ctypes.

#include <whisper.h>

struct whisper_context* peer_open(const char* path, int flash_attention) {
  struct whisper_context_params settings = whisper_context_default_params();
  settings.use_gpu = false;
  settings.flash_attn = flash_attention;
  return whisper_init_from_file_with_params(path, settings);
}

// One greedy pass in English, without timestamps or retries. Returns the text, or null.
const char* peer_transcribe(struct whisper_context* context, const float* samples, int count,
                            int threads) {
  struct whisper_full_params settings = whisper_full_default_params(WHISPER_SAMPLING_GREEDY);
  settings.n_threads = threads;
  settings.language = "en";
  settings.no_timestamps = settings.single_segment = true;
  settings.print_progress = false;
  settings.temperature_inc = 0;
  settings.greedy.best_of = 1;
  if (whisper_full(context, settings, samples, count)) return NULL;
  return whisper_full_n_segments(context) ? whisper_full_get_segment_text(context, 0) : "";
}
