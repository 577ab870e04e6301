// The C API's generators. The minimal build has minimal/left_out.cc in the place of this file.
#include "api/app_session.h"
#include "api/boundary.h"
#include "base/text.h"
#include "generation/generator.h"

using namespace tvmdeploy;

static_assert(static_cast<int>(Source::kAudio) == TVMR_SOURCE_AUDIO &&
              static_cast<int>(Ending::kCancelled) == TVMR_END_CANCELLED);

struct tvmr_generator {
  tvmr_generator(const tvmr_session& loaded, const SessionOptions& options)
      : environment(loaded.environment()),
        core(loaded.core().program(), environment->pool(), options) {
    for (const auto& file : core.model().description().files) files.push_back(file.name.c_str());
  }

  const std::shared_ptr<const Environment> environment;
  Generator core;
  std::vector<const char*> files;
  bool is_generating = false;
};

namespace {

// For the calls that change a generator.
Generator& Idle(tvmr_generator* generator) {
  if (Need(generator, "generator").is_generating) {
    Fail(ErrorKind::kUsage, "A callback may not change its generator. End the generation first.");
  }
  return generator->core;
}

Tokens TokensOf(const int32_t* tokens, size_t count, const char* name = "tokens") {
  if (count != 0) RequireNonNull(tokens, name);
  return {tokens, count};
}

GenerateOptions GenerateOptionsOf(const tvmr_generate_options& given) {
  if (given.reserved != 0) RefuseNewerOption();
  GenerateOptions options;
  if (given.max_tokens != 0) options.max_tokens = given.max_tokens;
  if (const tvmr_sampling* each = given.sampling) {
    options.sampling = {each->temperature, each->top_k, each->top_p == 0 ? 1 : each->top_p};
  }
  const Tokens stops = TokensOf(given.stop_tokens, given.stop_token_count, "stop_tokens");
  if (stops.data != nullptr) options.stop_tokens = stops;
  if (given.ignore_stop_tokens != 0) options.stop_tokens = Tokens();
  const Tokens allowed =
      TokensOf(given.allowed_tokens, given.allowed_token_count, "allowed_tokens");
  if (allowed.data != nullptr) options.allowed_tokens = allowed;
  return options;
}

}  // namespace

tvmr_status tvmr_generator_create(const tvmr_session* loaded, tvmr_generator** generator) {
  return Guard([&] {
    Need(generator, "generator") = nullptr;
    const SessionStatus& status = Need(loaded, "loaded").core().status();
    const ScopedAllocator allocator(loaded->environment()->allocator());
    *generator =
        new tvmr_generator(*loaded, {status.device, "", status.variant, loaded->memory_limit});
  });
}

void tvmr_generator_release(tvmr_generator* generator) { delete generator; }

tvmr_status tvmr_generator_get_info(const tvmr_generator* generator, tvmr_generator_info* info) {
  return Guard([&] {
    const GenerativeModel& model = Need(generator, "generator").core.model();
    const GenerationDescription& description = model.description();
    const Sampling& sampling = description.sampling;
    tvmr_generator_info ours = {};
    ours.context = description.context;
    ours.vocabulary = description.vocabulary;
    ours.max_source = static_cast<size_t>(model.source_range().max);
    ours.stop_tokens = description.stop_tokens.data();
    ours.stop_token_count = description.stop_tokens.size();
    ours.files = generator->files.data();
    ours.file_count = generator->files.size();
    ours.sampling = {sampling.temperature, sampling.top_k, sampling.top_p};
    ours.source = static_cast<int32_t>(description.source);
    WriteStruct(&ours, sizeof(ours), info);
  });
}

tvmr_status tvmr_generator_file(const tvmr_generator* generator, const char* name,
                                const void** data, size_t* size) {
  return Guard([&] {
    const ByteSpan file = Need(generator, "generator").core.model().File(&Need(name, "name"));
    Need(data, "data") = file.data;
    Need(size, "size") = file.size;
  });
}

tvmr_status tvmr_generator_encode_tokens(tvmr_generator* generator, const int32_t* tokens,
                                         size_t count) {
  return Guard([&] { Idle(generator).Encode(TokensOf(tokens, count)); });
}

tvmr_status tvmr_generator_encode_audio(tvmr_generator* generator, const float* samples,
                                        size_t count) {
  return Guard([&] {
    if (count != 0) RequireNonNull(samples, "samples");
    Idle(generator).Encode(samples, count);
  });
}

tvmr_status tvmr_generator_append(tvmr_generator* generator, const int32_t* tokens, size_t count) {
  return Guard([&] { Idle(generator).Append(TokensOf(tokens, count)); });
}

tvmr_status tvmr_generator_score(tvmr_generator* generator, const int32_t* tokens, size_t count,
                                 float* log_probabilities) {
  return Guard([&] {
    if (count != 0) RequireNonNull(log_probabilities, "log_probabilities");
    Idle(generator).Score(TokensOf(tokens, count), log_probabilities);
  });
}

tvmr_status tvmr_generator_generate(tvmr_generator* generator, const tvmr_generate_options* options,
                                    tvmr_token_callback on_token, void* user_data, int32_t* end) {
  return Guard([&] {
    Generator& core = Idle(generator);
    struct Busy {
      ~Busy() { flag = false; }
      bool& flag;
    } const busy{generator->is_generating = true};
    const Ending ending =
        core.Generate(GenerateOptionsOf(ReadOptions(options)), [on_token, user_data](Token token) {
          return on_token == nullptr || on_token(user_data, token) == 0;
        });
    if (end != nullptr) *end = static_cast<int32_t>(ending);
  });
}

tvmr_status tvmr_generator_logits(tvmr_generator* generator, const float** logits) {
  return Guard([&] { Need(logits, "logits") = Idle(generator).Logits(); });
}

tvmr_status tvmr_generator_history(const tvmr_generator* generator, const int32_t** tokens,
                                   size_t* count) {
  return Guard([&] {
    const std::vector<Token>& history = Need(generator, "generator").core.history();
    Need(tokens, "tokens") = history.data();
    Need(count, "count") = history.size();
  });
}

tvmr_status tvmr_generator_rewind(tvmr_generator* generator, size_t length) {
  return Guard([&] { Idle(generator).Rewind(length); });
}

tvmr_status tvmr_generator_reset(tvmr_generator* generator) {
  return Guard([&] { Idle(generator).Reset(); });
}

tvmr_status tvmr_generator_seed(tvmr_generator* generator, uint64_t seed) {
  return Guard([&] { Idle(generator).Seed(seed); });
}

void tvmr_generator_cancel(tvmr_generator* generator) {
  if (generator != nullptr) generator->core.SetCancelled(true);
}

void tvmr_generator_withdraw_cancel(tvmr_generator* generator) {
  if (generator != nullptr) generator->core.SetCancelled(false);
}
