// The chained hashes that name a sequence's full blocks.
#pragma once

#include <memory>
#include <vector>

#include "cache/sha256.h"

namespace ebbtide {

// The state of SHA-256 after a key and every token up to the block's end. Sixteen tokens are one
// chunk, so going on from the state costs half of what hashing a parent's digest with them would.
// Two prefixes of whole chunks with one state would be a collision of SHA-256 itself.
using Hash = sha256::State;

// What a request knows of where checkpoints of recurrent state are worth keeping.
struct CheckpointHints {
  int32_t prompt_len = 0;
  std::vector<int32_t> positions;  // in the prompt
  bool keeps_output = true;
};

// An image's tokens are the same for every image, so its digest joins the chain before the block in
// which it starts.
struct ImageHash {
  int32_t tag = INT32_MIN;  // no chunk of tokens begins with it
  int32_t start = 0;
  std::array<uint8_t, 32> digest = {};
  std::array<uint8_t, 24> padding = {};
};
static_assert(sizeof(ImageHash) == sha256::kChunkBytes);

// Outlives a slot, so that a sequence that waits or is preempted hashes no block twice.
struct BlockHashes {
  // The key covers the model and the salt.
  explicit BlockHashes(const std::array<uint8_t, sha256::kChunkBytes>& key = {});

  // Hashes those of the first `num_blocks` that are new. Each is padded with zeros to whole chunks.
  void extend(const int32_t* tokens, int32_t num_blocks, int32_t block_size);

  Hash root = sha256::kInitial;
  std::vector<Hash> chain;
  uint64_t chunks_per_block = 0;
  bool bypass_cache = false;  // it neither hits nor publishes
  CheckpointHints hints;
  // In order of their starts. The choices of a request share them.
  std::shared_ptr<const std::vector<ImageHash>> images;
};

}  // namespace ebbtide
