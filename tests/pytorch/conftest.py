import io

import pytest
import torch


def exported(module, *example, dynamic=True, **keywords):
    """The bytes of a .pt2 file, with a dynamic first dimension."""
    shapes = [{0: torch.export.Dim.DYNAMIC} for _ in example] if dynamic else None
    program = torch.export.export(module, example, keywords, dynamic_shapes=shapes)
    torch.export.save(program, buffer := io.BytesIO())
    return buffer.getvalue()


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
