#!/usr/bin/env bash
# The CUDA backend's tests on the GPU, and then its benchmark: within ten minutes, with no network.
#
# PYTHON   one that has torch and Triton; by default .venv's, or python3
# WHEELS   a folder of wheels that it lacks; they go into BUILD, not into that Python
# BUILD    the folder to build in; by default build/gpu
# RESULTS  the folder for gpu.json and the logs; by default BUILD
# MINUTES  the time allowed; by default 10, which needs many cores for Triton's compiler
# Arguments go to `python -m benchmarks.gpu`.
set -euo pipefail
cd "$(dirname "$0")/.."

minutes=${MINUTES:-10}
build=$(realpath -m "${BUILD:-build/gpu}")
results=${RESULTS:-$build}
export PYTHONPATH=$build/site${PYTHONPATH:+:$PYTHONPATH}
export HF_HUB_OFFLINE=1 PYTHONUNBUFFERED=1

fail() {
  echo "error: $*" >&2
  exit 1
}

# has PYTHON MODULE...: whether it can find them all.
has() {
  "$1" -c 'import importlib.util, sys
sys.exit(not all(map(importlib.util.find_spec, sys.argv[1:])))' "${@:2}"
}

find_python() {
  local candidates=(.venv/bin/python python3 python)
  [ -z "${PYTHON:-}" ] || candidates=("$PYTHON")
  for candidate in "${candidates[@]}"; do
    if command -v "$candidate" >/dev/null && has "$candidate" tomllib torch triton; then
      "$candidate" -c 'import sys; print(sys.executable)'
      return
    fi
  done
  fail "no Python here is 3.11 or later and has torch and Triton. Name one with PYTHON=PATH."
}

[[ $minutes =~ ^[1-9][0-9]*$ ]] || fail "MINUTES is '$minutes'. Give a whole number, such as 30."
most_seconds=$((minutes * 57))
most_test_seconds=$((minutes * 15))
python=$(find_python)
rm -rf "$build/site"
mkdir -p "$build/site" "$results"
if [ -n "${WHEELS:-}" ]; then
  "$python" -m pip install --quiet --no-index --no-deps --no-compile --target "$build/site" \
    "$WHEELS"/*.whl
fi
"$python" scripts/check_gpu_requirements.py

echo "=== building for $python (at $SECONDS s)"
{
  cmake -S . -B "$build" -DCMAKE_BUILD_TYPE=Release -DPython_EXECUTABLE="$python" &&
    cmake --build "$build" --parallel "$(getconf _NPROCESSORS_ONLN)" &&
    cp -r src/ebbtide "$build/site" &&
    rm -f "$build"/site/ebbtide/*.so &&
    cmake --install "$build" --prefix "$build/site"
} >"$results/build.log" 2>&1 || {
  tail -n 30 "$results/build.log" >&2
  fail "the build failed; see $results/build.log."
}

# An editable install of Ebbtide would be imported instead; it is the same code.
"$python" -c 'import sys
from ebbtide.backends.cuda.discovery import find_gpu
from ebbtide.types.errors import SettingsError
try:
    print("===", find_gpu("cuda").name)
except SettingsError as error:
    sys.exit(f"error: {error}")'

# A failure keeps nothing else from running.
status=0
test_deadline=$((SECONDS + most_test_seconds))
run_tests() {
  local left=$((test_deadline - SECONDS))
  EBBTIDE_TEST_GPU=1 timeout --signal=INT --kill-after=5 $((left > 1 ? left : 1)) \
    "$python" -m pytest -q --tb=short "$@" 2>&1 | tee -a "$results/tests.log" || status=1
}
echo "=== testing (at $SECONDS s)" | tee "$results/tests.log"

# Most of the time goes to Triton's compiler, which several processes share well. Meanwhile these
# fill its cache with the benchmark's kernels. Their timings are of no use.
for model in llama hybrid fp8 awq; do
  "$python" -m benchmarks.gpu --stages $model-kernels --most-seconds $((most_test_seconds / 2)) \
    --output "$build/warm-up-$model.json" >/dev/null 2>&1 &
done
alone=(tests/backends/cuda/test_memory.py tests/backends/cuda/test_hosting.py)
run_tests tests/backends/cuda -n auto --maxprocesses 12 "${alone[@]/#/--ignore=}" \
  --ignore=tests/backends/cuda/test_driver.py --ignore=tests/backends/cuda/test_compile.py \
  --ignore=tests/backends/cuda/test_gpu_command.py
wait
# These watch the whole GPU's memory. They get their time, however long the others took.
test_deadline=$((SECONDS + minutes * 6))
run_tests "${alone[@]}" tests/distributed/test_cuda.py

echo "=== measuring (at $SECONDS s)"
"$python" -m benchmarks.gpu --output "$results/gpu.json" \
  --most-seconds $((most_seconds - SECONDS)) "$@" 2>"$results/servers.log" |
  tee "$results/benchmark.log" || status=1

[ $status = 0 ] || fail "failed after $SECONDS s; the logs are in $results. If time ran out, raise MINUTES."
echo "=== passed in $SECONDS s"
