#include "rpc_kernels.h"

#include <poll.h>

#include <algorithm>
#include <cstring>

#include "base/file.h"
#include "base/stopwatch.h"
#include "benchmark.h"
#include "measure.h"
#include "random_inputs.h"
#include "runtime/kernel_errors.h"

namespace tvmdeploy::rpc {
namespace {

// A stock library does not say how much scratch memory it needs. Untouched pages cost nothing.
constexpr size_t kWorkspaceBytes = size_t{16} << 20;
constexpr int64_t kMaxRepeat = 1 << 20;

std::unique_ptr<Library> OpenLibrary(const std::string& path) {
  const MappedFile file(path, "library");
  try {
    std::unique_ptr<Library> library = LoadLibrary(file.bytes());
    if (library->Find("__TVMBackendParallelBarrier")) Malformed("it needs a parallel barrier");
    return library;
  } catch (const FormatError& error) {
    Fail(ErrorKind::kBadInput, "Cannot load ", Quote(path), ": ", error.what(),
         ". Upload a shared library of CPU kernels for this device, which has no linker.");
  }
}

}  // namespace

uint64_t ClientMemory::Allocate(uint64_t size) {
  if (size > kMaxTensorBytes) Malformed("it asks for ", size, " bytes");
  // Even an empty block needs an address of its own.
  Buffer block(std::max<size_t>(static_cast<size_t>(size), 1));
  const uint64_t address = reinterpret_cast<uintptr_t>(block.data());
  blocks_.emplace(address, std::move(block));
  return address;
}

uint8_t* ClientMemory::Locate(const RemoteTensor& tensor, uint64_t size) const {
  if (auto after = blocks_.upper_bound(tensor.address); after != blocks_.begin()) {
    const auto& [address, block] = *--after;
    const uint64_t start = tensor.address - address;
    if (start <= block.size() && tensor.byte_offset <= block.size() - start &&
        size <= block.size() - start - tensor.byte_offset) {
      return block.data() + start + tensor.byte_offset;
    }
  }
  Malformed("it names memory that this client has not allocated");
}

void ClientMemory::FillRandomly(const RemoteTensor& tensor) const {
  uint8_t* data = Locate(tensor, tensor.byte_count);
  const bool is_half = tensor.dtype.bits == 16,
             is_wide = tensor.dtype.bits == 32 || tensor.dtype.bits == 64;
  // Zeros are valid in every other type, even as indices.
  if (tensor.dtype.code != kDLFloat || !(is_half || is_wide) || tensor.byte_count == 0) {
    std::memset(data, 0, tensor.byte_count);
    return;
  }
  const DType dtype{DType::kFloat, static_cast<uint8_t>(tensor.dtype.bits / 8)};
  const TensorType flat{dtype, {static_cast<int64_t>(tensor.byte_count / dtype.bytes)}};
  std::memcpy(data, RandomInputs({{"", flat}})[0].data.data(), tensor.byte_count);
}

Module::Module(const std::string& path, const ClientMemory& memory, const Options& options)
    : memory_(memory),
      library_(OpenLibrary(path)),
      pool_(StartThreads(options)),
      context_(*pool_, kWorkspaceBytes) {
  ConnectSlots(*library_);
  if (void* slot = library_->Find("__TVMFFIErrorSetRaisedFromCStr")) {
    *static_cast<decltype(&TVMFFIErrorSetRaisedFromCStr)*>(slot) = TVMFFIErrorSetRaisedFromCStr;
  }
}

KernelFunction Module::KernelNamed(const std::string& name) const {
  // Clients ask for a module's entry function by its whole symbol.
  constexpr std::string_view kPrefix = "__tvm_ffi_";
  return FindKernel(*library_, StartsWith(name, kPrefix) ? name.substr(kPrefix.size()) : name);
}

Function Module::Find(const std::string& name) {
  const KernelFunction kernel = KernelNamed(name);
  if (kernel == nullptr) return nullptr;
  return [module = shared_from_this(), kernel](const Arguments& arguments) {
    module->Call(kernel, arguments, 1);
    return Result::None();
  };
}

Function Module::Timer(const Arguments& settings) {
  const std::string name = settings.Text(1);
  const KernelFunction kernel = KernelNamed(name);
  if (kernel == nullptr)
    Malformed("it names the kernel ", Quote(name), ", which the library lacks");
  const int64_t number = settings.Integer(4), repeat = settings.Integer(5);
  if (number < 1 || number > INT32_MAX || repeat < 1 || repeat > kMaxRepeat) {
    Malformed("its number or repeat is out of range");
  }
  const double least_s = static_cast<double>(settings.Integer(6)) / 1000;
  const auto cooldown_ms = static_cast<int>(std::clamp<int64_t>(settings.Integer(8), 0, INT32_MAX));
  const int64_t repeats_to_cooldown = std::max<int64_t>(settings.Integer(9), 1);
  // The only preparation that TVM has is to flush all arguments but the first.
  const bool flushes_all = settings.Integer(10) > 0,
             flushes = flushes_all || !settings.Text(11).empty();

  return [=, module = shared_from_this()](const Arguments& arguments) {
    module->Call(kernel, arguments, 1);
    std::string seconds;
    for (int64_t sample = 1, count = number; sample <= repeat; ++sample) {
      for (size_t i = flushes_all ? 0 : 1; flushes && i < arguments.values().size(); ++i) {
        if (arguments.values()[i].type != kTVMFFIDLTensorPtr) continue;
        const RemoteTensor& tensor = arguments.Tensor(i);
        EvictFromCaches({module->memory_.Locate(tensor, tensor.byte_count), tensor.byte_count});
      }
      double took_s;
      while ((took_s = module->Call(kernel, arguments, count)) < least_s) count *= 2;
      seconds += Encode(took_s / static_cast<double>(count));
      if (cooldown_ms != 0 && sample % repeats_to_cooldown == 0) poll(nullptr, 0, cooldown_ms);
    }
    return Result::Bytes(AsBytes(seconds));
  };
}

double Module::Call(KernelFunction kernel, const Arguments& arguments, int64_t count) {
  std::vector<Value> values = arguments.values();
  std::vector<DLTensor> tensors(values.size());
  std::vector<TVMFFIAny> packed(values.size());
  for (size_t i = 0; i < values.size(); ++i) {
    if (values[i].type == kTVMFFIRawStr) Malformed("it passes text to a kernel");
    packed[i].type_index = values[i].type;
    packed[i].v_int64 = values[i].bits;
    if (values[i].type != kTVMFFIDLTensorPtr) continue;
    RemoteTensor& tensor = values[i].tensor;
    tensors[i] = {memory_.Locate(tensor, tensor.byte_count),
                  tensor.device,
                  static_cast<int32_t>(tensor.shape.size()),
                  tensor.dtype,
                  tensor.shape.data(),
                  nullptr,
                  0};
    packed[i].v_ptr = &tensors[i];
  }
  const Stopwatch stopwatch;
  while (count-- > 0) {
    if (context_.Call(kernel, packed) == KernelStatus::kDone) continue;
    const std::string said = TakeKernelError();
    Fail(ErrorKind::kBadInput, "The kernel failed: ",
         said.empty() ? "it ran out of memory, or an index is out of range" : Printable(said));
  }
  return stopwatch.ElapsedMs() / 1000;
}

}  // namespace tvmdeploy::rpc
