#ifndef TVMDEPLOY_RUNTIME_ELF_FILE_H_
#define TVMDEPLOY_RUNTIME_ELF_FILE_H_

#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

#include "tvmdeploy/bytes.h"

namespace tvmdeploy {

// A shared library for this CPU, checked so that loading it cannot go outside its own memory.
// Addresses count from the start of that memory. The spans point into the parsed image.
struct ElfFile {
  struct Segment {
    size_t address;
    size_t size;  // At least that of `content`; the rest is zeros.
    ByteSpan content;
    bool writable;
    bool executable;  // Never together with `writable`.
  };

  struct Symbol {
    std::string_view name;
    std::optional<size_t> address;  // Absent for an import.
    bool weak;
  };

  // A pointer in a writable segment: the address of a symbol, or else of the library, plus
  // `addend`.
  struct Relocation {
    size_t address;
    std::optional<size_t> symbol;
    uintptr_t addend;
  };

  std::vector<Segment> segments;  // Not empty; in ascending order, without overlap.
  std::vector<Symbol> symbols;
  std::vector<Relocation> relocations;
  bool soft_float = false;  // On ARMv7, whether floats are passed in integer registers.
};

// Accepts only what kernels need: no constructors, thread-local storage or relocations in code.
// Throws FormatError.
ElfFile ReadElf(ByteSpan image);

}  // namespace tvmdeploy

#endif  // TVMDEPLOY_RUNTIME_ELF_FILE_H_
