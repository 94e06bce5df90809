#!/usr/bin/env bash
# Writes the Python messages for protos/ into the folder given.
# Usage: scripts/generate.sh GENERATOR_VENV OUTPUT_FOLDER
set -euo pipefail
tools=$1/bin
out=$2

protos=($(find protos -name "*.proto" | sort))
find "$out" -name '*_pb2.py*' -delete
"$tools/python" -m grpc_tools.protoc -I protos \
  --plugin=protoc-gen-mypy="$tools/protoc-gen-mypy" \
  --python_out="$out" --mypy_out="quiet:$out" "${protos[@]}"
find "$out" -type d -name v1 -exec touch {}/__init__.py \;
