# Fails if kernels for a wide instruction set define a function outside their own namespace. The
# linker could give that copy to all callers, and it would crash on a CPU that lacks the set.
execute_process(COMMAND ${NM} --defined-only ${OBJECTS} OUTPUT_VARIABLE symbols RESULT_VARIABLE failed)
if(failed OR NOT symbols MATCHES "7ebbtide4avx27kernels")
  message(FATAL_ERROR "could not list the kernels' symbols")
endif()
string(REGEX MATCHALL " [TW] [^\n]+" functions "${symbols}")
list(FILTER functions EXCLUDE REGEX "7ebbtide[0-9]+(avx|amx)")
if(functions)
  message(FATAL_ERROR "compiled for a wide instruction set, but shared: ${functions}")
endif()
