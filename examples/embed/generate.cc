// Continues each line of token ids from standard input, as the turns of one chat.
//
//   generate PACKAGE
#include <iostream>
#include <iterator>
#include <sstream>
#include <tvm_runner.hpp>

int main(int argc, char** argv) try {
  if (argc != 2) {
    std::cerr << "Usage: generate PACKAGE\n";
    return TVMR_ERROR_USAGE;
  }
  const tvmr::Env env;
  tvmr::Generator generator(tvmr::Session::Open(env, argv[1]));
  for (std::string line; std::getline(std::cin, line);) {
    std::istringstream words(line);
    generator.Append(tvmr::Tokens(std::istream_iterator<int32_t>(words), {}));
    const int32_t end = generator.Generate({}, [](int32_t token) {
      return static_cast<bool>(std::cout << token << ' ' << std::flush);
    });
    std::cout << '\n';
    if (end == TVMR_END_CONTEXT_FULL) generator.Reset();
  }
} catch (const tvmr::Error& error) {
  std::cerr << "Error: " << error.what() << '\n';
  return error.status();
}
