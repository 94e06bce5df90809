"""``python -m benchmarks.serving.models KIND PATH`` writes a PyTorch model to publish."""

import sys

import torch
from torch import nn

from benchmarks.serving import resnet50


class Layers(nn.Sequential):
    """Names its input "x", as the other servers' models do."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        for layer in self:
            x = layer(x)
        return x


if __name__ == "__main__":
    free, example = torch.export.Dim.DYNAMIC, torch.ones(2, 256)
    if sys.argv[1] == "identity":
        module, axes = Layers(), {0: free, 1: free}
    elif sys.argv[1] == "resnet50":
        module, axes, example = Layers(*resnet50.layers()), {0: free}, torch.ones(2, 3, 224, 224)
    else:  # 143 MB of weights, which one row takes as long to read as many do.
        sizes = zip((256, 4096, 4096, 4096), (4096, 4096, 4096, 256), strict=True)
        module, axes = Layers(*(nn.Linear(*each) for each in sizes)), {0: free}
    program = torch.export.export(module.eval(), (example,), dynamic_shapes=[axes])
    torch.export.save(program, sys.argv[2])
