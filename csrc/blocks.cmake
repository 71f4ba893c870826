# The page allocator, the block manager and the n-gram index: the module ebbtide._blocks, or tests.
add_library(ebbtide_blocks STATIC
  csrc/memory/host_backing_linux.cpp
  csrc/memory/ledger.cpp
  csrc/memory/page_pool.cpp
  csrc/cache/block_hashes.cpp
  csrc/cache/block_manager.cpp
  csrc/cache/block_manager_disk.cpp
  csrc/cache/block_manager_moves.cpp
  csrc/cache/disk/catalog.cpp
  csrc/cache/disk/reader.cpp
  csrc/cache/disk/segment_index.cpp
  csrc/cache/disk/store.cpp
  csrc/cache/disk/volume_linux.cpp
  csrc/cache/disk/writer.cpp
  csrc/cache/disk/xxh64.cpp
  csrc/cache/ngram_index.cpp
  csrc/cache/prefix_index.cpp
  csrc/cache/sha256.cpp
  csrc/cache/state_cache.cpp)
target_link_libraries(ebbtide_blocks PUBLIC Threads::Threads)

if(EBBTIDE_NATIVE_TESTS)
  add_executable(blocks_test csrc/tests/blocks_test.cpp)
  target_link_libraries(blocks_test PRIVATE ebbtide_blocks)
  add_test(NAME blocks COMMAND blocks_test)
  add_executable(disk_test csrc/tests/disk_test.cpp)
  target_link_libraries(disk_test PRIVATE ebbtide_blocks)
  add_test(NAME disk COMMAND disk_test)
else()
  nanobind_add_module(_blocks NB_STATIC csrc/cache/bindings.cpp csrc/cache/disk/bindings.cpp
    csrc/cuda/bindings.cpp csrc/cuda/device_backing.cpp csrc/cuda/device_blocks.cpp
    csrc/cuda/driver.cpp)
  target_link_libraries(_blocks PRIVATE ebbtide_blocks ${CMAKE_DL_LIBS})
  install(TARGETS _blocks LIBRARY DESTINATION ebbtide)
endif()
