# The CPU kernels, the runtime that replays a step on them, and their module or tests.

add_library(runtime STATIC
  csrc/runtime/dispatch.cpp
  csrc/runtime/encoder/program.cpp
  csrc/runtime/encoder/steps.cpp
  csrc/runtime/ops/attention.cpp
  csrc/runtime/ops/cells.cpp
  csrc/runtime/ops/experts.cpp
  csrc/runtime/ops/latent_attention.cpp
  csrc/runtime/ops/linear.cpp
  csrc/runtime/ops/lora.cpp
  csrc/runtime/ops/recurrent.cpp
  csrc/runtime/packing.cpp
  csrc/runtime/program.cpp
  csrc/runtime/sampling/logit_passes.cpp
  csrc/runtime/sampling/sampler.cpp
  csrc/runtime/step.cpp
  csrc/runtime/threads/sleepers.cpp
  csrc/runtime/threads/task_trace.cpp
  csrc/runtime/threads/this_thread_linux.cpp
  csrc/runtime/threads/thread_pool.cpp)
target_link_libraries(runtime PUBLIC Threads::Threads)

set(float_kernels csrc/kernels/table.cpp csrc/kernels/recurrent_table.cpp)
set(integer_kernels csrc/kernels/integer_table.cpp)
set(all_kernels ${float_kernels} ${integer_kernels})

string(REGEX MATCH "fsanitize" is_sanitized "${CMAKE_CXX_FLAGS}")
# Tasks share the same data at any vector width, and a run under the emulator is for NEON.
if(EBBTIDE_NATIVE_TESTS AND (CMAKE_CXX_FLAGS MATCHES "fsanitize=thread" OR CMAKE_CROSSCOMPILING))
  set(tests_best_only TRUE)
endif()

