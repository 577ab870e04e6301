#include "rpc_wire.h"

#include <poll.h>
#include <unistd.h>

#include <cerrno>

#include "base/stopwatch.h"

namespace tvmdeploy::rpc {
namespace {

Value ReadValue(ByteReader& reader) {
  Value value;
  value.type = reader.Read<int32_t>();
  switch (value.type) {
    case kTVMFFINone:
      break;
    case kTVMFFIInt:
    case kTVMFFIBool:
    case kTVMFFIFloat:
    case kTVMFFIOpaquePtr:
    case kTVMFFIDataType:
    case kTVMFFIDevice:
      value.bits = reader.Read<int64_t>();
      break;
    case kTVMFFIFunction:
    case kTVMFFIModule:
      value.type = kTVMFFIOpaquePtr;
      value.bits = reader.Read<int64_t>();
      break;
    case kTVMFFIDLTensorPtr:
      value.tensor = ReadTensor(reader);
      break;
    case kTVMFFISmallStr:
    case kTVMFFISmallBytes:
    case kTVMFFIStr:
    case kTVMFFIBytes:
      reader.Skip(sizeof(uint32_t));  // Objects state their type a second time.
      [[fallthrough]];
    case kTVMFFIRawStr:
    case kTVMFFIByteArrayPtr:
      value.type = kTVMFFIRawStr;
      value.bytes = reader.Take(reader.Read<uint64_t>());
      break;
    default:
      Malformed("it has an argument of the unknown type ", value.type);
  }
  return value;
}

std::string Packet(Code code, std::string_view head, std::string_view rest) {
  std::string packet = Encode<uint64_t>(sizeof(code) + head.size() + rest.size()) + Encode(code);
  return packet.append(head).append(rest);
}

std::string EncodeBlob(int32_t type, std::string_view bytes) {
  return (Encode(type) + Encode<uint64_t>(bytes.size())).append(bytes);
}

}  // namespace

RemoteTensor ReadTensor(ByteReader& reader) {
  RemoteTensor tensor;
  tensor.address = reader.Read<uint64_t>();
  // An enum may not hold just any number, so the device's type is checked as an integer.
  if (reader.Read<int32_t>() != kDLCPU) Malformed("it has a tensor that is not on the CPU");
  tensor.device = {kDLCPU, reader.Read<int32_t>()};
  const auto rank = reader.Read<uint32_t>();
  if (rank > kMaxRank) Malformed("it has a tensor of more than ", kMaxRank, " dimensions");
  tensor.dtype = reader.Read<DLDataType>();
  uint64_t bytes = (tensor.dtype.bits * tensor.dtype.lanes + 7) / 8;
  for (uint32_t axis = 0; axis < rank; ++axis) {
    const int64_t extent = tensor.shape.emplace_back(reader.Read<int64_t>());
    if (extent < 0 || (extent != 0 && bytes > kMaxTensorBytes / static_cast<uint64_t>(extent))) {
      Malformed("it has a tensor of an impossible size");
    }
    bytes *= extent;
  }
  tensor.byte_count = static_cast<size_t>(bytes);
  tensor.byte_offset = reader.Read<uint64_t>();
  return tensor;
}

Arguments::Arguments(ByteReader& reader) {
  const auto count = reader.Read<int32_t>();
  if (count < 0 || count > kMaxArguments) Malformed("it has ", count, " arguments");
  for (int32_t i = 0; i < count; ++i) values_.push_back(ReadValue(reader));
}

const Value& Arguments::At(size_t index, int32_t type) const {
  if (index >= values_.size() || values_[index].type != type) {
    Malformed("its argument ", index, " is missing or of the wrong type");
  }
  return values_[index];
}

uint64_t Arguments::Handle(size_t index) const {
  const bool is_null = index < values_.size() && values_[index].type == kTVMFFINone;
  return is_null ? 0 : At(index, kTVMFFIOpaquePtr).bits;
}

int32_t Arguments::DeviceType(size_t index) const {
  return static_cast<int32_t>(At(index, kTVMFFIDevice).bits & 0xFFFFFFFF);
}

Result Result::None() { return {kTVMFFINone, Encode<int32_t>(kTVMFFINone)}; }

Result Result::Integer(int64_t value) {
  return {kTVMFFIInt, Encode<int32_t>(kTVMFFIInt) + Encode(value)};
}

Result Result::Handle(uint64_t handle, int32_t type) {
  return {type, Encode<int32_t>(kTVMFFIOpaquePtr) + Encode(handle)};
}

Result Result::Bytes(ByteSpan bytes) {
  return {kTVMFFIBytes, EncodeBlob(kTVMFFIByteArrayPtr, bytes.text())};
}

std::string FunctionReply(const Result& result) {
  return Packet(Code::kReturn, Encode<int32_t>(2) + Result::Integer(result.type).encoded,
                result.encoded);
}

std::string RequestReply(const Result& result) {
  return Packet(Code::kReturn, Encode<int32_t>(1), result.encoded);
}

std::string CopyReply(ByteSpan bytes) { return Packet(Code::kCopyAck, "", bytes.text()); }

std::string ExceptionReply(std::string_view message) {
  return Packet(Code::kException, Encode<int32_t>(1), EncodeBlob(kTVMFFIRawStr, message));
}

bool ReadExactly(int descriptor, void* destination, size_t size, int timeout_ms) {
  const Stopwatch stopwatch;
  for (size_t done = 0; done < size;) {
    if (timeout_ms > 0) {
      pollfd readable{descriptor, POLLIN, 0};
      const int left_ms = timeout_ms - static_cast<int>(stopwatch.ElapsedMs());
      if (left_ms <= 0 || poll(&readable, 1, left_ms) <= 0) return false;
    }
    const ssize_t count = read(descriptor, static_cast<uint8_t*>(destination) + done, size - done);
    if (count == 0 || (count < 0 && errno != EINTR)) return false;
    if (count > 0) done += count;
  }
  return true;
}

}  // namespace tvmdeploy::rpc
