#include "cache/block_hashes.h"

#include <algorithm>

namespace ebbtide {
namespace {

constexpr int32_t kChunkTokens = sha256::kChunkBytes / sizeof(int32_t);

}  // namespace

BlockHashes::BlockHashes(const std::array<uint8_t, sha256::kChunkBytes>& key) {
  sha256::compress(root, key.data());
}

void BlockHashes::extend(const int32_t* tokens, int32_t num_blocks, int32_t block_size) {
  chunks_per_block = (block_size + kChunkTokens - 1) / kChunkTokens;
  Hash state = chain.empty() ? root : chain.back();
  for (auto block = static_cast<int32_t>(chain.size()); block < num_blocks; ++block) {
    if (images) {
      auto image = std::ranges::lower_bound(*images, block * block_size, {}, &ImageHash::start);
      for (; image != images->end() && image->start / block_size == block; ++image) {
        sha256::compress(state, &*image);
      }
    }
    const int32_t* next = tokens + block * block_size;
    const int32_t* const end = next + block_size;
    for (; end - next >= kChunkTokens; next += kChunkTokens) sha256::compress(state, next);
    if (next != end) {
      int32_t padded[kChunkTokens] = {};
      std::copy(next, end, padded);
      sha256::compress(state, padded);
    }
    chain.push_back(state);
  }
}

}  // namespace ebbtide
