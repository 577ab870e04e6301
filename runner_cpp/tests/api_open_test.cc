#include <atomic>
#include <cstdlib>
#include <thread>

#include "api_support.h"

namespace tvmdeploy {
namespace {

using Ints = std::vector<int32_t>;
using Longs = std::vector<int64_t>;

// An environment that counts what its sessions allocate.
struct Ledger {
  Ledger() {
    tvmr::EnvOptions options;
    options.threads = 2;
    options.user_data = this;
    options.allocate = [](void* self, size_t size, size_t alignment) {
      static_cast<Ledger*>(self)->total += size;
      void* memory = nullptr;
      return posix_memalign(&memory, alignment, size) == 0 ? memory : nullptr;
    };
    options.deallocate = [](void*, void* memory, size_t) { std::free(memory); };
    env = tvmr::Env(options);
  }

  tvmr::Env env = EnvOf(1);
  size_t total = 0;
};

tvmr::SessionOptions LimitedTo(uint64_t bytes) {
  tvmr::SessionOptions options;
  options.memory_limit = bytes;
  return options;
}

// For open_sum.tar and bounded_sum.tar, whose y is 2 * a + b.
void Feed(tvmr::Session& session, int64_t n) {
  session.SetInput(0, Floats(2 * n, 1), {n, 2});
  session.SetInput(1, Floats(2 * n, static_cast<float>(n)), {n, 2});
}

bool Sums(tvmr::Session& session, int64_t n) {
  Feed(session, n);
  session.Run();
  return session.OutputShape(0) == Longs{n, 2} &&
         session.GetOutput<float>(0) == Floats(2 * n, static_cast<float>(n + 2));
}

Ints RunWith(tvmr::Session& session, const Longs& scalars) {
  for (size_t i = 0; i < scalars.size(); ++i) session.SetInput(i, Longs{scalars[i]});
  session.Run();
  return session.GetOutput<int32_t>(0);
}

Ints Counted(size_t count) {
  Ints numbers(count);
  std::iota(numbers.begin(), numbers.end(), 0);
  return numbers;
}

TEST(ApiDescribesOpenAxes) {
  const tvmr::Session open = OpenFixture(EnvOf(1), "open_sum.tar");
  const tvmr::TensorInfo info = open.InputInfo(0);
  CHECK(info.shape[0] == -1 && info.shape[1] == 2 && info.size == 0 && info.variable_axis == 0);
  const tvmr::AxisInfo n = open.InputAxis(0, 0), fixed = open.OutputAxis(0, 1);
  CHECK(n.name == std::string("n") && n.min == 0 && n.max == -1 && n.typical == 3);
  CHECK(*fixed.name == '\0' && fixed.min == 2 && fixed.max == 2);
  CHECK(Throws("no axis number 2", [&] { open.InputAxis(0, 2); }));
  const tvmr::Session bounded = OpenFixture(EnvOf(1), "bounded_sum.tar");
  CHECK(bounded.OutputInfo(0).size == 8000 && bounded.OutputAxis(0, 0).max == 1000);
}

TEST(ApiRunsAtAnySizeAndAfterBadOnes) {
  tvmr::Session session = OpenFixture(EnvOf(2), "open_sum.tar");
  for (int64_t n : {3, 0, 200'001, 1, 3}) CHECK(Sums(session, n));
  session.SetInput(0, Floats(8));
  CHECK(Throws("axis 0 of 'a' is 4, and axis 0 of 'b' is 3", [&] { session.Run(); }));
  CHECK(Throws("do not tell its shape", [&] { session.SetInput(0, Floats(7)); }));
  CHECK(Throws("Give it 16 bytes, not 8", [&] { session.SetInput(0, Floats(2), {2, 2}); }));
  CHECK(Throws("at least 0, not -1", [&] { session.SetInput(0, Floats(), {-1, 2}); }));
  CHECK(Throws("No tensor", [&] { session.SetInput(0, Floats(), {int64_t{1} << 61, 2}); }));
  CHECK(Sums(session, 5));
  session.BindInput(0, nullptr, 0);
  CHECK(Throws("has no value", [&] { session.Run(); }));
}

TEST(ApiAllocatesNothingAtKnownOrBoundedSizes) {
  Ledger ledger;
  tvmr::Session open = OpenFixture(ledger.env, "open_sum.tar");
  tvmr::Session bounded = OpenFixture(ledger.env, "bounded_sum.tar");
  CHECK(Sums(open, 50'000));
  const size_t total = ledger.total;
  CHECK(Sums(open, 7) && Sums(open, 50'000) && Sums(bounded, 1) && Sums(bounded, 1000));
  const Floats x(10);
  const Longs shape = {5, 2};
  const size_t calls = AllocationCount();
  for (size_t input : {0, 1}) open.SetInput(input, x, shape);
  open.Run();
  CHECK(open.OutputSize(0) == 40 && AllocationCount() == calls && ledger.total == total);
}

TEST(ApiAppendsInLinearTime) {
  Ledger ledger;
  tvmr::Session session = OpenFixture(ledger.env, "counting_loop.tar");
  const size_t loaded = ledger.total;
  CHECK(RunWith(session, {20'000}) == Counted(20'000));
  CHECK(ledger.total - loaded < 4 * 80'000);
  for (size_t count : {0, 3, 30'000}) {
    CHECK(RunWith(session, {static_cast<int64_t>(count)}) == Counted(count));
  }
}

TEST(ApiTakesEitherBranch) {
  tvmr::Session session = OpenFixture(EnvOf(1), "branches.tar");
  for (int flag : {1, 0, 0, 1}) CHECK(RunWith(session, {flag}) == (flag ? Ints(2, 7) : Ints(5, 9)));
}

TEST(ApiBindsOpenTensors) {
  tvmr::Session session = OpenFixture(EnvOf(1), "open_sum.tar");
  alignas(TVMR_ALIGNMENT) float x[6] = {1, 1, 2, 2, 3, 3}, y[4] = {};
  CHECK(Sums(session, 100));
  CHECK(Throws("has no bound", [&] { session.BindOutput(0, y, sizeof(y)); }));
  session.BindOutputCapacity(0, y, sizeof(y));
  CHECK(Throws("Give it 800 bytes", [&] { session.Run(); }));
  for (size_t input : {0, 1}) session.BindInput(input, x, 16, {2, 2});
  session.Run();
  CHECK(Floats(y, y + 4) == Floats{3, 3, 6, 6} && session.OutputData(0) == y);
  for (size_t input : {0, 1}) session.BindInput(input, x, 24, {3, 2});
  CHECK(Throws("Give it 24 bytes", [&] { session.Run(); }));
  session.BindOutputCapacity(0, nullptr, 0);
  session.Run();
  CHECK(static_cast<const float*>(session.OutputData(0))[5] == 9);
  for (size_t input : {0, 1}) session.BindInput(input, nullptr, 0, {0, 2});
  session.Run();
  CHECK(session.OutputSize(0) == 0);
}

TEST(ApiTreatsBoundedOutputsAsThoseWithALength) {
  for (const char* name : {"trim.tar", "open_trim.tar"}) {
    tvmr::Session session = OpenFixture(EnvOf(1), name);
    const tvmr::TensorInfo info = session.OutputInfo(0);
    CHECK(info.size == 24 && info.shape[1] == 3 && info.variable_axis == 1);
    alignas(TVMR_ALIGNMENT) int32_t y[6] = {};
    session.SetInput(0, Counted(6));
    session.SetInput(1, Longs{2});
    session.BindOutput(0, y, sizeof(y));
    session.Run();
    CHECK(y[1] == 1 && y[3] == 3 && y[4] == 4);
    CHECK(session.GetOutput<int32_t>(0) == Ints{0, 1, 3, 4});
    CHECK(static_cast<const int32_t*>(session.OutputData(0))[2] == 3);
    session.BindOutputCapacity(0, y, 16);
    session.Run();
    CHECK(Ints(y, y + 4) == Ints{0, 1, 3, 4});
    session.SetInput(1, Longs{3});
    CHECK(Throws("Give it 24", [&] { session.Run(); }));
  }
}

TEST(ApiCarriesStateThatGrows) {
  tvmr::Session session = OpenFixture(EnvOf(1), "growing_cache.tar");
  session.BindState(0, 1);
  CHECK(RunOn(session, {1}) == Floats{1} && RunOn(session, {2}) == Floats{1, 2});
  session.SetInput(1, Floats{7, 8});
  CHECK(RunOn(session, {3}) == Floats{7, 8, 3});
  session.ResetState();
  CHECK(RunOn(session, {4}) == Floats{4});
}

TEST(ApiKeepsToTheMemoryLimit) {
  Ledger ledger;
  const tvmr::Session first = OpenFixture(ledger.env, "two_lengths.tar", LimitedTo(1000));
  tvmr::Session session = first.Share();
  const size_t loaded = ledger.total;
  CHECK(Throws("needs 4000000 bytes", [&] { RunWith(session, {1'000'000, 0, 0}); }));
  CHECK(ledger.total == loaded);
  CHECK(Throws("limit of 1000", [&] { RunWith(session, {200, 200, 0}); }));
  // What one run has left behind does not count against the next.
  CHECK(RunWith(session, {200, 1, 0}) == Ints{200} && RunWith(session, {1, 200, 0}) == Ints{1});
}

TEST(ApiForgetsInputsThatWereTooLarge) {
  Ledger ledger;
  for (const char* name : {"open_sum.tar", "bounded_sum.tar"}) {
    tvmr::Session session = OpenFixture(ledger.env, name, LimitedTo(1000));
    CHECK(Throws("'a' needs 1600 bytes", [&] { Feed(session, 200); }));
    CHECK(Throws("memory limit", [&] { Sums(session, 60); }));
    CHECK(Sums(session, 30));
    session.SetInput(1, Floats(2));
    session.SetInput(0, Floats(180));
    CHECK(session.GetOutput<float>(0) == Floats(60, 32) && Sums(session, 30));
  }
}

TEST(ApiInterruptsAnEndlessLoop) {
  tvmr::Session session = OpenFixture(EnvOf(1), "two_lengths.tar");
  std::atomic<bool> is_done{false};
  std::thread watchdog([&] {
    for (; !is_done; std::this_thread::yield()) session.Interrupt();
  });
  for (size_t input : {0, 1, 2}) session.SetInput(input, Longs{1});
  const tvmr_status status = tvmr_session_run(session.get());
  is_done = true;
  watchdog.join();
  session.Interrupt();
  CHECK(status == TVMR_ERROR_INTERRUPTED && RunWith(session, {5, 5, 0}) == Ints{5});
}

TEST(ApiSeedsEachSession) {
  tvmr::Session session = OpenFixture(EnvOf(1), "noise.tar");
  for (int pass = 0; pass < 2; ++pass) {
    session.Seed(0);
    CHECK(RunWith(session, {}) == Ints{0xe220a839 >> 1});
    CHECK(RunWith(session, {}) == Ints{0x6e789e6a >> 1});
  }
}

}  // namespace
}  // namespace tvmdeploy
