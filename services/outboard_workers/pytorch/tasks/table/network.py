"""The default network for a table."""

import torch
from torch import nn

from outboard_workers.pytorch.tasks.table.features import Encoder

_EMBEDDING = 16
_DROPOUT = 0.1


class Network(nn.Module):
    """Two hidden layers beside a linear model, which learns first and carries trends outward."""

    def __init__(self, encoder: Encoder, hidden: int, outputs: int) -> None:
        super().__init__()
        width = encoder.numbers + encoder.embedded * _EMBEDDING
        self.embedding = None
        if encoder.embedded:
            self.embedding = nn.Embedding(encoder.embeddings, _EMBEDDING, padding_idx=0)
            with torch.no_grad():  # A column then weighs as much as a scaled number does.
                self.embedding.weight.mul_(_EMBEDDING**-0.5)[encoder.unseen] = 0
        self.hidden = nn.Sequential(
            nn.Linear(width, hidden),
            nn.ReLU(),
            nn.Dropout(_DROPOUT),
            nn.Linear(hidden, hidden),
            nn.ReLU(),
        )
        self.output = nn.Linear(hidden, outputs)
        self.linear = nn.Linear(width, outputs, bias=False)
        nn.init.zeros_(self.linear.weight)

    def forward(
        self,
        numbers: torch.Tensor | None = None,
        categories: torch.Tensor | None = None,
        words: torch.Tensor | None = None,
    ) -> torch.Tensor:
        parts = [] if numbers is None else [numbers]
        if self.embedding and categories is not None:
            parts.append(self.embedding(categories).flatten(1))
        if self.embedding and words is not None:
            counts = (words > 0).sum(-1, keepdim=True).clamp(min=1)
            parts.append((self.embedding(words).sum(-2) / counts.sqrt()).flatten(1))
        row = torch.cat(parts, 1)
        values: torch.Tensor = self.output(self.hidden(row)) + self.linear(row)
        return values
