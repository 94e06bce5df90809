#!/bin/sh
# Installs BVLC Caffe 1.0, which the tests compare the Caffe worker with. It needs micromamba.
# Usage: scripts/install-caffe-oracle.sh [PREFIX]
set -eu

prefix=$(realpath -m "${1:-.tools/caffe}")
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

create() { micromamba create --yes --quiet --override-channels --channel conda-forge "$@"; }

create --prefix "$prefix" caffe=1.0=py36h3167481_210
# That build links against OpenCV 4.2 and does not say so, so the solver picks another version.
create --prefix "$scratch/opencv" --no-deps libopencv=4.2.0=py36_2
for library in core imgproc imgcodecs; do
    cp -L "$scratch/opencv/lib/libopencv_$library.so.4.2" "$prefix/lib/"
done
"$prefix/bin/python" -c "import caffe"
