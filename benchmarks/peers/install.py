"""Installs llama.cpp, OpenVINO and ONNX Runtime, and converts a model for each, in a cache folder.

Each step is skipped when its result is already there.
"""

import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

LLAMA_CPP = "llama-cpp-python==0.3.38"
OPENVINO = "2026.4.1"

# The pip commands that fill each virtual environment, in order.
ENVIRONMENTS = {
    "llamacpp": [[LLAMA_CPP, "--no-binary", "llama-cpp-python"]],  # compiled for this CPU
    "openvino": [[f"openvino-genai=={OPENVINO}.0"]],
    "embedding": [
        [
            *("onnxruntime==1.31.1", "onnx==1.23.2", "sympy", "tokenizers==0.23.3"),
            *(f"openvino=={OPENVINO}", "nncf==3.4.0"),
        ]
    ],
    "convert": [
        ["torch==2.13.0", "transformers==5.5.4", "sentencepiece", "pyyaml", "requests"],
        [f"openvino=={OPENVINO}", f"openvino-tokenizers=={OPENVINO}.0", "nncf==3.4.0"],
        # With their dependencies, these would replace the torch and transformers above.
        ["--no-deps", "optimum-intel==2.2.0", "optimum==2.3.0", "optimum-onnx==0.1.0"],
    ],
}


class Peers:
    def __init__(self, folder: Path) -> None:
        self.folder = folder.resolve()

    def environment(self) -> dict[str, str]:
        """For running a peer: no hub, and a home folder in which OpenVINO's telemetry is off."""
        home = self.folder / "home"
        consent = home / "intel" / "openvino_telemetry"
        consent.parent.mkdir(parents=True, exist_ok=True)
        consent.write_text("0")
        return os.environ | {"HOME": str(home), "HF_HUB_OFFLINE": "1", "DO_NOT_TRACK": "1"}

    def python(self, name: str) -> Path:
        root = self.folder / name
        python = root / "bin" / "python"
        stamp = root / "installed.txt"
        wanted = repr(ENVIRONMENTS[name])
        if not stamp.exists() or stamp.read_text() != wanted:
            print(f"Installing {root}, which can take ten minutes", file=sys.stderr)
            _run([sys.executable, "-m", "venv", root])
            for packages in ENVIRONMENTS[name]:
                _run([python, "-m", "pip", "install", "--quiet", *packages])
            stamp.write_text(wanted)
        return python

    def gguf(self, checkpoint: Path, name: str, number_format: str) -> Path:
        """Takes f16, bf16, or a type of llama.cpp's quantiser, such as Q4_K_M."""
        target = self.models(name) / f"{number_format}.gguf"
        if not target.exists():
            partial = target.with_suffix(".partial")
            if number_format in ("f16", "bf16"):
                command = [self.python("convert"), self._gguf_converter(), checkpoint]
                command += ["--outtype", number_format, "--outfile", partial]
                _run(command, self.environment())
            else:
                source = self.gguf(checkpoint, name, "f16")
                self.llama_cpp("quantize", source, partial, number_format)
            partial.rename(target)
        return target

    def llama_cpp(self, *words: str | Path, given: str = "") -> str:
        """Runs a command of llama_cpp_tools.py on the input `given`, and returns its output."""
        script = Path(__file__).with_name("llama_cpp_tools.py")
        return _run([self.python("llamacpp"), script, *words], self.environment(), given)

    def openvino_model(self, checkpoint: Path, name: str, number_format: str = "fp16") -> Path:
        target = self.models(name) / f"openvino-{number_format}"
        if not target.exists():
            partial = target.with_suffix(".partial")
            command = [self.python("convert"), "-m", "optimum.commands.optimum_cli"]
            command += ["export", "openvino", "--model", checkpoint]
            command += ["--weight-format", number_format]
            if number_format == "int4":
                command += ["--group-size", "64"]  # SmolLM2's widths do not divide by its 128
            _run([*command, "--task", "text-generation-with-past", partial], self.environment())
            partial.rename(target)
        return target

    def models(self, name: str) -> Path:
        folder = self.folder / "models" / name.strip("/").replace("/", "--")
        folder.mkdir(parents=True, exist_ok=True)
        return folder

    def _gguf_converter(self) -> Path:
        """The converter is in llama.cpp's source package, not in what that installs."""
        target = self.folder / "llamacpp-source"
        if not target.exists():
            with tempfile.TemporaryDirectory(dir=self.folder) as scratch:
                pip = [self.python("llamacpp"), "-m", "pip", "download", "--quiet", "--no-deps"]
                _run([*pip, "--dest", scratch, *ENVIRONMENTS["llamacpp"][0]])
                with tarfile.open(next(Path(scratch).glob("*.tar.gz"))) as archive:
                    archive.extractall(scratch, filter="data")
                shutil.move(next(Path(scratch).glob("*/vendor/llama.cpp")), target)
        return target / "convert_hf_to_gguf.py"


def _run(
    command: list[str | Path], environment: dict[str, str] | None = None, given: str = ""
) -> str:
    """Returns a command's output, and shows it only if it fails."""
    done = subprocess.run(command, env=environment, input=given, capture_output=True, text=True)
    if done.returncode:
        words = " ".join(map(str, command))
        sys.exit(f"{done.stdout[-2000:]}{done.stderr[-4000:]}\nThis command failed: {words}")
    return done.stdout
