"""vLLM's `python -m` paths start their counterparts."""

import subprocess
import sys

import pytest

import ebbtide
from ebbtide.entrypoints.llm import LLM


@pytest.mark.parametrize(
    ("module", "program"),
    [
        ("openai.api_server", "ebbtide serve"),
        ("launchers.api_server.entry", "ebbtide serve"),
        ("openai.run_batch", "ebbtide run-batch"),
        ("launchers.run_batch", "ebbtide run-batch"),
        ("cli.main", "ebbtide"),
    ],
)
def test_a_module_runs_its_command(module, program):
    command = [sys.executable, "-m", f"ebbtide.entrypoints.{module}", "--help"]
    assert subprocess.check_output(command, text=True).startswith(f"usage: {program} ")


def test_llm_has_vllms_import_path():
    assert LLM is ebbtide.LLM
