"""The files around the code: the manual, the package's metadata and the set-up scripts."""

import ast
import importlib.metadata
import os
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

import ebbtide
from scripts import settings_reference
from tests.config.command_line import serve_settings

ROOT = Path(__file__).parent.parent
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


def test_the_settings_reference_is_current():
    assert settings_reference.PAGE.read_text() == settings_reference.updated_page(), "run make docs"


def test_the_manuals_config_file_is_valid(tmp_path):
    (example,) = re.findall(r"```yaml\n(.*?)```", settings_reference.PAGE.read_text(), re.DOTALL)
    (tmp_path / "c.yaml").write_text(example)
    models = serve_settings(f"--config '{tmp_path}/c.yaml'").models
    assert [each.model.max_model_len for each in models] == [4096, 2048]


def test_the_package_and_its_metadata_have_one_version():
    assert ebbtide.__version__ == PROJECT["version"]


def test_the_dependencies_are_what_the_code_imports():
    imported = set()
    for path in (ROOT / "src").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                imported |= {alias.name.split(".")[0] for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and node.level == 0:
                imported.add(node.module.split(".")[0])
    distributions = importlib.metadata.packages_distributions()
    extras = PROJECT["optional-dependencies"]
    listed = PROJECT["dependencies"] + extras["plot"] + extras["cuda"] + extras["cluster"]
    declared, needed = set(map(_plain, listed)), set()
    for module in imported - sys.stdlib_module_names - {"ebbtide"}:
        providers = set(map(_plain, distributions[module]))  # several share `google`
        needed |= providers & declared or providers
    assert needed == declared


def _plain(requirement):
    return re.match(r"[\w-]+", requirement)[0].lower().replace("_", "-")


def _script(folder, name, body):
    path = folder / name
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return str(path)


@pytest.mark.skipif(shutil.which("make") is None, reason="needs make")
@pytest.mark.parametrize(
    ("variable", "program", "advice"),
    [
        ("CXX", None, "apt-get install g++"),
        ("CXX", "exit 1", "cannot compile C++20"),
        ("PYTHON", None, "Python 3.11 or newer"),
        ("PYTHON", '[ "$1" = --version ] && echo Python 3.9.2', "found Python 3.9.2"),
        ("PYTHON", 'case "$2" in *ensurepip*) exit 1;; esac', "apt-get install python3-venv"),
    ],
)
def test_make_says_what_to_install(tmp_path, variable, program, advice):
    checkout = tmp_path / "a checkout"
    shutil.copytree(ROOT / "scripts", checkout / "scripts")
    (checkout / "csrc").mkdir()
    for name in ("Makefile", "pyproject.toml", "CMakeLists.txt"):
        shutil.copy(ROOT / name, checkout)
    tool = _script(tmp_path, "tool", program) if program else str(tmp_path / "absent")
    environment = {"PATH": os.environ["PATH"], "CXX": "true", variable: tool}
    result = subprocess.run(
        ["make", "serve"], cwd=checkout, env=environment, capture_output=True, text=True
    )
    assert result.returncode != 0
    assert advice in result.stderr
    assert not (checkout / ".venv").exists()


def test_missing_python_headers_are_named(tmp_path):
    python = _script(tmp_path, "python", "echo 3.12")
    result = subprocess.run(
        [ROOT / "scripts" / "check_compiler.sh", python],
        env=os.environ | {"CXX": "true"},
        capture_output=True,
        text=True,
    )
    assert result.returncode != 0
    assert "apt-get install python3.12-dev" in result.stderr
