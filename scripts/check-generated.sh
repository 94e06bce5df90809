#!/usr/bin/env bash
# Fails if the generated Python or Java code, or the reference pages, are stale.
# Usage: scripts/check-generated.sh GENERATOR_VENV
set -euo pipefail
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

cp -R clients/python services docs/reference "$scratch"
scripts/generate.sh "$1" "$scratch/python" "$scratch/services"
.venv/bin/python -m scripts.java_types "$scratch/java"
.venv/bin/python -m scripts.reference "$scratch/reference"
if ! diff --recursive --brief --exclude __pycache__ clients/python "$scratch/python" ||
  ! diff --recursive --brief --exclude __pycache__ services "$scratch/services" ||
  ! diff --recursive --brief clients/java/src/main/generated/outboard "$scratch/java" ||
  ! diff --recursive --brief docs/reference "$scratch/reference"; then
  echo "The generated files are stale: run 'make generate'." >&2
  exit 1
fi
