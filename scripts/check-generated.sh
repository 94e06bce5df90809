#!/usr/bin/env bash
# Fails if the generated code in clients/python, or the RPC reference, is not what protos/ gives.
# Usage: scripts/check-generated.sh GENERATOR_VENV
set -euo pipefail
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

cp -R clients/python/outboard "$scratch"
scripts/generate.sh "$1" "$scratch"
.venv/bin/python scripts/rpc_reference.py "$scratch/rpc"
if ! diff --recursive --brief --exclude __pycache__ clients/python/outboard "$scratch/outboard" ||
  ! diff --recursive --brief docs/reference/rpc "$scratch/rpc"; then
  echo "The generated files are stale: run 'make generate'." >&2
  exit 1
fi
