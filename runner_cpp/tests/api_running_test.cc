#include <algorithm>
#include <cmath>
#include <thread>

#include "api_support.h"
#include "npz/npz.h"

namespace tvmdeploy {
namespace {

TEST(ApiDescribesTensorsAndTheirTrueShapes) {
  tvmr::Session session = OpenFixture(EnvOf(3), "trim.tar");
  const tvmr::SessionInfo info = session.Info();
  CHECK(info.input_count == 2 && info.output_count == 1 && info.threads == 3);
  CHECK(info.manifest[0] == '{' && info.manifest[info.manifest_size - 1] == '}');
  const tvmr::TensorInfo y = session.OutputInfo(session.FindOutput("y"));
  CHECK(std::string(y.name) == "y" && std::string(y.dtype) == "int32");
  CHECK(y.rank == 2 && y.shape[1] == 3 && y.size == 24 && y.variable_axis == 1);
  CHECK(session.InputInfo(0).variable_axis == -1);
  CHECK(Throws("no input 'y'. It has 'x', 'length'", [&] { session.FindInput("y"); }));
  CHECK(Throws("no tensor number 1", [&] { session.OutputInfo(1); }));
  CHECK(Throws("at most int32", [&] { session.BindState(0, 0); }));

  session.SetInput(0, std::vector<int32_t>{1, 2, 3, 4, 5, 6});
  CHECK(Throws("'length' has no value", [&] { session.Run(); }));
  CHECK(Throws("Run it first", [&] { session.OutputShape(0); }));
  session.SetInput(session.FindInput("length"), std::vector<int64_t>{2});
  session.Run();
  CHECK(session.OutputShape(0) == std::vector<int64_t>{2, 2});
  CHECK(session.GetOutput<int32_t>(0) == std::vector<int32_t>{1, 2, 4, 5});
}

TEST(ApiRunsInOneCallWithoutAllocating) {
  tvmr::Session session = OpenFixture(EnvOf(1), "math.tar");
  const Floats x(4, 0.5f);
  Floats erf(4);
  const void* inputs[] = {x.data()};
  void* outputs[] = {nullptr, erf.data()};
  const size_t sizes[] = {16, 16};
  const size_t before = AllocationCount();
  CHECK(tvmr_session_run_with(session.get(), inputs, sizes, 1, outputs, sizes, 2) == TVMR_OK);
  CHECK(AllocationCount() == before && std::abs(erf[3] - 0.5204999f) < 1e-6f);
  CHECK(tvmr_session_run_with(session.get(), inputs, sizes, 1, outputs, sizes, 1) ==
        TVMR_ERROR_USAGE);

  const Floats other(4, 2.0f);
  const size_t too_small[] = {16, 8};
  inputs[0] = other.data();
  CHECK(tvmr_session_run_with(session.get(), inputs, sizes, 1, outputs, too_small, 2) != TVMR_OK);
  CHECK(session.GetOutput<float>(1) == erf);
}

TEST(ApiBindsAndUnbindsMemory) {
  tvmr::Session session = OpenFixture(EnvOf(2), "add_bias.tar");
  alignas(TVMR_ALIGNMENT) float x[1000] = {}, y[1000];
  session.BindInput(0, x, sizeof(x));
  session.BindOutput(0, y, sizeof(y));
  std::fill_n(x, 1000, 7.0f);
  session.Run();
  CHECK(Floats(y, y + 1000) == Biased(7));
  CHECK(Throws("misaligned", [&] { session.BindInput(0, x + 1, sizeof(x)); }));
  session.BindInput(0, nullptr, 0);
  session.BindOutput(0, nullptr, 0);
  CHECK(Throws("has no value", [&] { session.Run(); }));
  CHECK(AddsBias(session, 1) && y[0] == 7 && x[0] == 7);
}

TEST(ApiCarriesStateFromRunToRun) {
  tvmr::Session session = OpenFixture(EnvOf(2), "running_sum.tar");
  session.BindState(0, 1);
  for (float total : {2.0f, 4.0f, 6.0f}) CHECK(RunOn(session, Floats(4, 2)) == Floats(4, total));
  session.SetInput(1, Floats(4, 100));
  CHECK(session.GetOutput<float>(0) == Floats(4, 6));
  CHECK(RunOn(session, Floats(4, 1)) == Floats(4, 101));
  session.BindInput(0, nullptr, 0);
  CHECK(Throws("has no value", [&] { session.Run(); }));
  CHECK(RunOn(session, Floats(4, 1)) == Floats(4, 102));
  session.ResetState();
  CHECK(RunOn(session, Floats(4, 3)) == Floats(4, 3));
  CHECK(Throws("16 bytes, not 20", [&] { session.SetInput(1, Floats(5)); }));
  CHECK(Throws("state already", [&] { session.BindState(0, 0); }));
  CHECK(Throws("state already", [&] { session.BindInput(1, nullptr, 0); }));
}

TEST(ApiReadsAndWritesNpz) {
  tvmr::Session session = OpenFixture(EnvOf(1), "add_bias.tar");
  session.LoadInputs(FixturePath("x.npz"));
  session.Run();
  session.SaveOutputs(FixturePath("y.npz"));
  const std::vector<Array> saved =
      ReadNpzInputs(FixturePath("y.npz"), {{"y", {{DType::kFloat, 4}, {10, 100}}}});
  const auto* y = reinterpret_cast<const float*>(saved[0].data.data());
  CHECK(Floats(y, y + 1000) == Biased(5));
}

TEST(ApiRunsFourSessionsOnFourThreads) {
  const tvmr::Env env = EnvOf(3);
  std::vector<int> right_results(4);
  std::vector<std::thread> threads;
  for (size_t i = 0; i < right_results.size(); ++i) {
    threads.emplace_back([&, i] {
      const bool sums = i % 2 == 1;
      const auto x = static_cast<float>(i);
      const std::string name = "input" + std::to_string(i);
      for (int load = 0; load < 5; ++load) {
        tvmr::Session session = sums     ? OpenFixture(env, "running_sum.tar")
                                : i == 0 ? OpenFixture(env, "add_bias.tar")
                                         : OpenFixture(env, "add_bias.sealed", Keyed());
        if (sums) session.BindState(0, 1);
        for (float run = 1; run <= 100; ++run) {
          const bool is_right = sums ? RunOn(session, Floats(4, x)) == Floats(4, x * run)
                                     : AddsBias(session, x + run);
          right_results[i] += is_right && Throws(name, [&] { session.FindInput(name); });
        }
      }
    });
  }
  for (std::thread& thread : threads) thread.join();
  CHECK(right_results == std::vector<int>(4, 500));
}

}  // namespace
}  // namespace tvmdeploy
