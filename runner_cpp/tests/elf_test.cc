// The static runner's loader, on this machine's architecture and under the sanitizers.
#include <elf.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <random>

#include "base/text.h"
#include "harness.h"
#include "runtime/elf_loader.h"

namespace tvmdeploy {
namespace {

float Twice(float x) { return 2 * x; }

void* FindTwice(std::string_view name, bool /*soft_float*/) {
  return name == "twice" ? reinterpret_cast<void*>(Twice) : nullptr;
}

size_t SystemPageSize() { return static_cast<size_t>(sysconf(_SC_PAGESIZE)); }

std::unique_ptr<Library> Load(const std::vector<uint8_t>& image, size_t page = SystemPageSize()) {
  return LoadElf(ReadElf(SpanOf(image)), FindTwice, page);
}

std::unique_ptr<Library> LoadFixture(const std::string& name, size_t page = SystemPageSize()) {
  return Load(ReadFixture(name), page);
}

float Compute(const Library& library, float x) {
  return reinterpret_cast<float (*)(float)>(library.Find("compute"))(x);
}

// As /proc/self/maps spells them.
std::string PermissionsAt(const void* address) {
  FILE* maps = fopen("/proc/self/maps", "r");
  std::string found;
  uintptr_t begin, end;
  char permissions[5];
  while (fscanf(maps, "%lx-%lx %4s%*[^\n]", &begin, &end, permissions) == 3) {
    if (reinterpret_cast<uintptr_t>(address) - begin < end - begin) found = permissions;
  }
  fclose(maps);
  return found;
}

TEST(LoadedCodeRunsWithEveryKindOfRelocation) {
  for (size_t page : {SystemPageSize(), size_t{16384}}) {
    const auto library = LoadFixture("loadable.so", page);
    CHECK(Compute(*library, 1) == 2 + 30 + 100 + 1);
    CHECK(Compute(*library, 2) == 4 + 30 + 100 + 2);
    CHECK(Compute(*LoadFixture("loadable.so", page), 1) == 2 + 30 + 100 + 1);
    CHECK(library->Find("twice") == nullptr);
  }
}

TEST(NoPageIsWritableAndExecutable) {
  const auto library = LoadFixture("loadable.so");
  CHECK(PermissionsAt(library->Find("compute")) == "r-xp");
  CHECK(PermissionsAt(library->Find("table")) == "r--p");
  CHECK(PermissionsAt(library->Find("calls")) == "rw-p");
}

TEST(LibrariesThatNeedMoreAreRefused) {
  CHECK(Throws("pages of 16 KB", [] { LoadFixture("small_pages.so", 16384); }));
  CHECK(Throws("'absent'", [] { LoadFixture("missing_import.so"); }));
  CHECK(Throws("constructors", [] { LoadFixture("constructor.so"); }));
  CHECK(Throws("thread-local", [] { LoadFixture("thread_local.so"); }));
  CHECK(Throws("not an ELF", [] { LoadFixture("stored.npz"); }));
}

TEST(WritableCodeAndForeignMachinesAreRefused) {
  std::vector<uint8_t> image = ReadFixture("loadable.so");
  auto* header = reinterpret_cast<Elf64_Ehdr*>(image.data());
  auto* segments = reinterpret_cast<Elf64_Phdr*>(&image[header->e_phoff]);
  for (int i = 0; i < header->e_phnum; ++i) segments[i].p_flags |= PF_W;
  CHECK(Throws("both writable and executable", [&] { Load(image); }));
  for (int i = 0; i < header->e_phnum; ++i) segments[i].p_flags &= ~PF_W;
  CHECK(Throws("relocations in its code", [&] { Load(image); }));
  header->e_machine = EM_MIPS;
  CHECK(Throws("not made for", [&] { Load(image); }));
}

bool IsRefused(const std::vector<uint8_t>& image) {
  try {
    Load(image);
    return false;
  } catch (const FormatError&) {
    return true;
  }
}

TEST(DamagedLibrariesAreRefusedOrLoadWithinBounds) {
  const std::vector<uint8_t> original = ReadFixture("loadable.so");
  std::vector<size_t> telling;  // The rest is padding.
  for (size_t i = 0; i < original.size(); i += 8) {
    if (std::any_of(&original[i], &original[i] + 8, [](uint8_t byte) { return byte != 0; })) {
      for (size_t byte = 0; byte < 8; ++byte) telling.push_back(i + byte);
    }
  }
  int refusals = 0;
  for (size_t position : telling) {
    for (int flipped : {0x01, 0x10, 0x80, 0xff}) {
      std::vector<uint8_t> damaged = original;
      damaged[position] ^= static_cast<uint8_t>(flipped);
      refusals += IsRefused(damaged);
    }
    refusals += IsRefused(HeapCopy({original.data(), position}));
  }
  std::mt19937 random(0);
  for (int round = 0; round < 3000; ++round) {
    std::vector<uint8_t> damaged = original;
    for (int change = 0; change < 4; ++change) {
      damaged[telling[random() % telling.size()]] = static_cast<uint8_t>(random());
    }
    refusals += IsRefused(damaged);
  }
  CHECK(refusals > 3000);
}

}  // namespace
}  // namespace tvmdeploy
