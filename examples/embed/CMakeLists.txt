# tvmdeploy sdk -o sdk && cmake -S examples/embed -B app -DCMAKE_PREFIX_PATH=$PWD/sdk
cmake_minimum_required(VERSION 3.19)
project(embed LANGUAGES C CXX)

# The NDK's toolchain file would otherwise confine the search to the NDK.
find_package(tvm_runner REQUIRED NO_CMAKE_FIND_ROOT_PATH)

# Either library serves either language.
add_executable(run_once run_once.c)
target_link_libraries(run_once PRIVATE tvm_runner::shared)

add_executable(stream stream.cc)
target_compile_features(stream PRIVATE cxx_std_17)
target_link_libraries(stream PRIVATE tvm_runner::static)

add_executable(generate generate.cc)
target_compile_features(generate PRIVATE cxx_std_17)
target_link_libraries(generate PRIVATE tvm_runner::static)
