// One token's norms and RoPE, and the write of its keys and values into the cache.
#pragma once

#include "kernels/attention/float16_cache.h"

namespace ebbtide::EBBTIDE_ISA {

inline void prepare_queries(const AttentionLayer& layer, const CacheWriteTask& task, int kv_head) {
  const int head_size = layer.cache.head_size;
  const int width = layer.heads_per_kv() * head_size;
  float* queries = task.qkv + kv_head * width;
  for (int start = 0; start < width; start += head_size) {
    prepare_head(layer, layer.query_norm, task.angles, queries + start);
  }
  if (task.query_scale == 1) return;
  for (int index = 0; index < width; ++index) queries[index] *= task.query_scale;
}

// Returns a head's values. If they are normed or the key is about to change, they go to `spare`.
inline const float* prepare_values(const AttentionLayer& layer, const float* key, float* spare) {
  const int head_size = layer.cache.head_size;
  const bool are_keys = layer.kv_in_row == KvInRow::kKeys;
  const bool has_norm = layer.value_norm_epsilon >= 0;
  const float* values = are_keys ? key : key + layer.cache.num_kv_heads * head_size;
  if (!are_keys && !has_norm) return values;
  const float scale = has_norm ? inverse_rms(values, head_size, layer.value_norm_epsilon) : 1;
  for (int index = 0; index < head_size; ++index) spare[index] = values[index] * scale;
  return spare;
}

inline void write_cache(const AttentionLayer& layer, const CacheWriteTask& task) {
  const KvLayer& cache = layer.cache;
  if (layer.kv_in_row == KvInRow::kNone) {
    for (int head = task.first_head; head < task.end_head; ++head)
      prepare_queries(layer, task, head);
    return;
  }
  uint32_t* first_tile = cache.tile(task.blocks, 0, task.position);
  if (cache.is_latent()) {
    const auto write = with_format(cache, []<class Format>() { return Format::write_latent; });
    return write(cache, task.qkv, first_tile, task.position % kTileTokens, task.is_last);
  }
  for (int head = task.first_head; head < task.end_head; ++head) {
    // A key goes into every line of its tile's keys, and while decoding none of them is cached.
    const uint32_t* tile = first_tile + head * cache.head_words();
    for (int word = 0; word < cache.half_tile(); word += kStripWidth) prefetch(tile + word);
    prepare_queries(layer, task, head);
  }
  const auto write = with_format(cache, []<class Format>() { return Format::write; });
  for (int head = task.first_head; head < task.end_head; ++head) {
    float* key = task.qkv + (layer.num_heads + head) * cache.head_size;
    alignas(kLineBytes) float spare[kMaxHeadSize];
    const float* values = prepare_values(layer, key, spare);
    prepare_head(layer, layer.key_norm, task.angles, key);
    write(cache, key, values, first_tile + head * cache.head_words(), task.position % kTileTokens,
          task.is_last);
  }
}

}  // namespace ebbtide::EBBTIDE_ISA
