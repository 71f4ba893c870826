"""Gemma 4 12B's text model: Gemma 4 with other defaults, and no per-layer embeddings."""

from dataclasses import replace

from ebbtide.models.families import gemma4

FAMILY = replace(
    gemma4.FAMILY,
    context=262_144,
    defaults={
        **gemma4.FAMILY.defaults,
        "sliding_window": 1024,
        "hidden_size_per_layer_input": 0,
        "use_bidirectional_attention": "vision",
    },
)
