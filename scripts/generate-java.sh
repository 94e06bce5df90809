#!/usr/bin/env bash
# Writes the Java messages and stubs for protos/ with Debian's protoc. Maven's debian profile runs it.
# Usage: scripts/generate-java.sh OUTPUT_FOLDER
set -euo pipefail
mkdir -p "$1"
out=$(realpath "$1")
cd "$(dirname "$0")/../protos"

find "$out" -name '*.java' -delete
find outboard -name '*.proto' -exec protoc -I . --java_out="$out" --grpc-java_out="$out" \
  --plugin=protoc-gen-grpc-java="$(command -v grpc_java_plugin)" {} +
