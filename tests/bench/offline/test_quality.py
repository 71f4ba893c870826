"""`ebbtide bench quality`, against the same figures worked out with transformers."""

import json
import random

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from ebbtide.bench.offline import quality
from ebbtide.cli import main
from tests.checkpoints import copy_checkpoint, read_tensors, write_checkpoint, write_tensors
from tests.weights.replacing import overwrite

WINDOW = 150  # its scored half takes two steps
TEXT = " ".join(random.Random(0).choices(["the", "red", "cat", "né", "of", "is", "zq"], k=600))


@pytest.fixture(scope="module")
def blurred(tiny_llama, tmp_path_factory):
    folder = copy_checkpoint(tiny_llama, tmp_path_factory.mktemp("blurred"))
    tensors = read_tensors(folder)
    for name, tensor in tensors.items():
        if "proj" in name:
            tensors[name] = ((tensor.astype("f4") * 16).round() / 16).astype(tensor.dtype)
    write_tensors(folder, tensors)
    return folder


@pytest.fixture
def bench(tmp_path):
    (tmp_path / "text").write_text(TEXT)

    def run(model, *flags, status=0):
        path = tmp_path / "result.json"
        words = ["bench", "quality", model, "--text", tmp_path / "text", "--window", WINDOW]
        assert main([*map(str, [*words, "--output-json", path, *flags])]) == status
        return json.loads(path.read_text()) if status == 0 else None

    return run


@torch.inference_mode()
def scored(folder, text):
    """The logprobs of each window's second half, and the tokens that follow there."""
    ids = torch.tensor(AutoTokenizer.from_pretrained(folder).encode(text))
    windows = ids[: len(ids) // WINDOW * WINDOW].view(-1, WINDOW)
    logits = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)(windows).logits
    logprobs = logits[:, WINDOW // 2 : -1].double().log_softmax(-1)
    return logprobs.flatten(0, 1), windows[:, WINDOW // 2 + 1 :].flatten()


def test_the_figures_are_those_of_transformers(bench, tiny_llama, blurred):
    result = bench(blurred, "--reference-model", tiny_llama, "--last-bytes", 1500)
    text = TEXT.encode()[-1500:].decode(errors="ignore")
    (ours, targets), (theirs, _) = scored(blurred, text), scored(tiny_llama, text)
    divergence = (theirs.exp() * (theirs - ours)).sum(-1)
    assert result["num_scored_tokens"] == len(targets)
    for key, logprobs in (("perplexity", ours), ("reference_perplexity", theirs)):
        expected = torch.nn.functional.nll_loss(logprobs, targets).exp().item()
        assert result[key] == pytest.approx(expected, rel=0.005)
    assert result["mean_kl"] == pytest.approx(divergence.mean().item(), rel=0.02)
    assert result["max_kl"] == pytest.approx(divergence.max().item(), rel=0.1)
    agreement = (ours.argmax(-1) == theirs.argmax(-1)).double().mean().item()
    assert result["agreement"] == pytest.approx(agreement, abs=0.03)
    assert agreement < 0.9
    assert result["format_version"] == 1


def test_a_copy_of_the_model_does_not_diverge(bench, tiny_llama, tmp_path):
    result = bench(copy_checkpoint(tiny_llama, tmp_path / "copy"), "--reference-model", tiny_llama)
    assert (result["perplexity_ratio"], result["agreement"]) == (1, 1)
    assert result["max_kl"] < 1e-5


def test_a_format_is_compared_with_bf16(bench, tiny_llama):
    int8, int4 = (bench(tiny_llama, "--quantization", name) for name in ("int8", "int4"))
    assert int8["reference_perplexity"] == bench(tiny_llama)["perplexity"]
    assert 0 < 10 * int8["mean_kl"] < int4["mean_kl"]


def test_a_kept_reference_is_not_run_again(bench, tiny_llama, blurred, tmp_path, monkeypatch):
    compared = bench(blurred, "--reference-model", tiny_llama)
    kept = ["--reference-file", tmp_path / "kept"]
    alone = bench(tiny_llama, *kept)
    assert (
        alone["perplexity"] == compared["reference_perplexity"] == bench(tiny_llama)["perplexity"]
    )
    assert "mean_kl" not in alone

    rigs, make_rig = [], quality.Rig
    monkeypatch.setattr(quality, "Rig", lambda *given: rigs.append(given) or make_rig(*given))
    assert bench(blurred, "--reference-model", tiny_llama, *kept)["mean_kl"] == compared["mean_kl"]
    assert len(rigs) == 1


def test_a_kept_reference_follows_the_content_of_the_weights(bench, tmp_path, capsys):
    model, other = write_checkpoint(tmp_path / "a"), write_checkpoint(tmp_path / "b", seed=1)
    weights, kept = model / "model.safetensors", ("--reference-file", tmp_path / "kept")
    first = bench(model, *kept)["perplexity"]
    weights.touch()
    assert bench(model, *kept)["perplexity"] == first
    overwrite(weights, other / weights.name)
    bench(model, *kept, status=2)
    assert "another model" in capsys.readouterr().err


def test_mistakes_are_named_and_overwrite_nothing(bench, tiny_llama, blurred, tmp_path, capsys):
    kept, short, text = tmp_path / "kept", tmp_path / "short", tmp_path / "text"
    bench(tiny_llama, "--reference-file", kept)
    short.write_bytes(kept.read_bytes()[:-1])
    other = write_checkpoint(tmp_path / "other", vocab_size=2000)
    for model, flags, message in (
        (blurred, ["--reference-file", kept], "another model"),
        (tiny_llama, ["--reference-file", kept, "--window", 64], "another window"),
        (tiny_llama, ["--reference-file", kept, "--last-bytes", 999], "another text"),
        (tiny_llama, ["--reference-file", short], "truncated"),
        (tiny_llama, ["--reference-file", text], "is not a file of"),
        (tiny_llama, ["--reference-model", other], "not forms of one model"),
        (tiny_llama, ["--last-bytes", 50], "one window takes 150"),
        (tiny_llama, ["--skip-tokenizer-init"], "needs a tokenizer"),
    ):
        bench(model, *flags, status=2)
        assert message in capsys.readouterr().err
    assert text.read_text() == TEXT
