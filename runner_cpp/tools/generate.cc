#include "generate.h"

#include <unistd.h>

#include <cerrno>
#include <cmath>
#include <cstdio>
#include <cstring>
#include <new>

#include "base/stopwatch.h"
#include "json_text.h"
#include "measure.h"
#include "peak_memory.h"
#include "request_queue.h"
#include "runtime/program.h"
#include "secrecy.h"

namespace tvmdeploy {
namespace {

using Members = std::vector<JsonMember>;
using Op = Request::Op;

constexpr int kSchema = 1;

std::string JsonBase64(ByteSpan bytes) {
  constexpr char kDigits[] = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
  std::string text = "\"";
  for (size_t at = 0; at < bytes.size; at += 3) {
    uint32_t group = 0;
    for (size_t i = at; i < at + 3; ++i) group = group << 8 | (i < bytes.size ? bytes.data[i] : 0);
    for (size_t i = 0; i < 4; ++i)
      text += at + i <= bytes.size ? kDigits[group >> (18 - 6 * i) & 63] : '=';
  }
  return text + "\"";
}

std::string JsonLogProbability(float value) {
  if (std::isinf(value)) return "-1e999";  // JSON has no other spelling of minus infinity.
  char text[32];
  std::snprintf(text, sizeof(text), "%.9g", value);
  return text;
}

std::string PhaseJson(const PhaseCost& cost, const Session* session, bool is_profiled) {
  Members members = {
      {"runs", Concat(cost.runs)}, {"tokens", Concat(cost.tokens)}, {"ms", JsonMs(cost.ms)}};
  std::vector<KernelTime> kernels;
  for (size_t step = 0; step < cost.steps.size(); ++step) {
    kernels.push_back({session->steps()[step], cost.steps[step].ms, cost.steps[step].calls});
    kernels.back().step.flops = cost.steps[step].flops;
  }
  if (is_profiled) members.emplace_back("kernels", JsonList(kernels, KernelJson));
  return JsonObject(members);
}

std::vector<const Plan*> PlansOf(const GenerativeModel& model) {
  std::vector<const Plan*> plans = {&model.decoder().plan()};
  if (model.encoder() != nullptr) plans.push_back(&model.encoder()->plan());
  return plans;
}

class Server {
 public:
  Server(const Options& options, const PackageOpener& opener)
      : is_profiled_(options.profile),
        pool_(StartThreads(options)),
        program_(std::make_shared<Program>(
            opener.Open(*pool_), *pool_,
            ProgramOptions{options.verify_weights, OpenClOptionsOf(options)})),
        generator_(program_, *pool_, SessionOptionsOf(options)),
        peak_(program_->package(), PlansOf(generator_.model())) {
    if (options.seed) generator_.Seed(*options.seed);
    generator_.WarmUp();
    generator_.ClearCosts(is_profiled_);
    load_ms_ = since_start_.ElapsedMs();
  }

  void Serve() {
    const GenerationDescription& description = generator_.model().description();
    Members ready = Setup();
    ready.emplace_back("context", Concat(description.context));
    ready.emplace_back("chunk", Concat(description.chunk));
    ready.emplace_back("vocabulary", Concat(description.vocabulary));
    Send("ready", std::move(ready));
    RequestQueue queue(generator_);
    while (const std::optional<Request> request = queue.Take()) Answer(*request);
  }

 private:
  // False if nobody listens any more.
  static bool Write(std::string_view line) {
    return std::fwrite(line.data(), 1, line.size(), stdout) == line.size() &&
           std::fflush(stdout) == 0;
  }

  static void Send(const char* event, Members members) {
    members.insert(members.begin(), {"event", JsonString(event)});
    if (Write(JsonObject(members) + "\n")) return;
    Fail(ErrorKind::kDevice, "Cannot write a reply: ", std::strerror(errno),
         ". Read standard output until rtvm ends.");
  }

  void Answer(const Request& request) {
    const Stopwatch stopwatch;
    const char* event = "done";
    Members members;
    const auto refuse = [&](ErrorKind kind, const char* message) {
      event = "error";
      members = {{"status", Concat(static_cast<int>(kind))},
                 {"message", JsonString(Printable(message))}};
    };
    try {
      if (request.refusal) throw *request.refusal;
      members = Perform(request);
      members.emplace_back("ms", JsonMs(stopwatch.ElapsedMs()));
    } catch (const Error& error) {
      refuse(error.kind(), error.what());
    } catch (const std::bad_alloc&) {
      refuse(ErrorKind::kDevice, "The device ran out of memory. Free some.");
    }
    members.emplace_back("length", Concat(generator_.history().size()));
    Send(event, std::move(members));
  }

