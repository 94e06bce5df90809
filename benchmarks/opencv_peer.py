"""OpenCV's side of the Caffe benchmark: a forward pass for each line of input, and its seconds."""

import sys
import time
from pathlib import Path

import cv2
import numpy as np


def main(folder: Path, scoring_layer: str) -> None:
    cv2.setNumThreads(1)
    net = cv2.dnn.readNetFromCaffe(str(folder / "net.prototxt"), str(folder / "net.caffemodel"))
    image = np.load(folder / "image.npy")
    for _ in sys.stdin:
        start = time.perf_counter()
        net.setInput(image)
        net.forward()
        print(time.perf_counter() - start, flush=True)
    net.setInput(image)
    np.save(folder / "scores.npy", net.forward(scoring_layer))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
