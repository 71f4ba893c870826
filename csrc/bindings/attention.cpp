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
             [](int num_kv_heads, int head_size, int rope_size, int block_size, int element_bytes) {
               const KvLayer cache = {.block_size = block_size,
                                      .num_kv_heads = num_kv_heads,
                                      .head_size = head_size,
                                      .element_bytes = element_bytes};
               return (rope_size ? cache.as_latent(rope_size) : cache).layer_bytes();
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
      .def("store_float16",
           [](AttentionLayer& self, const Kernels& kernels) {
             require(kernels.takes_float16() && !self.cache.has_scales(),
                     "these kernels take no float16, or the cache has 8 bits");
             self.cache.is_float16 = true;
           })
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
                                  bool qkv_outputs_only, bool bidirectional_images) {
    require(!qkv_outputs_only || (outputs_only && layer.kv_in_row == KvInRow::kNone),
            "a layer that writes the cache needs every row");
    const Attention attention = {
        layer, group, qkv, angles, output, outputs_only, qkv_outputs_only, bidirectional_images};
    self.add(AttentionOp{attention, layer_index});
  });
}

void bind_latent_attention(nb::module_& module, nb::class_<Program>& program) {
  module.attr("MAX_ROPE_SIZE") = kMaxRopeSize;

  nb::class_<LatentLayer>(module, "LatentLayer")
      .def(
          "__init__",
          [](LatentLayer* self, int num_heads, int latent_size, int rope_size, int key_size,
             int value_size, bool interleaved) {
            new (self)
                LatentLayer{num_heads, latent_size, rope_size, key_size, value_size, interleaved};
            require(std::max(latent_size, key_size) <= kMaxHeadSize && rope_size > 0 &&
                        rope_size <= kMaxRopeSize && rope_size % 2 == 0,
                    "no kernel takes latent attention of this shape");
          },
          "num_heads"_a, "latent_size"_a, "rope_size"_a, "key_size"_a, "value_size"_a,
          "interleaved"_a)
      .def_prop_ro("floats_width", &LatentLayer::floats_width)
      .def_prop_ro("activations_width", &LatentLayer::activations_width)
      .def("attention_layer", &LatentLayer::attention_layer)
      .def("set_weights",
           [](LatentLayer& self, uintptr_t norm, float epsilon, PackedMatrix key_up,
              PackedMatrix value_up) {
             self.norm_weight = at<float>(norm);
             self.epsilon = epsilon;
             self.key_up = key_up;
             self.value_up = value_up;
           })
      .def("set_rows",
           [](LatentLayer& self, Rows latents, Rows floats, Rows activations, int num_rows) {
             self.latents = latents;
             self.floats = floats;
             self.activations = activations;
             self.wave_rows = num_rows;
           });

  program.def("add_latent_attention",
              [](Program& self, AttentionLayer layer, LatentLayer latent, int group,
                 int layer_index, Rows queries, Rows angles, Rows output, bool outputs_only) {
                require(latent.wave_rows > 0, "latent attention has no scratch");
                const Attention attention = {layer, group, queries, angles, output, outputs_only};
                self.add(AttentionOp{attention, layer_index, latent});
              });
}

}  // namespace ebbtide
