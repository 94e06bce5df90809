#!/bin/sh
# Installs what requirements.py prints, given the same arguments, into the image's environment.
set -eu
cd "$(dirname "$0")/../.."

python deploy/docker/requirements.py "$@" >requirements.txt
pip install --quiet --no-compile --only-binary :all: \
  --constraint deploy/docker/constraints.txt --requirement requirements.txt

cd /opt/venv/lib/python3*/site-packages
rm -rf torch/test tensorflow/include
# Like pip, pass over a file that is meant for another version of Python.
python -m compileall -qq -j 0 -x '/tests/' . || true
