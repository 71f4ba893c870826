// Attention layers and their cache, for Python.
#include "bindings/topics.h"

namespace ebbtide {

void bind_attention(nb::module_& module, nb::class_<Program>& program) {
  nb::enum_<AttentionGate>(module, "AttentionGate")
      .value("NONE", AttentionGate::kNone)
      .value("ELEMENT", AttentionGate::kElement)
      .value("HEAD", AttentionGate::kHead);


  module.def("kv_layer_bytes",
             [](int num_kv_heads, int head_size, int block_size, int element_bytes) {
               const KvLayer cache = {.block_size = block_size,
                                      .num_kv_heads = num_kv_heads,
                                      .head_size = head_size,
                                      .element_bytes = element_bytes};
               return cache.layer_bytes();
             });

  nb::class_<AttentionLayer>(module, "AttentionLayer")
      .def(
          "__init__",
          [](AttentionLayer* self, int num_heads, int num_kv_heads, int head_size, int block_size,
             int window, int element_bytes, float scale, int num_frequencies, float soft_cap,
             uintptr_t query_norm, uintptr_t key_norm, float norm_epsilon) {
            const KvLayer cache = {.block_size = block_size,
                                   .num_kv_heads = num_kv_heads,
                                   .head_size = head_size,
                                   .window = window,
                                   .element_bytes = element_bytes};
            new (self) AttentionLayer{cache,
                                      num_heads,
                                      scale,
                                      num_frequencies,
                                      soft_cap,
                                      at<float>(query_norm),
                                      at<float>(key_norm),
                                      norm_epsilon};
          },
          "num_heads"_a, "num_kv_heads"_a, "head_size"_a, "block_size"_a, "window"_a,
          "element_bytes"_a, "scale"_a, "num_frequencies"_a, "soft_cap"_a = 0.0f,
          "query_norm_address"_a = 0, "key_norm_address"_a = 0, "norm_epsilon"_a = 0.0f)
      .def_rw("gate", &AttentionLayer::gate);

  program      .def("add_attention",
           [](Program& self, AttentionLayer layer, int group, int layer_index, Rows qkv,
              Rows angles, Rows output, bool outputs_only) {
             self.add(AttentionOp{{layer, group, qkv, angles, output, outputs_only}, layer_index});
           });
}

}  // namespace ebbtide
