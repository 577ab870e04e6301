# Builds the host's rtvm and libtvm_runner into the wheel. runner_cpp/ is a CMake project of its own.
cmake_minimum_required(VERSION 3.19)

find_package(Python REQUIRED COMPONENTS Interpreter)

# Finds a package's folder without importing it.
function(find_python_package name result)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c
            "import importlib.util as u; print(u.find_spec('${name}').submodule_search_locations[0])"
    OUTPUT_VARIABLE folder OUTPUT_STRIP_TRAILING_WHITESPACE
    COMMAND_ERROR_IS_FATAL ANY)
  set(${result} "${folder}" PARENT_SCOPE)
endfunction()

if(NOT CMAKE_CXX_COMPILER AND NOT CMAKE_TOOLCHAIN_FILE)
  # The build backend fills CXX with the compiler that built Python, installed here or not.
  separate_arguments(requested UNIX_COMMAND "$ENV{CXX}")
  list(SUBLIST requested 0 1 requested)
  find_program(SYSTEM_CXX NAMES ${requested} c++ g++ clang++ NO_CMAKE_SYSTEM_PATH)
  if(NOT SYSTEM_CXX)
    find_python_package(ziglang zig_folder)
    # zig would otherwise use every instruction of the machine that builds.
    set(CMAKE_CXX_COMPILER "${zig_folder}/zig" c++ -mcpu=baseline -fno-sanitize=undefined)
    # zig takes minutes to build all of libc++. cxx_runtime/ has the parts that the runner uses.
    set(CMAKE_EXE_LINKER_FLAGS_INIT "-nostdlib++ -lunwind -O2 -s")
    set(CMAKE_SHARED_LINKER_FLAGS_INIT "${CMAKE_EXE_LINKER_FLAGS_INIT}")
    set(CMAKE_CXX_COMPILER_ID_FLAGS_ALWAYS -c)  # Identifying the compiler would link without those.
    set(ZIG_LIBRARIES "${zig_folder}/lib" CACHE INTERNAL "")
    set(CMAKE_LINK_DEPENDS_USE_LINKER OFF)
  elseif(NOT SYSTEM_CXX STREQUAL requested)
    get_filename_component(found_name "${SYSTEM_CXX}" NAME)
    if(NOT found_name STREQUAL requested)
      unset(ENV{CXX})
    endif()
  endif()
endif()

project(tvmdeploy LANGUAGES CXX)

if(NOT TVM_FFI_INCLUDE_DIR)
  find_python_package(tvm_ffi ffi_folder)
  set(TVM_FFI_INCLUDE_DIR "${ffi_folder}/include")
endif()
add_subdirectory(runner_cpp)

if(ZIG_LIBRARIES)
  file(GLOB cxx_runtime_sources runner_cpp/cxx_runtime/*.cc)
  add_library(cxx_runtime OBJECT ${cxx_runtime_sources})
  target_compile_options(cxx_runtime PRIVATE -std=c++23 -w -fPIC -ffunction-sections)
  # zig ignores the list of exports in a program, and would export all that is not hidden.
  target_compile_options(cxx_runtime PRIVATE -fvisibility=hidden
                                             -fvisibility-global-new-delete=force-hidden)
  target_compile_definitions(cxx_runtime PRIVATE _LIBCPP_BUILDING_LIBRARY LIBCXX_BUILDING_LIBCXXABI)
  target_include_directories(cxx_runtime PRIVATE "${ZIG_LIBRARIES}/libcxx/src"
                                                 "${ZIG_LIBRARIES}/libcxxabi/src")
  target_sources(runner INTERFACE $<TARGET_OBJECTS:cxx_runtime>)
  add_dependencies(runner cxx_runtime)
endif()

if(SKBUILD)
  install(TARGETS rtvm DESTINATION "${SKBUILD_SCRIPTS_DIR}")
  install(TARGETS tvm_runner DESTINATION tvmdeploy/lib)
  # Runners for other devices are built from these. An editable install has the checkout.
  if(NOT SKBUILD_STATE STREQUAL "editable")
    install(DIRECTORY runner_cpp DESTINATION tvmdeploy PATTERN tests EXCLUDE PATTERN fuzz EXCLUDE)
  endif()
endif()
