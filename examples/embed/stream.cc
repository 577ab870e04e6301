// Feeds float32 frames from standard input to a model that carries state, and prints an output for
// each. The names are those of the model's tensors.
//
//   stream PACKAGE FRAME_INPUT RESULT_OUTPUT STATE_OUTPUT STATE_INPUT
#include <iostream>
#include <tvm_runner.hpp>

bool ReadFrame(std::vector<float>& frame) {
  for (float& value : frame) std::cin >> value;
  return !frame.empty() && std::cin;
}

int main(int argc, char** argv) try {
  if (argc != 6) {
    std::cerr << "Usage: stream PACKAGE FRAME_INPUT RESULT_OUTPUT STATE_OUTPUT STATE_INPUT\n";
    return TVMR_ERROR_USAGE;
  }
  tvmr::EnvOptions options;
  options.log = [](void*, int32_t level, const char* message) {
    if (level >= TVMR_LOG_WARNING) std::cerr << "Warning: " << message << '\n';
  };
  const tvmr::Env env(options);
  tvmr::Session session = tvmr::Session::Open(env, argv[1]);
  const size_t input = session.FindInput(argv[2]);
  const size_t output = session.FindOutput(argv[3]);
  session.BindState(session.FindOutput(argv[4]), session.FindInput(argv[5]));

  std::vector<float> frame(session.InputInfo(input).size / sizeof(float));
  while (ReadFrame(frame)) {
    session.SetInput(input, frame);
    session.Run();
    for (float value : session.GetOutput<float>(output)) std::cout << value << ' ';
    std::cout << '\n';
  }
} catch (const tvmr::Error& error) {
  std::cerr << "Error: " << error.what() << '\n';
  return error.status();
}
