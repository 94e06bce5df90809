"""Which worker serves a file, by the end of its name."""

from typing import Final

MODEL_SUFFIXES: Final = {
    "pytorch": (".pt2", ".bundle", ".pt", ".pth", ".onnx"),
    "tensorflow": (".pb", ".keras", ".h5", ".hdf5", ".zip", ".tar", ".tar.gz", ".tgz"),
    "tflite": (".tflite",),
    "caffe": (".prototxt", ".caffemodel"),
}
#: A file with one of these belongs to the model of the same name.
WEIGHT_SUFFIXES: Final = {
    "pytorch": (".safetensors", ".ckpt", ".onnx.data", ".onnx_data"),
    "tensorflow": (".weights.h5",),
    "caffe": (".caffemodel",),
}