# Compiles `which` kernels into the namespace `isa`. Further arguments are compiler flags.
function(add_kernels which isa header into)
  add_library(kernels_${isa} OBJECT ${${which}_kernels})
  target_compile_definitions(kernels_${isa} PRIVATE
    EBBTIDE_ISA=${isa} EBBTIDE_ISA_NAME="${isa}" EBBTIDE_SIMD_HEADER="${header}")
  target_compile_options(kernels_${isa} PRIVATE -fno-math-errno ${ARGN})
  if(isa MATCHES "^(avx2|avx512_vnni|imitated_avx512)$")
    target_sources(kernels_${isa} PRIVATE csrc/kernels/bounded_table.cpp)
    target_compile_definitions(kernels_${isa} PRIVATE EBBTIDE_BOUNDED)
  endif()
  if(tests_best_only AND isa STREQUAL "portable")
    target_compile_options(kernels_${isa} PRIVATE -O0 -include tests/little_inlining.h)
  elseif(is_sanitized OR isa MATCHES "^imitated")
    target_compile_options(kernels_${isa} PRIVATE -include tests/little_inlining.h)
  endif()
  if(CMAKE_CXX_FLAGS MATCHES "fsanitize=address" AND CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
    # These checks keep a tile's sums out of registers, and then a file takes minutes to compile.
    # Each access to memory is still checked, by a call.
    target_compile_options(kernels_${isa} PRIVATE
      -fno-sanitize=null,alignment,bounds,object-size,pointer-overflow,nonnull-attribute,vptr
      -fno-sanitize-address-use-after-scope --param=asan-instrumentation-with-call-threshold=0)
  endif()
  target_sources(${into} PRIVATE $<TARGET_OBJECTS:kernels_${isa}>)
endfunction()

add_kernels(all portable simd/portable.h runtime)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2_flags -mavx2 -mfma -mf16c)
  set(avx512_flags ${avx2_flags} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  set(vnni_flags -mavx512vnni -DEBBTIDE_VNNI)
  add_kernels(all avx2 simd/avx2.h runtime ${avx2_flags})
  set(with_avx512 TRUE)
  if(tests_best_only)
    set(with_avx512 FALSE)
  elseif(is_sanitized) # it is slow to compile, so it leaves out what this CPU cannot run
    include(CheckCXXSourceRuns)
    check_cxx_source_runs([[int main() { return !__builtin_cpu_supports("avx512f"); }]] has_avx512)
    set(with_avx512 ${has_avx512})
  endif()
  if(with_avx512)
    add_kernels(all avx512 simd/avx512.h runtime ${avx512_flags})
    add_kernels(integer avx512_vnni simd/avx512.h runtime ${avx512_flags} ${vnni_flags})
    add_kernels(all avx512_bf16 simd/avx512.h runtime
      ${avx512_flags} ${vnni_flags} -mavx512bf16 -DEBBTIDE_DOT_PRODUCTS)
    target_compile_definitions(runtime PRIVATE EBBTIDE_HAS_AVX512)
  endif()
  include(CheckCXXCompilerFlag)
  check_cxx_compiler_flag(-mamx-bf16 compiler_has_amx)
  if(compiler_has_amx AND CMAKE_SYSTEM_NAME STREQUAL "Linux" AND NOT is_sanitized)
    add_kernels(all amx simd/amx.h runtime ${avx512_flags} ${vnni_flags} -mavx512bf16
      -DEBBTIDE_DOT_PRODUCTS -mamx-tile -mamx-int8 -mamx-bf16)
    target_compile_definitions(runtime PRIVATE EBBTIDE_HAS_AMX)
  endif()
  check_cxx_compiler_flag(-mavxvnni compiler_has_avx_vnni)
  if(compiler_has_avx_vnni AND NOT is_sanitized) # the same C++ as avx2 runs
    add_kernels(integer avx2_vnni simd/avx2.h runtime ${avx2_flags} -mavxvnni -DEBBTIDE_VNNI)
    target_compile_definitions(runtime PRIVATE EBBTIDE_HAS_AVX2_VNNI)
  endif()
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  # GCC's early scheduling hoists a tile's loads until its sums spill.
  add_kernels(all neon simd/neon.h runtime -march=armv8.2-a+dotprod
    $<$<CXX_COMPILER_ID:GNU>:-fno-schedule-insns>)
endif()

if(NOT EBBTIDE_NATIVE_TESTS)
  nanobind_add_module(_kernels
    csrc/bindings/attention.cpp
    csrc/bindings/encoder.cpp
    csrc/bindings/experts.cpp
    csrc/bindings/lora.cpp
    csrc/bindings/module.cpp
    csrc/bindings/packing.cpp)
  # Each of these files spends most of its time on the same headers.
  set_target_properties(_kernels PROPERTIES UNITY_BUILD ON)
  target_link_libraries(_kernels PRIVATE runtime)
  install(TARGETS _kernels LIBRARY DESTINATION ebbtide)
  return()
endif()

add_executable(kernels_test
  csrc/tests/kernels_main.cpp
  csrc/tests/attention_test.cpp
  csrc/tests/encoder_test.cpp
  csrc/tests/experts_test.cpp
  csrc/tests/integer_test.cpp
  csrc/tests/latent_attention_test.cpp
  csrc/tests/linear_test.cpp
  csrc/tests/lora_test.cpp
  csrc/tests/program_test.cpp
  csrc/tests/recurrent_test.cpp
  csrc/tests/rowwise_test.cpp
  csrc/tests/sampler_test.cpp)
target_compile_options(kernels_test PRIVATE -O1) # the references take longer to compile than to run
add_executable(thread_pool_test csrc/tests/thread_pool_test.cpp)
foreach(test kernels_test thread_pool_test)
  target_link_libraries(${test} PRIVATE runtime)
  add_test(NAME ${test} COMMAND ${test})
endforeach()

if(tests_best_only)
  target_compile_definitions(kernels_test PRIVATE EBBTIDE_BEST_KERNELS_ONLY)
endif()
if(CMAKE_CROSSCOMPILING AND TARGET kernels_neon)
  target_compile_definitions(kernels_test PRIVATE EBBTIDE_EXPECT_NEON)
endif()
if(avx2_flags AND NOT is_sanitized)
  set(imitation_flags ${avx2_flags} -O1 -Wno-psabi)
  set(as_avx2 tests/imitated.h kernels_test ${imitation_flags}
    "-DEBBTIDE_IMITATED_HEADER=\"simd/avx2.h\"")
  set(as_avx512 tests/imitated.h kernels_test ${imitation_flags}
    "-DEBBTIDE_IMITATED_HEADER=\"simd/avx512.h\"")
  add_kernels(integer imitated_avx2_vnni ${as_avx2} -DEBBTIDE_VNNI)
  add_kernels(all imitated_avx512 ${as_avx512})
  add_kernels(all imitated_avx512_bf16 ${as_avx512} -DEBBTIDE_VNNI -DEBBTIDE_DOT_PRODUCTS)
  add_kernels(all imitated_amx tests/imitated.h kernels_test ${imitation_flags}
    "-DEBBTIDE_IMITATED_HEADER=\"simd/amx.h\"" -DEBBTIDE_VNNI -DEBBTIDE_DOT_PRODUCTS)
  target_compile_definitions(kernels_test PRIVATE EBBTIDE_IMITATE_AVX512)
  set(wide_objects $<TARGET_OBJECTS:kernels_avx2> $<TARGET_OBJECTS:kernels_avx512_bf16>)
  if(TARGET kernels_amx)
    list(APPEND wide_objects $<TARGET_OBJECTS:kernels_amx>)
  endif()
  add_test(NAME no_wide_code_is_shared COMMAND ${CMAKE_COMMAND} -DNM=${CMAKE_NM}
    "-DOBJECTS=${wide_objects}" -P ${CMAKE_CURRENT_LIST_DIR}/tests/shared_symbols.cmake)
endif()
