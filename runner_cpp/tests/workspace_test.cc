#include "runtime/workspace.h"

#include <cstring>
#include <random>

#include "harness.h"

namespace tvmdeploy {
namespace {

TEST(WorkspaceIsAStackOfAlignedBlocks) {
  Workspace workspace(192);
  auto* first = static_cast<uint8_t*>(workspace.Allocate(65));
  void* second = workspace.Allocate(0);
  CHECK(IsAligned(first) && second == first + 128);
  workspace.Free(first);
  workspace.Free(second);
  CHECK(workspace.Allocate(192) == first);
  CHECK(workspace.Allocate(~uint64_t{0}) == nullptr);
  workspace.Reset();
  CHECK(workspace.Allocate(1) == first);
}

TEST(WorkspaceBlocksNeverOverlapInAnyOrderOfFrees) {
  std::mt19937 random(0);
  for (size_t capacity : {0, 1000, 1 << 20}) {
    Workspace workspace(capacity);
    std::vector<std::pair<void*, std::string>> live;
    for (int step = 0; step < 2000 || !live.empty(); ++step) {
      if (step < 2000 && (live.empty() || random() % 5 < 3)) {
        const std::string content(random() % 300, static_cast<char>(step));
        void* block = workspace.Allocate(content.size());
        CHECK(block != nullptr && IsAligned(block));
        live.emplace_back(std::memcpy(block, content.data(), content.size()), content);
      } else {
        std::swap(live[random() % live.size()], live.back());
        const auto& [block, content] = live.back();
        CHECK(std::memcmp(block, content.data(), content.size()) == 0);
        workspace.Free(block);
        live.pop_back();
      }
    }
  }
}

}  // namespace
}  // namespace tvmdeploy
