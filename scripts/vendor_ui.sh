#!/usr/bin/env bash
# Copies the web page's libraries, and their licences, from their npm packages. To upgrade one,
# change its version here and run this. Users need neither this script nor npm.
set -euo pipefail
vendor=$(cd "$(dirname "$0")/../src/ebbtide/server/ui/static/vendor" && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

# take PACKAGE@VERSION NAME FILE...
take() {
  local package=$1 name=$2
  shift 2
  mkdir "$scratch/$name"
  tar -xzf "$scratch/$(npm pack --silent --pack-destination "$scratch" "$package")" \
    -C "$scratch/$name" --strip-components 1
  cp "$scratch/$name/LICENSE" "$vendor/$name.LICENSE.txt"
  for file in "$@"; do
    cp "$scratch/$name/$file" "$vendor/"
  done
}

take marked@18.4.5 marked lib/marked.esm.js
take dompurify@3.5.2 dompurify dist/purify.min.js
take uplot@1.6.32 uplot dist/uPlot.iife.min.js dist/uPlot.min.css
take @highlightjs/cdn-assets@11.13.0 highlight es/highlight.min.js
