"""Exports an untrained classifier of points: ``python -m ... FOLDER``."""

import sys
from pathlib import Path

import torch


class Classifier(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = torch.nn.Sequential(
            torch.nn.Linear(2, 48),
            torch.nn.ReLU(),
            torch.nn.Linear(48, 48),
            torch.nn.ReLU(),
            torch.nn.Linear(48, 3),
        )

    def forward(self, points: torch.Tensor) -> dict[str, torch.Tensor]:
        return {"logits": self.layers(points)}


def main(folder: Path) -> None:
    torch.manual_seed(0)
    # With an example batch of 1, export would fix the size.
    program = torch.export.export(
        Classifier(), (torch.zeros(2, 2),), dynamic_shapes=({0: torch.export.Dim("batch")},)
    )
    torch.export.save(program, folder / "classifier.pt2")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
