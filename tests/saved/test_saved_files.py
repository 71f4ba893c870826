"""Files that an earlier release wrote keep their meaning. Never write them again.

Release 0.1.0 wrote those in its folder, from there and with EBBTIDE_ISA=portable: the config files
with `ebbtide config`, and the answers with `ebbtide run-batch --seed 3`, until the disk was full.
"""

import json
import shutil
from pathlib import Path

import pytest

from ebbtide.cli import main
from ebbtide.config.keys import with_keys
from tests.batch import jobs
from tests.config.command_line import serve_settings


@pytest.fixture(autouse=True)
def _among_the_files(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parent / "0.1.0", tmp_path / "saved"))
    monkeypatch.setenv("EBBTIDE_ISA", "portable")


def values_in_effect(text):
    document = json.loads(text)
    return {
        (index, key): entry["value"]
        for index, section in enumerate([document, *document.get("models", ())])
        for key, entry in section["effective"].items()
    }


@pytest.mark.parametrize("form", ["yaml", "json"])
@pytest.mark.parametrize("name", ["one-model", "two-models"])
def test_a_config_file_gives_the_values_that_it_gave_then(name, form, capsys):
    then = values_in_effect(Path(f"{name}.json").read_text())
    assert main(["config", "--config", f"{name}.{form}", "--format", "json"]) == 0
    now = values_in_effect(capsys.readouterr().out)
    assert len(then) > 90
    assert {key: now[key] for key in then} == then
    assert main(["config", "--config", f"{name}.{form}", "--diff", f"{name}.{form}"]) == 0
    assert with_keys(serve_settings(f"--config {name}.{form}")).server.api_key == ()


def test_a_half_finished_job_resumes_to_an_unbroken_ones_lines():
    begun = Path("answers.jsonl").read_bytes()
    log = jobs.run("./model", "requests.jsonl", "answers.jsonl", "--seed", 3).stderr
    jobs.run("./model", "requests.jsonl", "unbroken.jsonl", "--seed", 3)
    unbroken = Path("unbroken.jsonl").read_bytes()
    assert b"after 10 lines" in log
    assert Path("answers.jsonl").read_bytes() == unbroken
    assert (unbroken.startswith(begun), unbroken.count(b"\n")) == (True, 16)
