#!/usr/bin/env bash
# build_release.sh PYTHON: writes the last commit's source package to dist/, and a wheel made from
# it. PYTHON needs the `release` extra, and decides which Python the wheel is for.
set -euo pipefail
python=$(realpath --no-symlinks "$1")
cd "$(dirname "$0")/.."
PATH=$(dirname "$python"):$PATH # auditwheel runs patchelf

# A wheel needs the glibc that it was linked against, so link against the oldest that is to be had.
toolchain=${TOOLCHAIN:-$PWD/build/toolchain}
architecture=$(uname -m)
compiler=$toolchain/bin/$architecture-conda-linux-gnu-g++
if [ ! -x "$compiler" ] && conda=$(command -v micromamba || command -v mamba || command -v conda); then
  platform=linux-${architecture/x86_64/64}
  "$conda" create --yes --quiet --prefix "$toolchain" --override-channels --channel conda-forge \
    "gxx_$platform=12" "sysroot_$platform=2.17"
fi
if [ -x "$compiler" ]; then
  export CXX=$compiler
else
  echo "warning: without micromamba or conda, the wheel may need this system's glibc." >&2
fi
# The C++ library goes inside, unexported, so that it meets no other copy in the process.
export LDFLAGS="-static-libstdc++ -Wl,--exclude-libs,ALL ${LDFLAGS:-}"
SOURCE_DATE_EPOCH=$(git log -1 --format=%ct)
export SOURCE_DATE_EPOCH

[ -z "$(git status --porcelain)" ] || echo "warning: what is not committed is left out." >&2
folder=$(mktemp -d)
trap 'rm -rf "$folder"' EXIT
git archive --prefix=source/ HEAD | tar -xC "$folder"
"$python" -m build --outdir "$folder/built" "$folder/source"

rm -rf dist
"$python" -m auditwheel repair --wheel-dir dist "$folder"/built/*.whl
cp "$folder"/built/*.tar.gz dist
ls dist/*
