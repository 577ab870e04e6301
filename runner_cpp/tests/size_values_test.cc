#include "runtime/size_values.h"

#include <random>

#include "base/text.h"
#include "harness.h"

namespace tvmdeploy {
namespace {

// Symbols s0, s1 and so on, with the formulas given as the items of a JSON list.
SizeTable TableOf(size_t symbols, const std::string& formulas) {
  std::string text;
  for (size_t i = 0; i < symbols; ++i) {
    text += Concat(i == 0 ? "" : ",", R"({"min": 0, "name": "s)", i, R"("})");
  }
  const std::string json = Concat(R"({"symbols": [)", text, R"(], "formulas": [)", formulas, "]}");
  const JsonDocument method(json);
  SizeTable table;
  const SizeReader reader(&method, table);
  return table;
}

TEST(FormulasNestWithoutRecursion) {
  constexpr uint32_t kDepth = 20'000;
  std::string formulas = R"(["+", "s0", 0])";
  for (uint32_t i = 1; i < kDepth; ++i)
    formulas += Concat(R"(,["max", [)", i - 1, "], [", i - 1, "]]");
  const SizeTable table = TableOf(1, formulas);
  SizeValues values(table);
  values.Set(0, 7);
  CHECK(values.Get({0, kDepth}) == 7);
}

TEST(FormulasFollowSymbolsThatShareABitOfTheMask) {
  constexpr uint32_t kCount = 150;
  std::string formulas = R"(["+", "s0", 0])";
  for (uint32_t i = 1; i < kCount; ++i)
    formulas += Concat(R"(,["+", [)", i - 1, R"(], "s)", i, R"("])");
  const SizeTable table = TableOf(kCount, formulas);
  SizeValues values(table);
  std::vector<int64_t> expected(kCount);
  for (uint32_t i = 0; i < kCount; ++i) values.Set(i, 0);
  std::minstd_rand random;
  for (int change = 0; change < 1000; ++change) {
    const auto changed = static_cast<uint32_t>(random() % kCount);
    const auto asked = static_cast<uint32_t>(random() % kCount);
    values.Set(changed, expected[changed] = static_cast<int64_t>(random() % 3));
    int64_t sum = 0;
    for (uint32_t i = 0; i <= asked; ++i) sum += expected[i];
    CHECK(values.Get({0, kCount + asked}) == sum);
  }
}

TEST(ResultsOutliveARunUnlessTheirSymbolsChange) {
  const SizeTable table = TableOf(2, R"(["*", "s0", 2])");
  SizeValues values(table);
  values.Set(0, 3);
  CHECK(values.Get({0, 2}) == 6);
  const SizeValues::Time then = values.now();
  values.BeginRun();
  CHECK(Throws("'s0' is read before it is set", [&] { values.Get({0, 2}); }));
  values.Set(0, 3);
  values.Set(1, 9);
  CHECK(values.IsCurrent(1, then) && !values.IsCurrent(3, then));
}

}  // namespace
}  // namespace tvmdeploy
