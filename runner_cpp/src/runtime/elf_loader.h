#ifndef TVMDEPLOY_RUNTIME_ELF_LOADER_H_
#define TVMDEPLOY_RUNTIME_ELF_LOADER_H_

#include <memory>
#include <string_view>

#include "runtime/elf_file.h"
#include "runtime/library.h"

namespace tvmdeploy {

// The address of a function that a library imports, or null if there is none of that name.
using ImportFinder = void* (*)(std::string_view name, bool soft_float);

// Loads a library without the system's dynamic linker. No page is ever both writable and
// executable. `page_size` is a multiple of the system's. Throws as LoadLibrary does.
std::unique_ptr<Library> LoadElf(const ElfFile& file, ImportFinder find_import, size_t page_size);

}  // namespace tvmdeploy

#endif  // TVMDEPLOY_RUNTIME_ELF_LOADER_H_
