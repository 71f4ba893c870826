#!/usr/bin/env bash
# The CUDA backend's tests on the GPU, and then its benchmark: within ten minutes, with no network.
#
# PYTHON   one that has torch and Triton; by default .venv's, or python3
# WHEELS   a folder of wheels that it lacks; they go into build/gpu, not into that Python
# RESULTS  the folder for gpu.json and the logs; by default build/gpu
# Arguments go to benchmarks/gpu.py.
set -euo pipefail
cd "$(dirname "$0")/.."

most_seconds=570
most_test_seconds=240
build=build/gpu
results=${RESULTS:-$build}
export PYTHONPATH=$PWD/$build/site${PYTHONPATH:+:$PYTHONPATH}
export HF_HUB_OFFLINE=1 PYTHONUNBUFFERED=1

fail() {
  echo "error: $*" >&2
  exit 1
}

# missing PYTHON MODULE...: prints those that it cannot find.
missing() {
  "$1" -c 'import importlib.util, sys
print(*(name for name in sys.argv[1:] if not importlib.util.find_spec(name)))' "${@:2}"
}

find_python() {
  local candidates=(.venv/bin/python python3 python)
  [ -z "${PYTHON:-}" ] || candidates=("$PYTHON")
  for candidate in "${candidates[@]}"; do
    if command -v "$candidate" >/dev/null && [ -z "$(missing "$candidate" torch triton)" ]; then
      "$candidate" -c 'import sys; print(sys.executable)'
      return
    fi
  done
  fail "no Python here has torch and Triton. Name one with PYTHON=PATH, or let 'make test'" \
    "install them in .venv."
}

python=$(find_python)
rm -rf $build/site
mkdir -p $build/site "$results"
if [ -n "${WHEELS:-}" ]; then
  "$python" -m pip install --quiet --no-index --no-deps --target $build/site "$WHEELS"/*.whl
fi
lacking=$(missing "$python" huggingface_hub hypothesis jinja2 ml_dtypes msgspec nanobind numpy \
  psutil pytest pytest_timeout safetensors tokenizers tqdm transformers webencodings yaml)
[ -z "$lacking" ] || fail "$python lacks $lacking. Bring their wheels, and pass WHEELS=FOLDER."

echo "=== building for $python (at $SECONDS s)"
cmake -S . -B $build --log-level=WARNING -DCMAKE_BUILD_TYPE=Release \
  -DPython_EXECUTABLE="$python" >/dev/null
cmake --build $build --parallel "$(getconf _NPROCESSORS_ONLN)" >/dev/null
cp -r src/ebbtide $build/site
rm -f $build/site/ebbtide/*.so
cmake --install $build --prefix $build/site >/dev/null

# An editable install of Ebbtide would be imported instead; it is the same code.
"$python" -c 'import sys
from ebbtide.backends.cuda.discovery import find_gpu
from ebbtide.types.errors import SettingsError
try:
    print("===", find_gpu("cuda").name)
except SettingsError as error:
    sys.exit(f"error: {error}")'

# Most of the tests' time is Triton's compiling, which several processes share well. The tests of
# memory watch the whole GPU, so they run alone. A failure does not keep the benchmark from running.
status=0
test_deadline=$((SECONDS + most_test_seconds))
run_tests() {
  local left=$((test_deadline - SECONDS))
  EBBTIDE_TEST_GPU=1 timeout $((left > 1 ? left : 1)) "$python" -m pytest -q --tb=short "$@" 2>&1 |
    tee -a "$results/tests.log" || status=1
}
echo "=== testing (at $SECONDS s)" | tee "$results/tests.log"
alone=(tests/backends/cuda/test_memory.py tests/backends/cuda/test_hosting.py)
side_by_side=()
[ -n "$(missing "$python" xdist)" ] || side_by_side=(-n 8)
run_tests "${alone[@]}"
run_tests tests/backends/cuda "${side_by_side[@]}" "${alone[@]/#/--ignore=}" \
  --ignore=tests/backends/cuda/test_driver.py --ignore-glob='*compil*'
run_tests tests/distributed/test_cuda.py  # skipped with one GPU

echo "=== measuring (at $SECONDS s)"
"$python" benchmarks/gpu.py --output "$results/gpu.json" \
  --most-seconds $((most_seconds - SECONDS)) "$@" 2>&1 | tee "$results/benchmark.log" || status=1

[ $status = 0 ] || fail "failed after $SECONDS s; the logs are in $results."
echo "=== passed in $SECONDS s"
