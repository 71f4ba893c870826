// The steps of an encoder's program. `ops/encoder.py` says what each computes.
//
// Tensors hold floats unless a comment says otherwise. An `int` that names an input or an output is
// its place among the batch's arrays.
#pragma once

#include "runtime/encoder/program.h"

namespace ebbtide::encoder {

constexpr int kNoArray = -1;

enum class PoolKind { kCls, kLast, kMean, kMax, kMeanSqrtLen, kWeightedMean };

Step read_input(int input, Tensor result);
Step write_output(int output, Tensor x);
Step embed(PackedMatrix table, int ids, float scale, Tensor result);
Step add_table_rows(PackedMatrix table, int ids, int factors, Tensor spare, Tensor sums);

Step norm(Norm, NormResult, Tensor x, Tensor result);
Step to_activations(int width, Tensor x, Tensor result);
// From activations. Each matrix comes after the column of its first output.
Step linear(std::vector<std::pair<int, PackedMatrix>>, Epilogue, Nonlinearity, float scale,
            Tensor x, Tensor result);

// For each section, its cosines and then its sines. `axes` are columns of `positions`.
Step rope_angles(std::vector<float> frequencies, std::vector<int> axes, int sections, float scale,
                 int positions, Tensor result);
// The layer's blocks are single tiles. `kv` has a row for each. See kernels/encoder/bounded.h for
// the other layout of `kv` and `queries`.
Step split_qkv(AttentionLayer, bool is_bounded, Tensor qkv, Tensor angles, Tensor queries,
               Tensor kv);
// Gives activations.
Step attend(AttentionLayer, bool is_bounded, int lookahead, Tensor queries, Tensor kv,
            Tensor result);

// `width` is that of `x`. Pooling takes rows that are each made of `rows_per_result`.
Step merge_rows(int width, int count, bool averages, Tensor x, Tensor result);
Step pool(int width, std::vector<PoolKind>, int rows_per_result, Tensor x, Tensor result);

Step activate(int width, Nonlinearity, Tensor x, Tensor result);
Step tanh(int width, Tensor x, Tensor result);
Step sigmoid(int width, Tensor x, Tensor result);
Step normalize(int width, Tensor x, Tensor result);
Step scale(int width, const float* factor, Tensor x);
Step from_bf16(int width, Tensor x, Tensor result);
Step clamp(int width, const float* bounds, Tensor x, Tensor result);
Step multiply(int width, Tensor left, Tensor right, Tensor result);
Step standardize(int width, const float* means, const float* scales, Tensor x, Tensor result);
// Puts `x` into the result from that column on. Columns must be filled from left to right.
Step copy_columns(int width, int column, Tensor x, Tensor result);

}  // namespace ebbtide::encoder
