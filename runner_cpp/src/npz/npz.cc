#include "npz/npz.h"

#include <algorithm>

#include "base/file.h"
#include "base/text.h"
#include "npz/convert.h"
#include "npz/npy.h"
#include "npz/zip.h"

namespace tvmdeploy {
namespace {

constexpr std::string_view kSuffix = ".npy";
constexpr char kSaveAgain[] = "Save the inputs by name with numpy.savez.";

std::string DescribeInputs(const std::vector<TensorInfo>& inputs) {
  if (inputs.empty()) return "The model has no inputs";
  return "The model's inputs are " + Join(inputs, [](const TensorInfo& input) {
           return Concat(Quote(input.name), " (", input.text(), ")");
         });
}

// The member for each input.
std::vector<const ZipMember*> MatchMembers(const std::string& path,
                                           const std::vector<ZipMember>& members,
                                           const std::vector<TensorInfo>& inputs) {
  std::vector<const ZipMember*> matches(inputs.size());
  for (const ZipMember& member : members) {
    std::string_view name = member.name;
    if (EndsWith(name, kSuffix)) name.remove_suffix(kSuffix.size());
    const auto input = std::find_if(inputs.begin(), inputs.end(),
                                    [&](const TensorInfo& info) { return info.name == name; });
    if (input == inputs.end()) {
      Fail(ErrorKind::kBadInput, Quote(path), " holds ", Quote(name), ", which is not an input. ",
           DescribeInputs(inputs), ". Rename or remove that array.");
    }
    const ZipMember*& match = matches[input - inputs.begin()];
    if (match != nullptr) Malformed("it holds ", Quote(name), " twice");
    match = &member;
  }
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (matches[i] == nullptr) {
      Fail(ErrorKind::kBadInput, Quote(path), " lacks the input ", Quote(inputs[i].name), ". ",
           DescribeInputs(inputs), ". Save an array for each.");
    }
  }
  return matches;
}

Array ReadInput(const std::string& path, const ZipMember& member, const TensorInfo& input,
                size_t open_limit) {
  const std::string subject = Concat("the input ", Quote(input.name), " in ", Quote(path));
  Buffer storage;
  NpyHeader header;
  ByteSpan content;
  try {
    // The header comes first, so that the model and not the file bounds what is decompressed.
    header = ReadNpyHeader(member.Read(kMaxNpyHeaderBytes, storage));
    if (input.is_open()) {
      RequireShape(input, header.type.shape);
      const size_t bytes = TensorType{input.type.dtype, header.type.shape}.byte_count();
      if (bytes > open_limit) {
        Fail(ErrorKind::kBadInput, "At ", bytes, " bytes, ", subject,
             " passes the memory limit of ", open_limit,
             ". Use a smaller one, or raise the limit (--memory-limit).");
      }
    } else if (header.type.shape != input.type.shape) {
      Fail(ErrorKind::kBadInput, "The shape of ", subject, " is ", ShapeText(header.type.shape),
           ", and the model takes ", ShapeText(input.type.shape),
           ". Reshape it, or compile the model with other --input-shapes.");
    }
    const size_t size = header.size + header.type.byte_count();
    if (member.size != size)
      Malformed("it has ", member.size, " bytes, and its shape needs ", size);
    content = member.Read(size, storage);
  } catch (const FormatError& error) {
    Fail(ErrorKind::kBadInput, "Cannot read ", subject, ": ", error.what(), ". ", kSaveAgain);
  }

  Buffer converted(TensorType{input.type.dtype, header.type.shape}.byte_count());
  try {
    ConvertArray(header, content.data + header.size, input.type.dtype, converted.data());
  } catch (const FormatError& error) {
    Fail(ErrorKind::kBadInput, "Cannot convert ", subject, " from ", header.type.dtype.name(), ": ",
         error.what(), ". Save it as ", input.type.dtype.name(), ".");
  }
  return {header.type.shape, std::move(converted)};
}

}  // namespace

std::vector<Array> ReadNpzInputs(const std::string& path, const std::vector<TensorInfo>& inputs,
                                 size_t open_limit) {
  return ReadNpzInputs(MappedFile(path, "input file").bytes(), path, inputs, open_limit);
}

std::vector<Array> ReadNpzInputs(ByteSpan file, const std::string& path,
                                 const std::vector<TensorInfo>& inputs, size_t open_limit) {
  try {
    const std::vector<ZipMember> members = ReadZip(file);
    const std::vector<const ZipMember*> matches = MatchMembers(path, members, inputs);
    std::vector<Array> arrays;
    for (size_t i = 0; i < inputs.size(); ++i)
      arrays.push_back(ReadInput(path, *matches[i], inputs[i], open_limit));
    return arrays;
  } catch (const FormatError& error) {
    Fail(ErrorKind::kBadInput, Quote(path), " is not a usable npz file: ", error.what(), ". ",
         kSaveAgain);
  }
}

void WriteNpz(const std::string& path, const std::vector<NamedArray>& arrays) {
  AtomicFile file(path);
  ZipWriter writer(file);
  for (const NamedArray& array : arrays) {
    TensorType type = array.info.type;
    ByteSpan data = array.data;
    Buffer widened;
    if (type.dtype.kind == DType::kBFloat) {
      type.dtype = {DType::kFloat, 4};
      widened = Buffer(type.byte_count());
      ConvertArray(NpyHeader{array.info.type}, data.data, type.dtype, widened.data());
      data = widened.bytes();
    }
    writer.Add(Concat(array.info.name, kSuffix), AsBytes(WriteNpyHeader(type)), data);
  }
  writer.Finish();
  file.Commit();
}

}  // namespace tvmdeploy
