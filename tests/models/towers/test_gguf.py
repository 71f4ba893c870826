"""Towers from an mmproj and from Ollama's files, and how an mmproj is found."""

import functools
import re
import shutil

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from ebbtide.cli import main
from ebbtide.types.errors import ModelLoadError
from ebbtide.weights.gguf.naming import choose_mmproj
from tests.gguf_files import write_gguf
from tests.models.comparing import TOLERANCE
from tests.models.towers.running import build, encode, errors_of, run
from tests.vision_checkpoints import save_vision_model
from tests.vision_gguf_files import (
    mmproj_parts,
    model_for_gguf,
    ollama_parts,
    sizes_for_gguf,
    text_parts,
)
from tests.weights.test_download import hub  # noqa: F401


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    @functools.cache
    def save(family):
        return save_vision_model(model_for_gguf(family), family, tmp_path_factory.mktemp(family))

    return save


@pytest.fixture(scope="module")
def converted(source, tmp_path_factory):
    """A family's text file, with its mmproj beside it."""

    @functools.cache
    def write(family):
        folder = tmp_path_factory.mktemp("gguf")
        write_gguf(folder / "mmproj-F16.gguf", *mmproj_parts(source(family), family))
        return write_gguf(folder / "tiny-F32.gguf", *text_parts(source(family), family))

    return write


@pytest.fixture
def alone(converted, tmp_path):
    return lambda family: shutil.copy(converted(family), tmp_path / "tiny-F32.gguf")


@pytest.mark.parametrize(
    "family", ["idefics3", "qwen3_vl", "qwen3_5", "gemma3", "gemma4_e", "gemma4_unified"]
)
def test_a_model_with_its_mmproj_gets_transformers_logprobs(converted, family):
    result = run(converted(family), family, **sizes_for_gguf(family))
    assert errors_of(result, family, model_for_gguf(family)).mean() < TOLERANCE


@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3", "gemma4_moe"])
def test_ollamas_file_has_the_same_tower(source, converted, family, tmp_path):
    blob = write_gguf(tmp_path / "sha256-00ff", *ollama_parts(source(family), family))
    np.testing.assert_array_equal(encode(blob), encode(converted(family)))
    np.testing.assert_allclose(encode(blob), encode(source(family)), atol=0.05)


def test_an_older_mmproj_has_up_and_down_swapped(source, converted, alone, tmp_path):
    metadata, tensors = mmproj_parts(source("gemma3"), "gemma3")
    other = {"ffn_up": "ffn_down", "ffn_down": "ffn_up"}
    tensors = {re.sub("|".join(other), lambda m: other[m[0]], n): t for n, t in tensors.items()}
    write_gguf(tmp_path / "mmproj-model-f16.gguf", metadata, tensors)
    np.testing.assert_array_equal(encode(alone("gemma3")), encode(converted("gemma3")))


def test_a_quantised_mmproj_is_close(source, converted, alone, tmp_path):
    metadata, tensors = mmproj_parts(source("idefics3"), "idefics3")

    def type_of(name):
        return Type.F16 if tensors[name].shape[-1] % 32 else Type.Q8_0

    write_gguf(tmp_path / "mmproj-Q8_0.gguf", metadata, tensors, type_of)
    errors = np.abs(encode(alone("idefics3")) - encode(converted("idefics3")))
    assert 0 < errors.max() < 0.05


def test_an_mmproj_can_be_named_or_turned_off(converted, alone):
    mmproj, path = converted("gemma3").with_name("mmproj-F16.gguf"), alone("gemma3")
    assert "name it with --mmproj" in build(path).why_no_vision
    assert build(path, mmproj=str(mmproj)).weight_files == (path, mmproj)
    assert build(converted("gemma3"), mmproj="off").weight_files == (converted("gemma3"),)


@pytest.mark.parametrize(
    ("other", "reason"), [("qwen3_vl", "'qwen3vl_merger' is not supported"), (None, "GGUF")]
)
def test_a_wrong_mmproj_stops_a_model_only_if_it_was_named(converted, alone, other, reason):
    mmproj = (path := alone("gemma3")).with_name("mmproj-F16.gguf")
    mmproj.write_bytes(converted(other).with_name(mmproj.name).read_bytes() if other else b"<html>")
    assert reason in build(path).why_no_vision
    with pytest.raises(ModelLoadError, match=reason):
        build(path, mmproj=str(mmproj))


@pytest.mark.parametrize(
    ("others", "chosen"),
    [
        ("mmproj-BF16.gguf mmproj-F16.gguf mmproj-F32.gguf Big-4B-Q8_0.gguf", "mmproj-F16.gguf"),
        ("mmproj-Big-4B-Q8_0.gguf mmproj-Big-4B-bf16.gguf", "mmproj-Big-4B-bf16.gguf"),
        ("mmproj-model-f16.gguf ._mmproj-F16.gguf", "mmproj-model-f16.gguf"),
        ("Other-Q4_0.gguf Other.mmproj-f16.gguf Big-4B.mmproj-f16.GGUF", "Big-4B.mmproj-f16.GGUF"),
        ("Other-Q4_0.gguf big_4b-f16-mmproj.gguf mmproj-F16.gguf", "big_4b-f16-mmproj.gguf"),
        ("Other-Q4_0.gguf mmproj-F16.gguf", None),
        ("Other-Q4_0.gguf mmproj-Other-f16.gguf", None),
        ("mmproj-One-f16.gguf mmproj-Other-f16.gguf", None),
    ],
)
def test_no_other_models_mmproj_is_taken(others, chosen):
    model = "Big-4B-UD-Q4_K_XL-00001-of-00002.gguf"
    assert choose_mmproj([model, *others.split()], model, is_repository=False) == chosen


def test_the_hubs_mmproj_is_planned_for_and_comes_with_its_model(hub, converted, capsys):  # noqa: F811
    files = hub.publish("acme/tiny", converted("gemma3").parent)
    files["F32/tiny-F32.gguf"] = files.pop("tiny-F32.gguf")
    files["mmproj-F32.gguf"] = files["mmproj-F16.gguf"]
    assert main(["plan", "acme/tiny:F32", "--memory-limit", "2GiB"]) == 0
    assert "Vision tower" in capsys.readouterr().out
    assert build("acme/tiny:F32").vision is not None
    assert [path.name for path in build("acme/tiny:F32").weight_files][1] == "mmproj-F16.gguf"
    assert "mmproj-F32.gguf" not in hub.downloaded()
    hub.requests.clear()
    assert build("acme/tiny:F32").vision is not None
    assert hub.requests == []


def test_a_processors_config_is_downloaded(hub, source):  # noqa: F811
    hub.publish("acme/tiny", source("idefics3"))
    assert build("acme/tiny").vision.config.processor["image_std"] == [0.3, 0.25, 0.2]
