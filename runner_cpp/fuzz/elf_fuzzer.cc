// The static runner's ELF parser and loader. Nothing in the loaded library is ever called.
#include <unistd.h>

#include "harness.h"
#include "runtime/elf_loader.h"

namespace tvmdeploy::fuzz {
namespace {

void* FindImport(std::string_view name, bool) {
  static char placeholder;
  return name == "absent" ? nullptr : &placeholder;
}

}  // namespace

void Fuzz(ByteSpan input) {
  const ElfFile file = ReadElf(input);
  Require(!file.segments.empty(), "a library has a segment");
  size_t end = 0;
  for (const ElfFile::Segment& segment : file.segments) {
    RequireWithin(segment.content, input);
    Require(segment.address >= end && segment.content.size <= segment.size,
            "segments ascend and hold their content");
    Require(!(segment.writable && segment.executable), "no code is writable");
    end = segment.address + segment.size;
  }
  for (const ElfFile::Symbol& symbol : file.symbols) RequireWithin(AsBytes(symbol.name), input);
  // ASan does not watch the loader's mapping, so its writes are checked here.
  for (const ElfFile::Relocation& relocation : file.relocations) {
    bool fits = false;
    for (const ElfFile::Segment& segment : file.segments) {
      const size_t offset = relocation.address - segment.address;
      fits |= segment.writable && offset < segment.size && segment.size - offset >= sizeof(void*);
    }
    Require(fits, "a relocation lies in a writable segment");
  }
  LoadElf(file, FindImport, static_cast<size_t>(sysconf(_SC_PAGESIZE)))->Find("compute");
}

}  // namespace tvmdeploy::fuzz
