"""The ways to name a GGUF model, on disk and on the hub."""

import pytest
from gguf import GGMLQuantizationType as Type

from ebbtide.cli import main
from ebbtide.config.model import ModelSettings
from ebbtide.models.build import fetch_model
from ebbtide.types.errors import ModelLoadError
from ebbtide.weights.files import locate_model
from ebbtide.weights.gguf.naming import choose_model
from tests.checkpoints import copy_checkpoint
from tests.gguf_files import convert, converted, write_gguf
from tests.weights.test_download import hub  # noqa: F401

REPOSITORY = "acme/tiny-GGUF"
PARTS = [f"Q8_0/tiny-Q8_0-0000{part}-of-00003.gguf" for part in (1, 2, 3)]
NAMES = [
    *("M-Q4_K_M.gguf", "M-UD-Q4_K_M.gguf", "M-Q4_K_S.gguf", "M-IQ4_NL.gguf", "M.Q4_0.gguf"),
    *("M-Q4_0_4_4.gguf", "M-BF16.gguf", "M-f16.gguf", "mmproj-f16.gguf", "._M-f16.gguf"),
    *("m-q6_k.gguf", "m-q6_k-00001-of-00002.gguf", "m-q6_k-00002-of-00002.gguf"),
    *("M-Q5_K_M-imat.gguf", "a-Q8_0.gguf", "b-Q8_0.gguf", "mtp-M-BF16.gguf", "README.md"),
]


@pytest.fixture(scope="module")
def quants(tiny_llama, tmp_path_factory):
    folder = tmp_path_factory.mktemp("quants")
    (folder / "Q8_0").mkdir()
    convert(tiny_llama, folder / "Q8_0" / "tiny-Q8_0.gguf", Type.Q8_0, tensors_per_part=8)
    convert(tiny_llama, folder / "tiny-Q4_0.gguf", Type.Q4_0)
    convert(tiny_llama, folder / "tiny-Q5_1.gguf", Type.Q5_1)
    return folder


def file_names(model, **settings):
    files = locate_model(ModelSettings(model=str(model), **settings), with_weights=True)
    return [path.name for path in files.weight_files]


@pytest.mark.parametrize(
    ("wanted", "chosen"),
    {
        "q4_k_m": "M-Q4_K_M.gguf",
        "UD-Q4_K_M": "M-UD-Q4_K_M.gguf",
        "Q4_0": "M.Q4_0.gguf",
        "F16": "M-f16.gguf",
        "Q6_K": "m-q6_k.gguf",
        "Q5_K_M": "M-Q5_K_M-imat.gguf",
        "b-Q8_0.gguf": "b-Q8_0.gguf",
    }.items(),
)
def test_a_quant_picks_its_own_file(wanted, chosen):
    assert choose_model("repo", NAMES, wanted) == chosen


@pytest.mark.parametrize(
    ("wanted", "message"),
    [("Q8_0", "several.*a-Q8_0"), ("Q4_K", "no GGUF model"), (None, "several")],
)
def test_nothing_is_guessed(wanted, message):
    with pytest.raises(ModelLoadError, match=message):
        choose_model("repo", NAMES, wanted)


def test_names_on_disk(quants, tiny_llama, tmp_path):
    assert (
        file_names(f"{quants}:q4_0") == file_names(quants / "tiny-Q4_0.gguf") == ["tiny-Q4_0.gguf"]
    )
    assert len(file_names(f"{quants}:Q8_0")) == 3
    with pytest.raises(ModelLoadError, match="one of 'Q4_0', 'Q5_1'"):
        file_names(quants)
    for name in ("sha256-1f", "one.GGUF"):
        (tmp_path / name).symlink_to(quants / "tiny-Q4_0.gguf")
        assert file_names(tmp_path / name) == [name]
    assert file_names(tmp_path) == ["one.GGUF"]
    with pytest.raises(ModelLoadError, match="no such file"):
        file_names(tmp_path / "absent.gguf")

    both = copy_checkpoint(tiny_llama, tmp_path / "both")
    (both / "one.gguf").symlink_to(quants / "tiny-Q4_0.gguf")
    assert file_names(both) == ["model.safetensors"]
    assert file_names(both, load_format="gguf") == ["one.gguf"]
    with pytest.raises(ModelLoadError, match="no GGUF file"):
        file_names(tiny_llama, load_format="gguf")
    with pytest.raises(ModelLoadError, match="load_format is safetensors"):
        file_names(both / "one.gguf", load_format="safetensors")


def test_only_the_wanted_files_are_downloaded_and_only_once(hub, quants):  # noqa: F811
    hub.publish(REPOSITORY, quants)
    assert len(file_names(f"{REPOSITORY}:Q8_0")) == 3
    assert file_names(f"{REPOSITORY}/tiny-Q4_0.gguf") == ["tiny-Q4_0.gguf"]
    assert sorted(hub.downloaded()) == [*PARTS, "tiny-Q4_0.gguf"]
    hub.requests.clear()
    for name in (":q8_0", ":Q4_0", f"/{PARTS[1]}"):
        assert fetch_model(ModelSettings(model=REPOSITORY + name)).weight_files
    assert hub.requests == []
    for name in ("", ":Q6_K"):
        with pytest.raises(ModelLoadError, match="one of 'Q4_0', 'Q5_1', 'Q8_0'"):
            file_names(REPOSITORY + name)


def test_a_bare_hub_id_means_gguf_only_where_there_is_nothing_else(hub, tiny_llama, tmp_path):  # noqa: F811
    both = copy_checkpoint(tiny_llama, tmp_path / "both")
    convert(tiny_llama, both / "m-Q4_0.gguf", Type.Q4_0)
    hub.publish("acme/both", both)
    assert file_names("acme/both", load_format="gguf") == ["m-Q4_0.gguf"]
    assert file_names("acme/both") == ["model.safetensors"]

    del hub.publish("acme/one", both)["model.safetensors"]
    assert file_names("acme/one") == ["m-Q4_0.gguf"]
    hub.requests.clear()
    assert file_names("acme/one") == ["m-Q4_0.gguf"]
    assert hub.requests == []


def test_plans_and_refusals_need_only_the_header(hub, quants, tiny_llama, tmp_path, capsys):  # noqa: F811
    metadata, tensors = converted(tiny_llama)
    other = write_gguf(tmp_path / "m.gguf", metadata | {"general.architecture": "t5"}, tensors)
    hub.publish(REPOSITORY, quants)["t5-F32.gguf"] = other.read_bytes()
    with pytest.raises(ModelLoadError, match="architecture 't5'"):
        fetch_model(ModelSettings(model=f"{REPOSITORY}:F32"))
    plans = []
    for place in (REPOSITORY, quants):
        flags = ["--memory-limit", "2GiB", "--served-model-name", "m"]
        assert main(["plan", f"{place}:Q8_0", *flags]) == 0
        plans.append(capsys.readouterr().out)
    assert plans[0] == plans[1]
    assert not list((tmp_path / "cache").rglob("blobs/*"))
