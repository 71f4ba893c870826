// XXH64, the checksum of what is kept on disk. It runs at memory's speed on any 64-bit CPU.
#pragma once

#include <cstddef>
#include <cstdint>

namespace ebbtide::disk {

uint64_t xxh64(const void* data, size_t size, uint64_t seed);

}  // namespace ebbtide::disk
