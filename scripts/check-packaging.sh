#!/usr/bin/env bash
# Installs Outboard outside the checkout, from a wheel and from a git URL, and runs the demo.
# The git URL installs the last commit, not the working tree.
set -euo pipefail
checkout=$PWD
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

install() {
  [ -d "$scratch/venv" ] || "$checkout/.venv/bin/python" -m venv "$scratch/venv"
  "$scratch/venv/bin/pip" install --quiet --no-compile --constraint "$checkout/constraints.txt" "$1"
}

demo() {
  venv/bin/python -c 'import outboard_workers; print(outboard_workers.__file__)' | grep -F "$scratch"
  venv/bin/outboard demo
}

.venv/bin/python -m build --outdir "$scratch" . >"$scratch/build.log"
cd "$scratch"
wheel=$(echo "$scratch"/outboard-*.whl)

echo "-- With no extras, the client works, holds no framework, and says what a worker needs"
install "$wheel"
venv/bin/outboard status
if venv/bin/pip list --format freeze | grep -Ei '^(torch|tensorflow|ai.edge.litert|onnx)'; then
  echo "The thin client pulled in a framework." >&2
  exit 1
fi
refusal=$(venv/bin/outboard demo 2>&1) && exit 1
grep -F "pip install 'outboard[pytorch]'" <<<"$refusal"

echo "-- One extra is enough for its worker"
install "$wheel[caffe]"
echo 'input: "x" input_shape { dim: 2 }' >net.prototxt
venv/bin/outboard inspect net.prototxt

echo "-- The demo, from the wheel"
# The frameworks take minutes to install, so .venv lends them. The images' tests show that each
# extra is enough by itself.
packages='import site; print(site.getsitepackages()[0])'
"$checkout/.venv/bin/python" -c "$packages" >"$(venv/bin/python -c "$packages")/lent.pth"
install "$wheel[all]"
demo

echo "-- The demo, from a git URL"
venv/bin/pip uninstall --quiet --yes outboard
install "outboard[all] @ git+file://localhost$checkout"
demo
