cmake_minimum_required(VERSION 3.18)
project(ebbtide LANGUAGES NONE)

include(CheckLanguage)
check_language(CXX)
if(NOT CMAKE_CXX_COMPILER)
  unset(CMAKE_CXX_COMPILER CACHE) # or the next attempt would not look again
  message(FATAL_ERROR "Ebbtide needs a C++ compiler. On Debian or Ubuntu: sudo apt-get install "
    "g++. On Fedora: sudo dnf install gcc-c++.")
endif()
enable_language(CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)

option(EBBTIDE_NATIVE_TESTS "Build the C++ tests in place of the Python modules" OFF)

find_package(Threads REQUIRED)
include_directories(csrc)
# A result must not depend on where the compiler chose to fuse a multiply with an add.
add_compile_options(-ffp-contract=off -Wall -Wextra)

if(EBBTIDE_NATIVE_TESTS)
  enable_testing()
else()
  find_package(Python 3.11 COMPONENTS Interpreter Development.Module)
  if(NOT Python_FOUND)
    message(FATAL_ERROR "Ebbtide needs Python 3.11 or newer with its headers. On Debian or Ubuntu: "
      "sudo apt-get install python3-dev. On Fedora: sudo dnf install python3-devel.")
  endif()
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir
    OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
  find_package(nanobind CONFIG REQUIRED)
endif()

include(csrc/kernels.cmake)
include(csrc/blocks.cmake)

if(TARGET nanobind-static)
  # Each of its files spends most of its time on the same headers.
  set_target_properties(nanobind-static PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
endif()

# The same holds for the native tests, which are built four times.
if(EBBTIDE_NATIVE_TESTS)
  target_precompile_headers(kernels_test PRIVATE csrc/tests/harness.h <numeric> <span>
    <atomic> <mutex> <thread>)
endif()
# A plain build of the tests keeps the module's own objects, which a compiler's cache has.
if(EBBTIDE_NATIVE_TESTS AND (is_sanitized OR CMAKE_CROSSCOMPILING))
  set_target_properties(runtime ebbtide_blocks PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
  # Each has a private name that another file of its library has too.
  set_source_files_properties(
    csrc/cache/state_cache.cpp
    csrc/memory/page_pool.cpp
    csrc/runtime/ops/latent_attention.cpp
    csrc/runtime/ops/linear.cpp
    csrc/runtime/ops/recurrent.cpp
    PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
endif()
