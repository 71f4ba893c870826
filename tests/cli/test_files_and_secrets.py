"""What holds for every command: it destroys nothing that it reads, and shows no secret."""

import shlex
import shutil

import pytest

from ebbtide.cli import main


@pytest.fixture
def folder(tmp_path, tiny_llama, monkeypatch):
    shutil.copytree(tiny_llama, tmp_path / "model")
    (tmp_path / "data").write_text('{"turns": ["a"]}')
    (tmp_path / "c.yaml").write_text("seed: 0")
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.mark.parametrize("link", ["symlink_to", "hardlink_to"])
@pytest.mark.parametrize(
    ("line", "read"),
    [
        ("bench throughput model --dataset-path data --output-json", "data"),
        ("bench throughput model --output-json", "model/config.json"),
        ("bench latency model --config c.yaml --output-json", "c.yaml"),
        ("bench latency model --chat-template data --output-json", "data"),
        ("bench latency other --tokenizer model --output-json", "model/tokenizer.json"),
        ("bench kernels model --output-json", "model/model.safetensors"),
        ("bench memory model --trace data --output-json", "data"),
        ("bench memory model --trace data --plot", "data"),
        ("bench quality model --text data --output-json", "data"),
        ("bench quality model --text c.yaml --reference-file data --output-json", "data"),
        ("bench quality a --text data --reference-model model --output-json", "model/config.json"),
        ("bench compare data c.yaml --output-json", "data"),
        ("bench compare model c.yaml --plot", "model/config.json"),
        ("tune model -o", "model/config.json"),
        ("run-batch model -i data --config c.yaml --overwrite -o", "c.yaml"),
    ],
)
def test_an_output_that_is_one_of_the_runs_own_files_is_refused(folder, line, read, link, capsys):
    before = (folder / read).read_bytes()
    getattr(folder / "out.png", link)(folder / read)
    assert main([*line.split(), "out.png"]) == 2
    assert "would be overwritten" in capsys.readouterr().err
    assert (folder / read).read_bytes() == before


def assert_fails_and_tells_nothing(words, capsys, caplog):
    assert main(words) != 0
    said = "".join(capsys.readouterr()) + caplog.text
    assert said
    assert "s3cr" not in said


@pytest.mark.parametrize(
    "line",
    [
        "serve model --api-kye s3cret",
        "serve model --apikey=s3cret",
        "serve model --api-keys3cret",
        "serve model --api-key -s3cret",
        "serve model --api-key a -s3cret=",
        "serve model --admin-api-key --s3cret",
        "serve model --api-key:s3cret",
        "serve '--api-key s3cret'",
        "plan ./EBBTIDE_API_KEY=s3cret",
        'serve model --model-loader-extra-config \'{"key": "s3cret"}\'',
        "serve model --ray-address ray://me:s3cret@127.0.0.1:9",
        "bench latency model --hf-token a s3cret",
        "bench serve --api-key a s3cret",
        "bench serve --header 'Authorization: Bearer s3cret=='",
        "bench serve --base-url http://me:s3cret@127.0.0.1:9",
        "bench serve --base-url http://me:s3cret/a@127.0.0.1:9",
        "bench serve --base-url me:s3cret@127.0.0.1:x",
        "bench serve --base-url http://127.0.0.1:9?key=s3cret",
        "bench serve --host me:s3cret@127.0.0.1",
        "top --base-url http://me:s3cret@127.0.0.1",
        "top --base-url ftp://me:s3cret@127.0.0.1",
        "run-batch model -o out -i s3://me:s3cret@bucket/in",
        "run-batch model -o out -i http://me:s3cret?a@127.0.0.1:9/in",
        "run-batch model -i data -o s3://bucket/out?to=a@b&signature=s3cret",
    ],
)
def test_a_mistake_on_the_command_line_shows_no_secret(folder, line, capsys, caplog):
    assert_fails_and_tells_nothing(shlex.split(line), capsys, caplog)


@pytest.mark.parametrize(
    "text",
    [
        "api-key: *s3cret",
        "api-key: !s3cret",
        "api-key: !s3cret!a b",
        "api-key: [&s3cret a, &s3cret b]",
        "api-key: &s3cret [*s3cret]",
        "api-key: {s3cret}",
        "api-key: 's3cret",
        "{api-key:s3cret}",
        "port: 80\n api-key:s3cret",
        "api-kye: s3cret\nseed: 1",
    ],
)
def test_a_mistake_in_a_config_file_shows_no_secret(folder, text, capsys, caplog):
    (folder / "c.yaml").write_text(text)
    assert_fails_and_tells_nothing(["config", "model", "--config", "c.yaml"], capsys, caplog)
    main(["config", "model", "--diff", "c.yaml"])
    assert "s3cr" not in "".join(capsys.readouterr())
