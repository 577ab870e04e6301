// The packets of TVM's RPC protocol 0.8.0. A packet is a u64 length, an i32 code and a body.
#ifndef TVMDEPLOY_TOOLS_RPC_WIRE_H_
#define TVMDEPLOY_TOOLS_RPC_WIRE_H_

#include <tvm/ffi/c_api.h>

#include <string>
#include <vector>

#include "base/byte_reader.h"
#include "tvmdeploy/tensor.h"

namespace tvmdeploy::rpc {

inline constexpr uint64_t kMaxPacketBytes = uint64_t{1} << 30;
inline constexpr int32_t kMaxArguments = 4096;

enum class Code : int32_t {
  kShutdown = 1,
  kInitServer,
  kCall,
  kReturn,
  kException,
  kCopyFromRemote,
  kCopyToRemote,
  kCopyAck,
  kGetGlobalFunction,
  kFreeHandle,
  kSetDevice,
  kGetAttribute,
  kAllocate,
  kFree,
  kSynchronize,
  kCopyAmongRemote,
  kAllocateTensor,
};

// A tensor as a client describes it. Nothing says yet that its address is ours.
struct RemoteTensor {
  uint64_t address = 0;
  uint64_t byte_offset = 0;
  DLDevice device = {};
  DLDataType dtype = {};
  Shape shape;
  size_t byte_count = 0;  // At most kMaxTensorBytes.
};

struct Value {
  int32_t type = kTVMFFINone;  // Every kind of string or bytes becomes kTVMFFIRawStr.
  int64_t bits = 0;            // A number, a handle, a device or a dtype.
  ByteSpan bytes;              // Points into the packet.
  RemoteTensor tensor;
};

// Readers and accessors throw FormatError.
RemoteTensor ReadTensor(ByteReader& reader);

class Arguments {
 public:
  explicit Arguments(ByteReader& reader);

  const std::vector<Value>& values() const { return values_; }
  int64_t Integer(size_t index) const { return At(index, kTVMFFIInt).bits; }
  uint64_t Handle(size_t index) const;
  int32_t DeviceType(size_t index) const;
  ByteSpan Bytes(size_t index) const { return At(index, kTVMFFIRawStr).bytes; }
  std::string Text(size_t index) const { return std::string(Bytes(index).text()); }
  const RemoteTensor& Tensor(size_t index) const { return At(index, kTVMFFIDLTensorPtr).tensor; }

 private:
  const Value& At(size_t index, int32_t type) const;

  std::vector<Value> values_;
};

// An encoded value, and the type that a function's caller is to make of it.
struct Result {
  static Result None();
  static Result Integer(int64_t value);
  static Result Handle(uint64_t handle, int32_t type = kTVMFFIOpaquePtr);
  static Result Bytes(ByteSpan bytes);

  int32_t type;
  std::string encoded;
};

// Whole packets. A function's result travels with its type, and that of any other request alone.
std::string FunctionReply(const Result& result);
std::string RequestReply(const Result& result);
std::string CopyReply(ByteSpan bytes);
std::string ExceptionReply(std::string_view message);

template <class T>
std::string Encode(T value) {
  return std::string(reinterpret_cast<const char*>(&value), sizeof(value));
}

// False if the stream ends or fails first, or if it takes longer than a `timeout_ms` above 0.
[[nodiscard]] bool ReadExactly(int descriptor, void* destination, size_t size, int timeout_ms = 0);

}  // namespace tvmdeploy::rpc

#endif  // TVMDEPLOY_TOOLS_RPC_WIRE_H_
