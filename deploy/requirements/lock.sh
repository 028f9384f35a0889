#!/usr/bin/env bash
# Pins the images' packages anew from pyproject.toml. Needs uv.
set -euo pipefail
cd "$(dirname "$0")"

pin() {
  uv pip compile ../../pyproject.toml --quiet --no-header --no-annotate --extra reasoning-gym \
    --python-version "$(cat ../../.python-version)" --python-platform x86_64-manylinux_2_35 "$@"
}

# One resolution, made with vLLM, so that all images agree with it and with each other.
everything=$(mktemp)
trap 'rm "$everything"' EXIT
pin --extra vllm >"$everything"

printf 'torch\npeft\n' | pin --constraints "$everything" --excludes - >api.txt

# Each image brings its own build of torch.
pin --constraints "$everything" | grep -vE '^(torch==|triton==|cuda-|nvidia-[^m])' |
  grep -vxFf api.txt >workers.txt
