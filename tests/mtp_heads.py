"""A plain reference for multi-token prediction heads, whose tensors transformers drops.

A head norms a token's embedding and the decoder's final, normed result for the token before. It
projects the two, embedding first, to one row. That goes through a layer with full attention and a
norm, here those of a second model of transformers, and then through the decoder's output head.
"""

import json
import re
import tempfile
from pathlib import Path

import torch

from tests.checkpoints import edit_json, read_tensors, write_tensors
from tests.families import neutral_norm_weight, reference_model, save_model

WITH_HEADS = ("qwen3_5", "qwen3_5_moe", "qwen3_next", "nemotron_h")
_QWEN_NAMES = ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc", "norm")
_NEMOTRON_NAMES = (
    "layers.0.enorm",
    "layers.0.hnorm",
    "layers.0.eh_proj",
    "layers.1.final_layernorm",
)


class ReferenceHead:
    """`decoder` is transformers' model of the family, with these many heads."""

    def __init__(self, family, decoder, num_heads=7):
        self.decoder = decoder
        self.is_nemotron = family == "nemotron_h"
        layers = {"layer_types": ["full_attention"], "num_hidden_layers": 1}
        if self.is_nemotron:
            layers = {"layers_block_type": ["full_attention", "moe"], "num_hidden_layers": 2}
        self.body = reference_model(family, num_heads, seed=1, **layers)
        self.offset = 1 - neutral_norm_weight(decoder, "norm")
        width, generator = decoder.config.hidden_size, torch.Generator().manual_seed(2)
        norms = 0.5 + torch.rand(2, width, generator=generator) - self.offset
        self.embedding_norm, self.hidden_norm = norms.bfloat16()
        projection = torch.randn(width, 2 * width, generator=generator) / (2 * width) ** 0.5
        self.projection = projection.bfloat16()

    @torch.no_grad()
    def hidden_rows(self, token_ids):
        """The decoder's, [tokens, width]."""
        return self.decoder.model(torch.tensor([token_ids]), use_cache=False)[0][0]

    @torch.no_grad()
    def __call__(self, token_ids, hidden_rows):
        """Row i of `hidden_rows` goes with token i. Returns the head's own rows, and its logits."""
        embeddings = self.decoder.get_input_embeddings()(torch.tensor(token_ids))
        both = (
            self._norm(embeddings, self.embedding_norm),
            self._norm(hidden_rows, self.hidden_norm),
        )
        joined = torch.cat(both, dim=-1) @ self.projection.float().T
        rows = self.body.model(inputs_embeds=joined[None], use_cache=False)[0][0]
        return rows, self.decoder.lm_head(rows)

    def _norm(self, rows, weight):
        epsilon = 1e-5 if self.is_nemotron else 1e-6
        scales = (rows.square().mean(-1, keepdim=True) + epsilon).rsqrt()
        return rows * scales * (weight.float() + self.offset)

    def save(self, folder) -> Path:
        """The decoder with the head, under the names of the published checkpoints."""
        folder = save_model(self.decoder, folder)
        with tempfile.TemporaryDirectory() as scratch:
            body = read_tensors(save_model(self.body, scratch))
        *names, final_norm = _NEMOTRON_NAMES if self.is_nemotron else _QWEN_NAMES
        own = {}
        for name, values in body.items():
            if found := re.search(r"layers\..*", name):
                own[f"mtp.{found[0]}"] = values
            elif "norm" in name:
                own[f"mtp.{final_norm}.weight"] = values
        stored_type = own[f"mtp.{final_norm}.weight"].dtype
        weights = self.embedding_norm, self.hidden_norm, self.projection
        for name, values in zip(names, weights, strict=True):
            own[f"mtp.{name}.weight"] = values.float().numpy().astype(stored_type)
        write_tensors(folder, read_tensors(folder) | own)
        path = folder / "config.json"
        if json.loads(path.read_text())["model_type"] != "qwen3_next":  # whose config is silent
            key = "num_nextn_predict_layers" if self.is_nemotron else "mtp_num_hidden_layers"
            edit_json(path, **{key: 1})
        return folder


def save_with_head(folder, family, num_heads=7, **changes) -> Path:
    decoder = reference_model(family, num_heads, **changes)
    return ReferenceHead(family, decoder, num_heads).save(folder)


def add_head(folder, family):
    """To a checkpoint that has the family's decoder, with its default sizes, beside a tower."""
    with tempfile.TemporaryDirectory() as scratch:
        tensors = read_tensors(save_with_head(scratch, family))
    head = {name: values for name, values in tensors.items() if name.startswith("mtp.")}
    write_tensors(folder, read_tensors(folder) | head)
    text_config = json.loads((folder / "config.json").read_text())["text_config"]
    edit_json(folder / "config.json", text_config=text_config | {"mtp_num_hidden_layers": 1})
