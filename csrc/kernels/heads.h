// What happens to one head of one token before attention: its norm and RoPE.
#pragma once

namespace ebbtide::EBBTIDE_ISA {

// The elements of a head from `start`, with zeros past its end.
EBBTIDE_INLINE Floats load_head(const float* head, int start, int head_size) {
  if (start + kLanes <= head_size) return load<Floats>(head + start);
  Floats values = {};
  for (int lane = 0; start + lane < head_size; ++lane) values[lane] = head[start + lane];
  return values;
}

inline float inverse_rms(const float* head, int head_size, float epsilon) {
  Floats squares = {};
  for (int start = 0; start < head_size; start += kLanes) {
    const Floats values = load_head(head, start, head_size);
    squares = multiply_add(values, values, squares);
  }
  return 1.0f / __builtin_sqrtf(sum_of_lanes(squares) / float(head_size) + epsilon);
}

inline void normalize_head(float* head, const float* weight, int head_size, float epsilon) {
  const float scale = inverse_rms(head, head_size, epsilon);
  for (int index = 0; index < head_size; ++index) head[index] = head[index] * scale * weight[index];
}

inline void apply_rope(float* __restrict head, const float* __restrict angles,
                       int num_frequencies) {
  for (int index = 0; index < num_frequencies; ++index) {
    const float cosine = angles[index];
    const float sine = angles[num_frequencies + index];
    const float first = head[index];
    const float second = head[num_frequencies + index];
    head[index] = first * cosine - second * sine;
    head[num_frequencies + index] = second * cosine + first * sine;
  }
}

inline void prepare_head(const AttentionLayer& layer, const float* norm, const float* angles,
                         float* head) {
  if (norm) normalize_head(head, norm, layer.cache.head_size, layer.norm_epsilon);
  if (layer.num_frequencies == 0) return;
  const int count = layer.num_frequencies / layer.rope_sections;
  for (int start = 0; start < 2 * layer.num_frequencies; start += 2 * count) {
    apply_rope(head + start, angles + start, count);
  }
}

}  // namespace ebbtide::EBBTIDE_ISA
