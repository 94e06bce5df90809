"""ResNet-50, with the same random weights in every process that makes one."""

import torch
from torch import nn


def _unit(inputs: int, outputs: int, size: int, stride: int = 1) -> nn.Sequential:
    convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs))


class Bottleneck(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        self.change = nn.Sequential(
            *(_unit(inputs, width, 1), nn.ReLU(inplace=True)),
            *(_unit(width, width, 3, stride), nn.ReLU(inplace=True)),
            _unit(width, 4 * width, 1),
        )
        self.shortcut = (
            nn.Identity() if inputs == 4 * width else _unit(inputs, 4 * width, 1, stride)
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        change: torch.Tensor = self.change(x)
        return change.add_(self.shortcut(x)).relu_()


def layers() -> list[nn.Module]:
    torch.manual_seed(0)
    made, channels = [_unit(3, 64, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)], 64
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for at in range(blocks):
            made.append(Bottleneck(channels, width, 1 if at or width == 64 else 2))
            channels = 4 * width
    return [*made, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, 1000)]
