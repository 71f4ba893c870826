import os
import signal
import subprocess
import sys
import threading
import time
from collections import namedtuple
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from huggingface_hub import constants, snapshot_download

from ebbtide.config.model import ModelSettings
from ebbtide.models.build import fetch_model
from ebbtide.types.errors import ModelLoadError
from ebbtide.weights.files import locate_model, locate_tokenizer
from ebbtide.weights.hub.cache import CachedRepository
from tests.checkpoints import edit_json, write_checkpoint
from tests.pooling_models import write_encoder, write_modules
from tests.weights.mock_hub import GOOD_TOKEN, MockHub, commit_of

MODEL = "acme/tiny"
LOCATE_IN_A_PROCESS = f"""
import sys
from ebbtide.config.model import ModelSettings
from ebbtide.weights.files import locate_model
locate_model(ModelSettings(model="{MODEL}"), with_weights=True)
print("huggingface_hub" in sys.modules)
"""


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Points this process and its children at the mock, with an empty cache and no token."""
    mock = MockHub()
    monkeypatch.setenv("HF_ENDPOINT", mock.url)
    monkeypatch.setenv("HF_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.delenv("HF_TOKEN", raising=False)
    monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
    monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "no-token"))
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    yield mock
    mock.close()


@pytest.fixture
def source(tmp_path):
    return write_checkpoint(tmp_path / "source", generation_config={"temperature": 0.3})


def locate(with_weights=True, **settings):
    return locate_model(ModelSettings(**{"model": MODEL, **settings}), with_weights)


def refusal(**settings):
    with pytest.raises(ModelLoadError) as caught:
        locate(**settings)
    assert "\n" not in str(caught.value)
    return str(caught.value)


def test_only_the_files_that_are_needed_are_downloaded(hub, tmp_path, capfd):
    source = write_checkpoint(tmp_path / "source", shards=2)
    (source / "additional_chat_templates").mkdir()
    (source / "additional_chat_templates" / "tool_use.jinja").write_text("tools")
    files = hub.publish(MODEL, source)
    needed = dict(files)
    for extra in ("onnx/model.onnx", "pytorch_model.bin", "consolidated.safetensors", "code.py"):
        files[extra] = extra.encode()
    files["original/model.safetensors"] = b"original"

    folder = locate().folder

    assert sorted(hub.downloaded()) == sorted(needed)
    assert {name: (folder / name).read_bytes() for name in needed} == needed
    assert "100%" in capfd.readouterr().err


@pytest.mark.parametrize("settings", [{"with_weights": False}, {"load_format": "dummy"}])
def test_weights_wait_until_they_are_needed(hub, source, settings):
    hub.publish(MODEL, source)
    assert locate(**settings).sampling_defaults == {"temperature": 0.3}
    assert "model.safetensors" not in hub.downloaded()

    hub.requests.clear()
    locate(**settings)
    assert hub.requests == []

    locate()
    assert hub.downloaded() == ["model.safetensors"]


def test_a_downloaded_model_starts_without_the_network_or_its_client(hub, source):
    hub.publish(MODEL, source)
    locate()
    hub.requests.clear()
    output = subprocess.check_output([sys.executable, "-c", LOCATE_IN_A_PROCESS], text=True)
    assert output.strip() == "False"
    assert hub.requests == []


def test_the_cache_is_shared_with_the_hubs_own_tools(hub, source, tmp_path):
    hub.publish(MODEL, source)
    theirs = snapshot_download(MODEL, endpoint=hub.url, cache_dir=tmp_path / "theirs")
    hub.requests.clear()
    assert locate(download_dir=str(tmp_path / "theirs")).folder.samefile(theirs)
    assert hub.requests == []

    ours = locate().folder
    assert ours.samefile(
        snapshot_download(MODEL, cache_dir=tmp_path / "cache", local_files_only=True)
    )


def test_a_mirror_that_announces_a_commit_it_lacks_gives_the_one_it_has(hub, source):
    files = hub.publish(MODEL, source)
    hub.announced_commit = commit_of("newer")
    folder = locate().folder
    assert folder.name == commit_of("main")
    assert {name: (folder / name).read_bytes() for name in files} == files


def test_the_default_cache_is_the_hubs_own():
    assert (
        CachedRepository(MODEL, "main", None).cache_dir == Path(constants.HF_HUB_CACHE).absolute()
    )


def test_a_cache_that_lacks_the_generation_config_is_completed(hub, source, tmp_path):
    hub.publish(MODEL, source)
    patterns = ["config.json", "tokenizer*"]
    snapshot_download(
        MODEL, endpoint=hub.url, cache_dir=tmp_path / "cache", allow_patterns=patterns
    )
    assert locate(with_weights=False).sampling_defaults == {"temperature": 0.3}


def test_a_missing_shard_is_fetched_alone(hub, tmp_path):
    hub.publish(MODEL, write_checkpoint(tmp_path / "source", shards=3))
    shard = locate().weight_files[1]
    shard.resolve().unlink()
    hub.requests.clear()
    assert all(path.exists() for path in locate().weight_files)
    assert hub.downloaded() == [shard.name]


def test_ctrl_c_stops_a_download_and_the_next_start_resumes_it(hub, tmp_path):
    files = hub.publish(MODEL, write_checkpoint(tmp_path / "source", vocab_size=50_000))
    hub.stall_after = constants.DOWNLOAD_CHUNK_SIZE + 1000
    command = [sys.executable, "-c", LOCATE_IN_A_PROCESS]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        try:
            assert hub.is_stalled.wait(100)
            (partial,) = (tmp_path / "cache").rglob("*.incomplete")
            while partial.stat().st_size == 0:
                time.sleep(0.01)
            process.send_signal(signal.SIGINT)
            # The hub is still silent, so a process that waited for the download would never end.
            assert process.wait(60) == -signal.SIGINT
        finally:
            process.kill()

    kept = partial.stat().st_size
    hub.stall_after = None
    hub.requests.clear()
    (weights,) = locate().weight_files
    assert weights.read_bytes() == files["model.safetensors"]
    assert [span for _, _, span in hub.requests if span] == [f"bytes={kept}-"]


def test_a_leftover_that_is_not_the_files_start_is_dropped(hub, source, tmp_path):
    files = hub.publish(MODEL, source)
    (weights,) = locate().weight_files
    blob = weights.resolve()
    blob.unlink()
    blob.with_suffix(".0123abcd.incomplete").write_bytes(bytes(1000))
    assert locate().weight_files[0].read_bytes() == files["model.safetensors"]
    assert not list((tmp_path / "cache").rglob("*.incomplete"))


def test_shards_are_downloaded_side_by_side(hub, tmp_path):
    hub.publish(MODEL, write_checkpoint(tmp_path / "source", shards=3))
    together = threading.Barrier(3, timeout=60)

    def wait_for_the_others(method, path):
        if method == "GET" and path.endswith(".safetensors"):
            together.wait()

    hub.refusal = wait_for_the_others
    assert len(locate().weight_files) == 3
    assert not together.broken


@pytest.mark.parametrize("status", [429, 503])
def test_a_busy_hub_is_asked_again(hub, source, monkeypatch, status):
    monkeypatch.setattr("time.sleep", lambda seconds: None)
    files = hub.publish(MODEL, source)
    hub.refusal = lambda *request: hub.requests.count((*request, None)) <= 2 and status
    assert locate().weight_files[0].read_bytes() == files["model.safetensors"]
    hub.refusal = lambda *request: status
    assert f"answered {status}. Try again later" in refusal(model="acme/other")


@pytest.mark.parametrize("refused", ["/revision/", "/tree/", "/resolve/"])
def test_a_proxys_refusal_is_not_taken_for_a_misspelt_name(hub, source, refused):
    hub.publish(MODEL, source)
    hub.refusal = lambda method, path: refused in path and 403
    assert "refused with 403. Check that a proxy" in refusal()


def test_a_proxy_that_refuses_the_tunnel_is_named(hub, monkeypatch):
    monkeypatch.setenv("HF_ENDPOINT", hub.url.replace("http:", "https:"))
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("https_proxy", hub.url)
    command = [sys.executable, "-c", LOCATE_IN_A_PROCESS]
    message = subprocess.run(command, capture_output=True, text=True).stderr.splitlines()[-1]
    assert "ProxyError: 403" in message
    assert "not found" not in message


@pytest.mark.parametrize("token", ["hf_secret", "hf_secret\n", "hf_secret ", "hf_secret\xe9"])
def test_a_token_reaches_no_message_or_log(hub, source, caplog, capfd, token):
    caplog.set_level("DEBUG")
    hub.publish(MODEL, source)
    hub.gated.add(MODEL)
    assert "hf_secret" not in refusal(hf_token=token) + caplog.text + capfd.readouterr().err


def test_starts_at_the_same_time_download_the_weights_once(hub, source):
    hub.publish(MODEL, source)
    with ThreadPoolExecutor(3) as pool:
        found = list(pool.map(locate, [True, False, True]))
    assert len({files.folder for files in found}) == 1
    assert hub.downloaded().count("model.safetensors") == 1


def test_a_damaged_download_is_not_kept(hub, source):
    files = hub.publish(MODEL, source)
    hub.corrupts_weights = True
    assert "checksum" in refusal()
    hub.corrupts_weights = False
    assert locate().weight_files[0].read_bytes() == files["model.safetensors"]


def test_revisions_are_kept_apart(hub, source, tmp_path):
    hub.publish(MODEL, source)
    hub.publish(MODEL, write_checkpoint(tmp_path / "wide", hidden_size=128), "refs/pr/1")
    assert locate(revision="refs/pr/1").config["hidden_size"] == 128
    assert locate().config["hidden_size"] == 64
    hub.requests.clear()
    commit = locate(revision="refs/pr/1").folder.name
    assert locate(revision=commit).config["hidden_size"] == 128
    assert hub.requests == []
    assert "no revision 'v9'" in refusal(revision="v9")
    assert "is not a branch" in refusal(revision="../../elsewhere")


def test_a_tokenizer_comes_without_its_model(hub, source):
    hub.publish(MODEL, source)
    folder = locate_tokenizer(MODEL, None, ModelSettings(model="another/model"))
    assert sorted(os.listdir(folder)) == ["tokenizer.json", "tokenizer_config.json"]


def test_a_missing_model_is_named(hub):
    assert refusal().startswith(f"{MODEL} was not found")


def test_a_gated_model_asks_for_a_token_and_opens_with_it(hub, source):
    hub.publish(MODEL, source)
    hub.gated.add(MODEL)
    assert "is gated" in refusal()
    assert "hf_wrong" not in refusal(hf_token="hf_wrong")
    assert locate(hf_token=GOOD_TOKEN).weight_files


def test_offline_mode_is_named_as_the_cause(hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert "HF_HUB_OFFLINE" in refusal()
    assert hub.requests == []


def test_with_the_hub_down_what_is_on_disk_is_used(hub, source, caplog):
    (source / "model.safetensors").rename(source / "weights.safetensors")
    hub.publish(MODEL, source)
    downloaded = locate()
    hub.close()
    assert locate() == downloaded
    assert "on disk" in caplog.text
    assert "cannot be reached" in refusal(model="acme/other")


def test_a_full_disk_is_noticed_before_the_download(hub, source, monkeypatch):
    hub.publish(MODEL, source)
    locate(with_weights=False)
    monkeypatch.setattr("shutil.disk_usage", lambda path: namedtuple("Usage", "free")(1000))
    assert "--download-dir" in refusal()


def test_a_download_dir_that_cannot_be_written_is_named(hub, source):
    hub.publish(MODEL, source)
    assert "config.json" in refusal(download_dir=str(source / "config.json"))


def test_weights_that_cannot_be_run_are_not_downloaded(hub, source):
    (source / "model.safetensors").rename(source / "pytorch_model.bin")
    hub.publish("acme/pickled", source)
    assert "pickled weights ('pytorch_model.bin')" in refusal(model="acme/pickled")

    (source / "pytorch_model.bin").rename(source / "model.safetensors")
    edit_json(source / "config.json", quantization_config={"quant_method": "hqq"})
    hub.publish(MODEL, source)
    assert "'hqq'" in refusal()
    assert not {"pytorch_model.bin", "model.safetensors"} & set(hub.downloaded())


def test_modelopts_own_file_is_read_before_any_weights_are_downloaded(hub, source):
    path = source / "hf_quant_config.json"
    path.write_text('{"quantization": {"quant_algo": "W4A8_AWQ"}}')
    hub.publish(MODEL, source)
    for model in (MODEL, str(source)):
        with pytest.raises(ModelLoadError, match=r"hf_quant_config\.json.*'W4A8_AWQ'"):
            fetch_model(ModelSettings(model=model))
    assert "model.safetensors" not in hub.downloaded()
    path.write_text('{"quantization": {"quant_algo": null, "kv_cache_quant_algo": "FP8"}}')
    assert fetch_model(ModelSettings(model=str(source))).weight_files


def test_an_unknown_architecture_is_refused_before_its_weights_are_downloaded(hub, source):
    edit_json(source / "config.json", architectures=["BananaForCausalLM"])
    hub.publish(MODEL, source)
    with pytest.raises(ModelLoadError, match="BananaForCausalLM"):
        fetch_model(ModelSettings(model=MODEL))
    assert "model.safetensors" not in hub.downloaded()


def test_an_embedders_modules_are_fetched_even_after_a_tool_that_left_them_out(hub, tmp_path):
    hub.publish(MODEL, write_modules(write_encoder(tmp_path / "source"), dense=[8]))
    as_transformers = ["config.json", "tokenizer.json", "model.safetensors"]
    snapshot_download(
        MODEL, endpoint=hub.url, cache_dir=tmp_path / "cache", allow_patterns=as_transformers
    )
    sentence = locate(with_weights=False).sentence
    assert [module.kind for module in sentence.modules] == ["Pooling", "Dense", "Normalize"]
    assert sentence.modules[1].config.get("out_features") == 8
    assert not sentence.weight_paths[0].exists()
    assert locate().sentence.weight_paths[0].exists()
    hub.requests.clear()
    locate()
    assert not hub.requests
