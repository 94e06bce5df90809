#!/usr/bin/env bash
# Writes the Python messages: those of protos/, and the workers' internal ones.
# Usage: scripts/generate.sh GENERATOR_VENV CLIENT_FOLDER [SERVICES_FOLDER]
set -euo pipefail
tools=$1/bin
out=$2

compile() { # SOURCE_FOLDER OUTPUT_FOLDER
  find "$2" -name '*_pb2.py*' -delete
  "$tools/python" -m grpc_tools.protoc -I protos -I services \
    --plugin=protoc-gen-mypy="$tools/protoc-gen-mypy" \
    --python_out="$2" --mypy_out="quiet:$2" $(find "$1" -name "*.proto" | sort)
}

compile protos "$out"
compile services "${3:-services}"
find "$out" -type d -name v1 -exec touch {}/__init__.py \;
