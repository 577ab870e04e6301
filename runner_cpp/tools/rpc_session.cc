#include "rpc_session.h"

#include <cstring>
#include <new>

#include "rpc_functions.h"
#include "rpc_kernels.h"
#include "runtime/cpu_topology.h"

namespace tvmdeploy::rpc {
namespace {

constexpr std::string_view kProtocolVersion = "0.8.0";
constexpr int64_t kExistsAttribute = 0;

// What a client holds on the server. Handles are numbers that we look up, never pointers.
class ClientState {
 public:
  explicit ClientState(const Options& options) : options_(options) {}

  bool has_modules() const { return !modules_.empty(); }

  std::string Answer(Code code, ByteReader& body) {
    switch (code) {
      case Code::kInitServer:
        if (body.Take(body.Read<uint64_t>()).text() != kProtocolVersion) {
          Malformed("it is not of protocol version ", kProtocolVersion);
        }
        if (!Arguments(body).values().empty()) Malformed("it asks for a session constructor");
        return RequestReply(Result::None());
      case Code::kCall: {
        const Function function = Held(functions_, body.Read<uint64_t>());
        return FunctionReply(function(Arguments(body)));
      }
      case Code::kCopyFromRemote: {
        const RemoteTensor source = ReadTensor(body);
        const auto size = body.Read<uint64_t>();
        return CopyReply({memory_.Locate(source, size), static_cast<size_t>(size)});
      }
      case Code::kCopyToRemote: {
        const RemoteTensor destination = ReadTensor(body);
        const ByteSpan bytes = body.Take(body.Read<uint64_t>());
        std::memcpy(memory_.Locate(destination, bytes.size), bytes.data, bytes.size);
        return RequestReply(Result::None());
      }
      default:
        return RequestReply(AnswerSystemCall(code, Arguments(body)));
    }
  }

 private:
  Result AnswerSystemCall(Code code, const Arguments& arguments) {
    switch (code) {
      case Code::kGetGlobalFunction: {
        const Function function = FindGlobal(arguments.Text(0));
        return Result::Handle(function ? Hold(functions_, function) : 0);
      }
      case Code::kFreeHandle:
        functions_.erase(arguments.Handle(0));
        modules_.erase(arguments.Handle(0));
        return Result::None();
      case Code::kSetDevice:
      case Code::kSynchronize:
        return Result::None();
      case Code::kGetAttribute:
        if (arguments.Integer(1) != kExistsAttribute) return Result::None();
        return Result::Integer(arguments.DeviceType(0) == kDLCPU);
      case Code::kAllocate:
        if (arguments.DeviceType(0) != kDLCPU)
          Malformed("it asks for memory that is not the CPU's");
        return Result::Handle(memory_.Allocate(arguments.Integer(1)));
      case Code::kAllocateTensor:
        return Result::Handle(memory_.Allocate(arguments.Tensor(0).byte_count));
      case Code::kFree:
        memory_.Free(arguments.Handle(1));
        return Result::None();
      case Code::kCopyAmongRemote: {
        const size_t size = arguments.Tensor(0).byte_count;
        std::memmove(memory_.Locate(arguments.Tensor(1), size),
                     memory_.Locate(arguments.Tensor(0), size), size);
        return Result::None();
      }
      default:
        Malformed("its code ", static_cast<int32_t>(code), " is unknown");
    }
  }

  Function FindGlobal(const std::string& name) {
    if (name == "tvm.rpc.server.load_module") {
      return [this](const Arguments& arguments) {
        auto module = std::make_shared<Module>(UploadPath(arguments.Text(0)), memory_, options_);
        return Result::Handle(Hold(modules_, std::move(module)), kTVMFFIModule);
      };
    }
    if (name == "tvm.rpc.server.ModuleGetFunction") {
      return [this](const Arguments& arguments) {
        return HoldFunction(Held(modules_, arguments.Handle(0))->Find(arguments.Text(1)));
      };
    }
    if (name == "runtime.RPCTimeEvaluator") {
      return [this](const Arguments& arguments) {
        return HoldFunction(Held(modules_, arguments.Handle(0))->Timer(arguments));
      };
    }
    if (name == "tvm.contrib.random.random_fill_for_measure") {
      return [this](const Arguments& arguments) {
        memory_.FillRandomly(arguments.Tensor(0));
        return Result::None();
      };
    }
    return FindStatelessFunction(name, options_);
  }

  Result HoldFunction(const Function& function) {
    return function ? Result::Handle(Hold(functions_, function), kTVMFFIFunction) : Result::None();
  }

  template <class T>
  uint64_t Hold(std::map<uint64_t, T>& table, T item) {
    table.emplace(++last_handle_, std::move(item));
    return last_handle_;
  }

  template <class T>
  static const T& Held(const std::map<uint64_t, T>& table, uint64_t handle) {
    const auto found = table.find(handle);
    if (found == table.end()) Malformed("its handle ", handle, " is unknown");
    return found->second;
  }

  const Options& options_;
  ClientMemory memory_;
  std::map<uint64_t, std::shared_ptr<Module>> modules_;
  std::map<uint64_t, Function> functions_;
  uint64_t last_handle_ = 0;
};

// The number is the exit code that rtvm would give, which tells the host whose fault it is.
std::string Refusal(ErrorKind kind, const std::string& message) {
  return ExceptionReply(Concat("Error ", static_cast<int>(kind), ": ", message));
}

std::string AnswerOrRefuse(ClientState& state, Code code, ByteReader body) {
  try {
    return state.Answer(code, body);
  } catch (const FormatError& error) {
    return Refusal(ErrorKind::kUsage, Concat("The request is refused: ", error.what(), "."));
  } catch (const Error& error) {
    return Refusal(error.kind(), error.what());
  } catch (const std::bad_alloc&) {
    return Refusal(ErrorKind::kDevice, "The device ran out of memory. Free some.");
  }
}

}  // namespace

void AnswerClient(const FileDescriptor& client, const Options& options) {
  const std::vector<int> cpus = AllowedCpus();
  ClientState state(options);
  Buffer packet;
  for (uint64_t size; ReadExactly(client.get(), &size, sizeof(size));) {
    if (size == 0) continue;
    if (size < sizeof(Code) || size > kMaxPacketBytes) {
      const std::string limit =
          Concat("A packet has 4 to ", kMaxPacketBytes, " bytes, not ", size, ".");
      static_cast<void>(client.WriteAll(AsBytes(Refusal(ErrorKind::kUsage, limit))));
      return;
    }
    if (size > packet.size()) packet = Buffer(static_cast<size_t>(size));
    if (!ReadExactly(client.get(), packet.data(), static_cast<size_t>(size))) return;
    ByteReader body({packet.data(), static_cast<size_t>(size)});
    const auto code = body.Read<Code>();
    if (code == Code::kShutdown) return;
    if (!client.WriteAll(AsBytes(AnswerOrRefuse(state, code, body)))) return;
    // A run narrows this thread to its own cores, and the next one may want others.
    if (!state.has_modules()) RestrictThreadTo(cpus);
  }
}

}  // namespace tvmdeploy::rpc
