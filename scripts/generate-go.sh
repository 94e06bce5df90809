#!/usr/bin/env bash
# Writes the Go messages and stubs for protos/ into clients/go/pb, and the library's own types.
# With --check it writes nothing, and fails if what is there is stale.
set -euo pipefail
cd "$(dirname "$0")/.."
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

module=$(sed -n 's/^module //p' clients/go/go.mod)
mapfile -t protos < <(find protos -name '*.proto' -printf '%P\n' | sort)
# The protos name no Go package. outboard/tflite/v1 becomes pb/tflite/v1, called tflitev1.
options="module=$module"
for proto in "${protos[@]}"; do
  folder=$(dirname "$proto")
  options+=",M$proto=$module/pb/${folder#outboard/};$(basename "$(dirname "$folder")")v1"
done
protoc -I protos --go_out="$options:$scratch" --go-grpc_out="$options:$scratch" "${protos[@]}"
.venv/bin/python -m scripts.go_types | gofmt >"$scratch/types.go"

if [[ ${1-} != --check ]]; then
  rm -rf clients/go/pb
  cp -R "$scratch/pb" clients/go/pb
  cp "$scratch/types.go" clients/go
elif ! diff --recursive --brief clients/go/pb "$scratch/pb" || ! diff --brief clients/go/types.go "$scratch/types.go"; then
  echo "The generated Go code is stale: run 'make generate-go'." >&2
  exit 1
fi
