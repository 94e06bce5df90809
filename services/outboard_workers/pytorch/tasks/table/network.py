"""The default network for a table."""

import torch
from torch import nn

from outboard_workers.pytorch.tasks.table.features import Encoder

_EMBEDDING = 16


class Network(nn.Module):
    """Two hidden layers beside a linear model, which learns first and carries trends outward."""

    def __init__(
        self, encoder: Encoder, outputs: int, hidden: int, dropout: float, noise: float
    ) -> None:
        """``noise`` is the deviation of what training adds to the scaled numbers."""
        super().__init__()
        self._noise = noise
        width = encoder.numbers + encoder.embedded * _EMBEDDING
        self.embedding = None
        if encoder.embedded:
            self.embedding = nn.Embedding(encoder.embeddings, _EMBEDDING, padding_idx=0)
            with torch.no_grad():  # A column then weighs as much as a scaled number does.
                self.embedding.weight.mul_(_EMBEDDING**-0.5)[encoder.unseen] = 0
        self.hidden = nn.Sequential(
            nn.Linear(width, hidden),
            nn.ReLU(),
            nn.Dropout(dropout),
            nn.Linear(hidden, hidden),
            nn.ReLU(),
            nn.Dropout(dropout),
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
        if numbers is not None and self.training and self._noise:
            numbers = numbers + self._noise * torch.randn_like(numbers)
        parts = [] if numbers is None else [numbers]
        if self.embedding and categories is not None:
            parts.append(self.embedding(categories).flatten(1))
        if self.embedding and words is not None:
            counts = (words > 0).sum(-1, keepdim=True).clamp(min=1)
            parts.append((self.embedding(words).sum(-2) / counts.sqrt()).flatten(1))
        row = torch.cat(parts, 1)
        values: torch.Tensor = self.output(self.hidden(row)) + self.linear(row)
        return values
