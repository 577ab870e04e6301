#include "runtime/elf_loader.h"

#include <sys/mman.h>

#include <cerrno>
#include <cstring>
#include <map>

#include "base/memory.h"
#include "base/text.h"

namespace tvmdeploy {
namespace {

[[noreturn]] void FailToMap() {
  const char* cause = std::strerror(errno);
  Fail(ErrorKind::kDevice, "Cannot map mod.so: ", cause,
       ". Free some memory, and check that the device's security policy allows executable memory.");
}

// ARM's instruction cache does not see what was written as data.
void SyncInstructionCache(char* start, char* end) {
#if defined(__aarch64__)
  // The builtin would link zig's compiler-rt, which brings its own memcpy and half of libm.
  uint64_t type;
  asm volatile("mrs %0, ctr_el0" : "=r"(type));
  const auto first = reinterpret_cast<uintptr_t>(start), last = reinterpret_cast<uintptr_t>(end);
  const uintptr_t data_line = uintptr_t{4} << (type >> 16 & 15),
                  code_line = uintptr_t{4} << (type & 15);
  const bool needs_cleaning = (type >> 28 & 1) == 0, needs_invalidating = (type >> 29 & 1) == 0;
  for (uintptr_t at = first & -data_line; needs_cleaning && at < last; at += data_line) {
    asm volatile("dc cvau, %0" : : "r"(at) : "memory");
  }
  asm volatile("dsb ish" ::: "memory");
  for (uintptr_t at = first & -code_line; needs_invalidating && at < last; at += code_line) {
    asm volatile("ic ivau, %0" : : "r"(at) : "memory");
  }
  asm volatile("dsb ish\n isb" ::: "memory");
#else
  __builtin___clear_cache(start, end);
#endif
}

class LoadedElf final : public Library {
 public:
  LoadedElf(const ElfFile& file, ImportFinder find_import, size_t page_size)
      : page_size_(page_size) {
    Reserve(file.segments);
    for (const ElfFile::Segment& segment : file.segments) {
      Protect(segment, PROT_READ | PROT_WRITE);
      std::memcpy(base() + segment.address, segment.content.data, segment.content.size);
    }
    for (const ElfFile::Relocation& relocation : file.relocations) {
      const uintptr_t value = Origin(file, relocation, find_import) + relocation.addend;
      std::memcpy(base() + relocation.address, &value, sizeof(value));
    }
    for (const ElfFile::Segment& segment : file.segments) Seal(segment);
    for (const ElfFile::Symbol& symbol : file.symbols) {
      if (symbol.address) exports_.emplace(symbol.name, AddressOf(*symbol.address));
    }
  }

  void* Find(const std::string& symbol) const override {
    const auto found = exports_.find(symbol);
    return found == exports_.end() ? nullptr : reinterpret_cast<void*>(found->second);
  }

 private:
  char* base() const { return static_cast<char*>(memory_.get()); }
  uintptr_t AddressOf(size_t offset) const { return reinterpret_cast<uintptr_t>(base()) + offset; }

  size_t FirstPage(const ElfFile::Segment& segment) const {
    return segment.address / page_size_ * page_size_;
  }
  size_t PagesEnd(const ElfFile::Segment& segment) const {
    return RoundUp(segment.address + segment.size, page_size_);
  }

  // The gaps between segments stay inaccessible.
  void Reserve(const std::vector<ElfFile::Segment>& segments) {
    size_t end = 0;
    for (const ElfFile::Segment& segment : segments) {
      if (FirstPage(segment) < end) {
        Malformed("it is not aligned for pages of ", page_size_ / 1024, " KB");
      }
      end = PagesEnd(segment);
    }
    void* address = mmap(nullptr, end, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (address == MAP_FAILED) FailToMap();
    memory_ = Mapping(address, Unmapper{end});
  }

  void Protect(const ElfFile::Segment& segment, int protection) {
    const size_t first = FirstPage(segment);
    if (mprotect(base() + first, PagesEnd(segment) - first, protection) != 0) FailToMap();
  }

  uintptr_t Origin(const ElfFile& file, const ElfFile::Relocation& relocation,
                   ImportFinder find_import) const {
    if (!relocation.symbol) return AddressOf(0);
    const ElfFile::Symbol& symbol = file.symbols[*relocation.symbol];
    if (symbol.address) return AddressOf(*symbol.address);
    void* function = find_import(symbol.name, file.soft_float);
    if (function == nullptr && !symbol.weak) {
      Malformed("it imports ", Quote(symbol.name), ", which the static runner lacks");
    }
    return reinterpret_cast<uintptr_t>(function);
  }

  void Seal(const ElfFile::Segment& segment) {
    if (segment.writable) return;
    if (segment.executable) {
      char* code = base() + segment.address;
      SyncInstructionCache(code, code + segment.content.size);
    }
    Protect(segment, segment.executable ? PROT_READ | PROT_EXEC : PROT_READ);
  }

  const size_t page_size_;
  Mapping memory_;
  std::map<std::string, uintptr_t> exports_;
};

}  // namespace

std::unique_ptr<Library> LoadElf(const ElfFile& file, ImportFinder find_import, size_t page_size) {
  return std::make_unique<LoadedElf>(file, find_import, page_size);
}

}  // namespace tvmdeploy
