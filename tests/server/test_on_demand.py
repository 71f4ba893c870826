"""A server that offers what is on disk, and `ebbtide models`, which lists it."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from ebbtide import LLM, SamplingParams
from ebbtide.cli import main
from tests.checkpoints import copy_checkpoint, edit_json, write_checkpoint, write_json
from tests.gguf_files import convert
from tests.pooling_models import write_embedder
from tests.server.servers import Server, wait_until
from tests.server.watching import within

GOOD = {"a/b/llama", "embedder", "files/tiny-Q8_0", "owner/cached", "ollama:latest"}
PULLED = "hf.co/owner/repo:Q8_0"
COMMIT, DIGEST = "c" * 40, "d" * 64


@pytest.fixture(scope="module")
def disk(tmp_path_factory, tiny_llama):
    """A folder of models, a hub's cache and Ollama's store, each with broken entries."""
    disk = tmp_path_factory.mktemp("disk")
    folder = disk / "models"
    copy_checkpoint(tiny_llama, folder / "a" / "b" / "llama")
    write_embedder(folder / "embedder")
    (folder / "files").mkdir()
    gguf = convert(tiny_llama, folder / "files" / "tiny-Q8_0.gguf")
    shutil.copy(gguf, folder / "files" / "mmproj-other.gguf")
    (folder / "files" / "junk.gguf").write_bytes(b"<html>")
    (folder / "a" / "loop").symlink_to(folder)
    edit_json(write_checkpoint(folder / "unknown") / "config.json", architectures=["Other"])
    (write_checkpoint(folder / "garbled") / "config.json").write_text("{")
    weights = write_checkpoint(folder / "cut") / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    write_checkpoint(folder / "no-weights", weights=False)

    repository = disk / "hub" / "models--owner--cached"
    copy_checkpoint(tiny_llama, repository / "snapshots" / COMMIT)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(COMMIT)
    (disk / "hub" / "models--owner--empty").mkdir()

    manifests = disk / "ollama" / "manifests" / "registry.ollama.ai" / "library" / "ollama"
    manifests.mkdir(parents=True)
    layer = {"mediaType": "application/vnd.ollama.image.model", "digest": f"sha256:{DIGEST}"}
    write_json(manifests / "latest", {"layers": [layer]})
    write_json(manifests / "escape", {"layers": [layer | {"digest": "sha256:../../x"}]})
    (manifests / "garbled").write_text("[")
    adapter = layer | {"mediaType": "application/vnd.ollama.image.adapter"}
    write_json(manifests / "tuned", {"layers": [layer, adapter]})
    pulled = disk / "ollama" / "manifests" / "hf.co" / "owner" / "repo"
    pulled.mkdir(parents=True)
    write_json(pulled / "Q8_0", {"layers": [layer]})
    (disk / "ollama" / "blobs").mkdir()
    shutil.copy(gguf, disk / "ollama" / "blobs" / f"sha256-{DIGEST}")
    return disk


@pytest.fixture(scope="module")
def offering(disk):
    flags = ["--models-dir", disk / "models", disk / "ollama", "--cached-models"]
    flags += ["--max-model-len", 64, "--enable-admin-routes"]
    environment = {"HF_HUB_CACHE": str(disk / "hub"), "HF_HUB_OFFLINE": "1"}
    with Server(disk, *flags, environment=environment) as server:
        yield server.ready()
        assert "Traceback" not in server.log


def cards(server):
    return {card["id"]: card for card in server.get("/v1/models").json["data"]}


def test_each_model_is_loaded_by_its_first_request(offering, tiny_llama):
    assert offering.get("/health").status == 200
    listed = cards(offering)
    assert listed.keys() == GOOD | {PULLED, "cut"}  # only a load reads the weights
    assert not any(card["loaded"] for card in listed.values())
    assert listed["embedder"]["tasks"][0] == "embed"
    assert offering.get("/v1/models/a/b/llama").json == listed["a/b/llama"]

    with LLM(tiny_llama) as llm:
        [output] = llm.generate([5, 6, 7], SamplingParams(temperature=0), use_tqdm=False)
    names = ["a/b/llama", "cut", "owner/cached", "ollama", "files/tiny-Q8_0"] * 3
    with ThreadPoolExecutor(len(names)) as pool:
        replies = list(
            pool.map(lambda name: offering.complete(model=name, prompt=[5, 6, 7]), names)
        )
    for name, reply in zip(names, replies, strict=True):
        if name == "cut":
            assert (reply.status, "cannot be loaded" in reply.error["message"]) == (400, True)
        else:
            assert reply.json["choices"][0]["text"] == output.outputs[0].text
    assert offering.metric("ebbtide:model_loads_total") == 4
    loaded = {name for name, card in cards(offering).items() if card["loaded"]}
    assert loaded == GOOD - {"embedder"} | {"ollama"}
    assert cards(offering)["owner/cached"]["max_model_len"] == 64
    assert offering.post("/v1/embeddings", {"model": "embedder", "input": "tide"}).status == 200


@pytest.mark.parametrize(
    ("name", "status", "cause"),
    [
        ("unknown", 400, "'Other' is not supported"),
        ("garbled", 400, "config.json"),
        ("files/junk", 400, "GGUF"),
        ("ollama:tuned", 400, "ADAPTER"),
        ("ollama:garbled", 400, "manifest"),
        ("ollama:escape", 400, "manifest"),
        ("absent", 404, "'a/b/llama'"),
        ("../models/a/b/llama", 404, "does not exist"),
        ("owner/not-cached", 404, "does not exist"),
        (None, 400, "model is required"),
    ],
)
def test_a_name_that_cannot_be_served_is_told_why(offering, name, status, cause):
    reply = offering.complete(model=name)
    assert (reply.status, reply.error["param"]) == (status, "model")
    assert cause in reply.error["message"]


def test_a_model_that_is_put_there_later_is_offered(offering, disk, tiny_llama):
    late = copy_checkpoint(tiny_llama, disk / "models" / "[late]")
    try:
        wait_until(lambda: "[late]" in cards(offering), "the folder to be read again")
        assert offering.post("/models/unload", {"model": "[late]"}).json["loaded"] is False
        assert "[late]" not in offering.get("/server_info").json["models"]
        assert offering.post("/models/load", {"model": "[late]"}).json["loaded"] is True
        assert offering.post("/models/unload", {"model": "[late]"}).json["loaded"] is False
        assert offering.request("DELETE", "/v1/models/%5Blate%5D").status == 200
    finally:
        shutil.rmtree(late)


def test_an_added_model_takes_the_top_levels_settings(offering, tiny_llama):
    for name, own, context in (("same", {}, 64), ("own", {"max_model_len": None}, 1024)):
        body = {"model": str(tiny_llama), "served_model_name": name, **own}
        assert offering.post("/v1/models", body).json["max_model_len"] == context
        assert offering.request("DELETE", f"/v1/models/{name}").status == 200


def test_the_short_name_of_an_offer_whose_name_is_taken_is_refused(offering, disk, tiny_llama):
    hidden = copy_checkpoint(tiny_llama, disk / "models" / "taken:latest")
    try:
        wait_until(lambda: hidden.name in cards(offering), "the folder to be read again")
        body = {"model": str(tiny_llama), "served_model_name": hidden.name}
        assert offering.post("/v1/models", body).status == 200
        assert offering.complete(model="taken").status == 404
        assert offering.request("DELETE", f"/v1/models/{hidden.name}").status == 200
    finally:
        shutil.rmtree(hidden)


def test_a_command_takes_the_names_that_ollama_lists(disk, capsys, monkeypatch):
    def generated(name):
        status = main(["generate", str(name), "--prompt", "tide", "--temperature", "0", *few])
        return status, *capsys.readouterr()

    few = ["--max-tokens", "4"]
    monkeypatch.setenv("OLLAMA_MODELS", str(disk / "ollama"))
    _, expected, _ = generated(disk / "models" / "files" / "tiny-Q8_0.gguf")
    for name in ("ollama", "ollama:latest", PULLED):
        assert generated(name)[:2] == (0, expected)
    assert "ADAPTER" in generated("ollama:tuned")[2]
    assert main(["run", "ollama"]) == 2
    assert "ebbtide chat" in capsys.readouterr().err


def test_more_models_than_the_limit_holds_all_answer_within_it(tmp_path):
    """The limit has room for the weights of one, and for the tokenizers of two."""
    sizes = {"vocab_size": 60_000, "tie_word_embeddings": True, "max_position_embeddings": 64}
    write_checkpoint(tmp_path / "models" / "0", **sizes)
    for number in range(1, 5):
        copy_checkpoint(tmp_path / "models" / "0", tmp_path / "models" / str(number))
    write_checkpoint(tmp_path / "models" / "huge", **sizes | {"vocab_size": 600_000})
    flags = ["--memory-limit", "200MiB", "--max-num-batched-tokens", 64, "--max-num-seqs", 4]
    with Server(tmp_path, "--models-dir", tmp_path / "models", *flags) as server:
        server.ready()
        with within(server, 200 << 20), ThreadPoolExecutor(5) as pool:
            replies = list(pool.map(lambda name: server.complete(model=name), "01234" * 2))
            assert len({reply.json["choices"][0]["text"] for reply in replies}) == 1
            assert "Removing" in server.log
            held = server.get("/server_info").json["models"].keys()
            assert "does not fit" in server.complete(model="huge").error["message"]
            assert server.get("/server_info").json["models"].keys() == held


def test_the_command_says_of_each_model_whether_it_runs_and_fits(disk, capsys, monkeypatch):
    def listed(*words):
        assert main(["models", *map(str, words), "--format", "json"]) == 0
        return {each["name"]: each for each in json.loads(capsys.readouterr().out)["models"]}

    monkeypatch.setenv("HF_HUB_CACHE", str(disk / "hub"))
    monkeypatch.setenv("OLLAMA_MODELS", str(disk / "ollama"))
    assert {name: each["runs"] for name, each in listed().items()} == {
        **dict.fromkeys(["owner/cached", "ollama:latest", PULLED], True),
        **dict.fromkeys(["ollama:tuned", "ollama:garbled", "ollama:escape"], False),
    }
    models = listed(disk / "models")
    assert {name for name, each in models.items() if not each["runs"]} == {
        *("unknown", "garbled", "cut", "files/junk")
    }
    assert all(bool(each["reason"]) != bool(each["fits"]) for each in models.values())
    llama, files = models["a/b/llama"], disk / "models" / "a" / "b" / "llama"
    size = sum((files / name).stat().st_size for name in ("config.json", "model.safetensors"))
    assert (llama["bytes"], llama["task"], llama["context"]) == (size, "generate", 1024)
    assert (models["embedder"]["task"], models["files/tiny-Q8_0"]["format"]) == (
        "embed",
        "GGUF Q8_0",
    )

    assert main(["models", str(files), "--memory-limit", "100MiB"]) == 0
    table = capsys.readouterr().out
    assert table.splitlines()[1].split()[3:] == ["generate", "BF16", "does", "not", "fit"]
    assert "--memory-limit" in table
    assert main(["models", str(disk / "absent")]) == 1
