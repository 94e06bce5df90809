#!/usr/bin/env bash
# Writes the plain manifests, which are the chart's output, into a folder.
set -euo pipefail
chart=$(dirname "$0")/../deploy/helm/outboard

render() {
  echo "# Written by 'make manifests' from the Helm chart. It needs a Secret:"
  echo '#   kubectl create secret generic outboard-token --from-literal=token="$(openssl rand -hex 32)"'
  helm template outboard "$chart" --set auth.secretName=outboard-token "$@" |
    grep -v -e '^# Source:' -e 'app.kubernetes.io/managed-by:' -e '^$'
}

render >"$1/outboard.yaml"
render --set workers.pytorch.gpu.enabled=true,workers.tensorflow.gpu.enabled=true >"$1/outboard-gpu.yaml"
