// Attention layers and their cache, for Python.
#include "bindings/topics.h"

namespace ebbtide {

void bind_attention(nb::module_& module, nb::class_<Program>& program) {
  nb::enum_<AttentionGate>(module, "AttentionGate")
      .value("NONE", AttentionGate::kNone)
      .value("ELEMENT", AttentionGate::kElement)
      .value("HEAD", AttentionGate::kHead);

  nb::enum_<KvInRow>(module, "KvInRow")
      .value("NONE", KvInRow::kNone)
      .value("KEYS", KvInRow::kKeys)
      .value("KEYS_AND_VALUES", KvInRow::kKeysAndValues);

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
      .def_rw("gate", &AttentionLayer::gate)
      .def_rw("kv_in_row", &AttentionLayer::kv_in_row)
      .def_rw("value_norm_epsilon", &AttentionLayer::value_norm_epsilon)
      .def("set_sinks",
           [](AttentionLayer& self, uintptr_t address) { self.sinks = at<float>(address); })
      .def("set_query_scale", [](AttentionLayer& self, float beta, int period) {
        require(period > 0, "the period of a query scale must be above 0");
        self.query_scale_beta = beta;
        self.query_scale_period = period;
      });

  program.def("add_attention", [](Program& self, AttentionLayer layer, int group, int layer_index,
                                  Rows qkv, Rows angles, Rows output, bool outputs_only,
                                  bool qkv_outputs_only) {
    require(!qkv_outputs_only || (outputs_only && layer.kv_in_row == KvInRow::kNone),
            "a layer that writes the cache needs every row");
    const Attention attention = {layer, group, qkv, angles, output, outputs_only, qkv_outputs_only};
    self.add(AttentionOp{attention, layer_index});
  });
}

}  // namespace ebbtide
