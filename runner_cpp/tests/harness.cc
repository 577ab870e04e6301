#include "harness.h"

#include <cstdio>
#include <cstdlib>
#include <new>
#include <stdexcept>

#include "base/file.h"
#include "base/text.h"

namespace tvmdeploy {
namespace {

struct Test {
  const char* name;
  void (*run)();
};

std::vector<Test>& Tests() {
  static std::vector<Test> tests;
  return tests;
}

const char* fixture_folder = nullptr;
thread_local size_t allocation_count = 0;

int RunTests() {
  size_t failures = 0;
  for (const Test& test : Tests()) {
    try {
      test.run();
    } catch (const std::exception& error) {
      std::fprintf(stderr, "%s failed: %s\n", test.name, error.what());
      ++failures;
    }
  }
  std::printf("%zu of %zu C++ tests passed\n", Tests().size() - failures, Tests().size());
  return failures == 0 ? 0 : 1;
}

}  // namespace

bool RegisterTest(const char* name, void (*test)()) {
  Tests().push_back({name, test});
  return true;
}

void Check(bool holds, const char* condition, const char* file, int line) {
  if (!holds) throw std::logic_error(Concat(file, ":", line, ": ", condition));
}

std::string FixturePath(const std::string& name) { return Concat(fixture_folder, "/", name); }

std::vector<uint8_t> HeapCopy(ByteSpan bytes) { return {bytes.data, bytes.data + bytes.size}; }

std::vector<uint8_t> ReadFixture(const std::string& name) {
  return HeapCopy(MappedFile(FixturePath(name), "fixture").bytes());
}

size_t AllocationCount() { return allocation_count; }

}  // namespace tvmdeploy

void* operator new(size_t size) {
  ++tvmdeploy::allocation_count;
  if (void* address = std::malloc(size == 0 ? 1 : size)) return address;
  throw std::bad_alloc();
}

void operator delete(void* address) noexcept { std::free(address); }
void operator delete(void* address, size_t) noexcept { std::free(address); }

int main(int argc, char** argv) {
  if (argc != 2) {
    std::fputs("Usage: runner_tests FIXTURE_FOLDER\n", stderr);
    return 2;
  }
  tvmdeploy::fixture_folder = argv[1];
  return tvmdeploy::RunTests();
}
