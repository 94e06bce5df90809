#!/usr/bin/env bash
# Fails if the generated code in clients/python, or the reference pages, are stale.
# Usage: scripts/check-generated.sh GENERATOR_VENV
set -euo pipefail
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

cp -R clients/python/outboard docs/reference "$scratch"
scripts/generate.sh "$1" "$scratch"
.venv/bin/python -m scripts.reference "$scratch/reference"
if ! diff --recursive --brief --exclude __pycache__ clients/python/outboard "$scratch/outboard" ||
  ! diff --recursive --brief docs/reference "$scratch/reference"; then
  echo "The generated files are stale: run 'make generate'." >&2
  exit 1
fi
