#include "generation/model.h"

#include <algorithm>

#include "base/stopwatch.h"
#include "base/text.h"
#include "package/package_error.h"
#include "runtime/program.h"

namespace tvmdeploy {
namespace {

constexpr DType kInt64 = {DType::kInt, 8}, kFloat32 = {DType::kFloat, 4};

GenerationDescription DescriptionOf(const Program& program) {
  const std::string& package = program.package().name;
  const std::string& text = program.manifest().generation;
  if (text.empty() || text == "null") {
    Fail(ErrorKind::kBadInput, "The package ", Quote(package),
         " does not generate tokens. Run it instead, or compile a language or speech model from "
         "its folder.");
  }
  return ReadPackageFile(package, "metadata.generation in mod.json",
                         [&] { return ReadGeneration(JsonDocument(text)); });
}

size_t FindTensor(const std::vector<TensorInfo>& infos, const char* name, DType dtype,
                  size_t rank) {
  for (size_t index = 0; index < infos.size(); ++index) {
    const TensorInfo& info = infos[index];
    if (info.name == name && info.type.dtype == dtype && info.type.shape.size() == rank) {
      return index;
    }
  }
  Malformed("a method lacks the ", dtype.name(), " tensor '", name, "' of rank ", rank);
}

Dimension LengthOf(const TensorInfo& vector) {
  const int64_t extent = vector.type.shape[0];
  return vector.is_open() ? vector.axes[0] : Dimension{"", extent, extent, extent};
}

ByteSpan BytesOf(const int64_t* values, size_t count) {
  return {reinterpret_cast<const uint8_t*>(values), count * sizeof(*values)};
}

}  // namespace

GenerativeModel::GenerativeModel(const std::shared_ptr<const Program>& program, ThreadPool& pool,
                                 SessionOptions options)
    : description_(DescriptionOf(*program)), chunk_(description_.chunk) {
  if (description_.source != Source::kNone) {
    options.method = "encode";
    encoder_ = std::make_unique<Session>(program, pool, options);
  }
  options.method = "decode";
  options.state_owner = encoder_.get();
  decoder_ = std::make_unique<Session>(program, pool, options);
  ReadPackageFile(program->package().name, "mod.json", [&] { CheckPackage(); });
}

void GenerativeModel::CheckPackage() {
  const std::vector<TensorInfo>& inputs = decoder_->inputs();
  tokens_input_ = FindTensor(inputs, "tokens", kInt64, 1);
  position_input_ = FindTensor(inputs, "position", kInt64, 0);
  const Dimension count = LengthOf(inputs[tokens_input_]);
  const TensorType logits = {kFloat32, {static_cast<int64_t>(description_.vocabulary)}};
  if (inputs.size() != (encoder_ ? 3 : 2) || !count.Allows(1) ||
      !count.Allows(static_cast<int64_t>(description_.chunk)) ||
      FindTensor(decoder_->outputs(), "logits", kFloat32, 1) != 0 ||
      decoder_->outputs()[0].type != logits || decoder_->VariableAxis(0)) {
    Malformed("the method 'decode' does not fit metadata.generation");
  }
  if (encoder_) {
    source_length_input_ = FindTensor(inputs, "source_length", kInt64, 0);
    const DType dtype = description_.source == Source::kAudio ? kFloat32 : kInt64;
    if (FindTensor(encoder_->inputs(), "source", dtype, 1) != 0 || encoder_->inputs().size() != 1 ||
        FindTensor(encoder_->outputs(), "source_length", kInt64, 0) != 0) {
      Malformed("the method 'encode' does not fit metadata.generation");
    }
    source_range_ = LengthOf(encoder_->inputs()[0]);
    source_range_.max = std::min<int64_t>(source_range_.max, INT32_MAX);
  }
  for (const GenerationDescription::File& file : description_.files) {
    if (decoder_->program()->params().count(file.tensor) == 0) {
      Malformed("the file ", Quote(file.name), " is not in mod.params");
    }
  }
}

ByteSpan GenerativeModel::File(std::string_view name) const {
  const std::vector<GenerationDescription::File>& files = description_.files;
  for (const GenerationDescription::File& file : files) {
    if (file.name == name) return decoder_->program()->params().find(file.tensor)->second.data;
  }
  const std::string names = Join(files, [](const auto& file) { return Quote(file.name); });
  Fail(ErrorKind::kBadInput, "The package has no file ", Quote(name), ". It has ",
       files.empty() ? "none" : names, ".");
}

void GenerativeModel::Encode(ByteSpan source, size_t count, PhaseCost& cost) {
  encoder_->SetInput(0, source);
  Run(*encoder_, count, cost);
  decoder_->SetInput(source_length_input_, encoder_->OutputBytes(0));
}

void GenerativeModel::Decode(Tokens tokens, size_t position, PhaseCost& cost) {
  std::copy(tokens.begin(), tokens.end(), chunk_.begin());
  const auto start = static_cast<int64_t>(position);
  decoder_->SetInput(tokens_input_, BytesOf(chunk_.data(), tokens.size));
  decoder_->SetInput(position_input_, BytesOf(&start, 1));
  Run(*decoder_, tokens.size, cost);
}

const float* GenerativeModel::logits() const {
  return reinterpret_cast<const float*>(decoder_->OutputBytes(0).data);
}

void GenerativeModel::Run(Session& session, size_t tokens, PhaseCost& cost) {
  const Stopwatch stopwatch;
  cost.steps.empty() ? session.Run() : session.RunTimed(step_costs_);
  cost.ms += stopwatch.ElapsedMs();
  cost.tokens += static_cast<int64_t>(tokens);
  ++cost.runs;
  for (size_t step = 0; step < cost.steps.size(); ++step) {
    StepCost& total = cost.steps[step];
    const StepCost& added = step_costs_[step];
    total.ms += added.ms;
    total.calls += added.calls;
    if (__builtin_add_overflow(total.flops, added.flops, &total.flops)) total.flops = INT64_MAX;
  }
}

}  // namespace tvmdeploy