  Members Perform(const Request& request) {
    if (request.op == Op::kGenerate) return Generate(request);
    if (request.op == Op::kReport) return {{"report", Report(request.clear)}};
    if (request.op == Op::kScore) {
      std::vector<float> values(request.tokens->size());
      generator_.Score(*request.tokens, values.data());
      return {{"log_probabilities", JsonList(values, JsonLogProbability)}};
    }
    if (request.op == Op::kLogits) {
      const size_t size = generator_.model().description().vocabulary * sizeof(float);
      return {
          {"logits", JsonBase64({reinterpret_cast<const uint8_t*>(generator_.Logits()), size})}};
    }
    if (request.op == Op::kEncode) Encode(request);
    if (request.op == Op::kAppend) generator_.Append(*request.tokens);
    if (request.op == Op::kRewind) generator_.Rewind(request.length);
    if (request.op == Op::kReset) generator_.Reset();
    return {};
  }

  void Encode(const Request& request) {
    if (request.tokens) return generator_.Encode(*request.tokens);
    if (request.file.empty())
      return generator_.Encode(request.samples.data(), request.samples.size());
    const MappedFile file(request.file, "audio file");
    const ByteSpan bytes = file.bytes();
    if (bytes.size % sizeof(float) != 0) {
      Fail(ErrorKind::kBadInput, "The audio file ", Quote(request.file), " has ", bytes.size,
           " bytes. Give one that holds only float32 samples.");
    }
    generator_.Encode(reinterpret_cast<const float*>(bytes.data), bytes.size / sizeof(float));
  }

  Members Generate(const Request& request) {
    constexpr const char* kReasons[] = {"", "stop_token", "max_tokens", "context_full",
                                        "cancelled"};
    GenerateOptions options{request.max_tokens, request.sampling, {}, {}};
    if (request.stop_tokens) options.stop_tokens = Tokens(*request.stop_tokens);
    if (request.allowed_tokens) options.allowed_tokens = Tokens(*request.allowed_tokens);
    if (request.seed) generator_.Seed(*request.seed);
    const Stopwatch stopwatch;
    Members members;
    const Ending ending = generator_.Generate(options, [&](Token token) {
      if (members.empty()) members.emplace_back("first_token_ms", JsonMs(stopwatch.ElapsedMs()));
      char line[48];
      std::snprintf(line, sizeof(line), "{\"event\": \"token\", \"token\": %d}\n", token);
      return Write(line);
    });
    members.emplace_back("reason", JsonString(kReasons[static_cast<int>(ending)]));
    return members;
  }

  Members Setup() const {
    const Session& decoder = generator_.model().decoder();
    return {{"schema", Concat(kSchema)},
            {"device", JsonString(DeviceName(decoder.status().device))},
            {"variant", JsonString(decoder.status().variant)},
            {"threads", Concat(pool_->threads())},
            {"load_ms", LoadJson(decoder.load_times(), load_ms_)}};
  }

  std::string Report(bool clears) {
    const GenerativeModel& model = generator_.model();
    const GenerationCosts& costs = generator_.costs();
    Members members = Setup();
    members.emplace_back("peak_rss_bytes", Concat(peak_.Bytes()));
    members.emplace_back("encode", PhaseJson(costs.encode, model.encoder(), is_profiled_));
    members.emplace_back("prefill", PhaseJson(costs.prefill, &model.decoder(), is_profiled_));
    members.emplace_back("decode", PhaseJson(costs.decode, &model.decoder(), is_profiled_));
    if (clears) generator_.ClearCosts(is_profiled_);
    return JsonObject(members);
  }

  const Stopwatch since_start_;
  const bool is_profiled_;
  const std::unique_ptr<ThreadPool> pool_;
  const std::shared_ptr<const Program> program_;
  Generator generator_;
  const PeakMemory peak_;
  double load_ms_ = 0;
};

}  // namespace

void ServeGeneration(const Options& options) {
  const PackageOpener opener(options);
  Server(options, opener).Serve();
}

}  // namespace tvmdeploy
