"""Fine-tunes a pretrained ResNet-18 to tell shapes apart, stopping and resuming on the way.

Run ``python -m outboard_examples.finetune``. It needs huggingface-hub, and downloads 47 MB: the
weights timm/resnet18.a1_in1k, by Ross Wightman, under Apache-2.0.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download

import outboard
from outboard.pytorch import AdamW, Group, Model, Optimizer, schedulers
from outboard.wire.tensors import Array

SIZE = 64
EPOCHS = 4
EXAMPLES = 256
BATCH = 32


def shapes(count: int, seed: int) -> tuple[Array, Array]:
    """Noisy pictures of a disc, a square or a cross, at any place, angle and colour."""
    random = np.random.default_rng(seed)
    labels = random.integers(3, size=count)
    images = random.normal(0, 0.2, (count, 3, SIZE, SIZE))
    rows, columns = np.mgrid[:SIZE, :SIZE]
    for image, label in zip(images, labels, strict=True):
        centre, turn = complex(*random.uniform(24, 40, 2)), np.exp(1j * random.uniform(0, np.pi))
        z = (columns + 1j * rows - centre) * turn / random.uniform(12, 20)
        far, near = np.maximum(abs(z.real), abs(z.imag)), np.minimum(abs(z.real), abs(z.imag))
        inside = (abs(z) < 1, far < 0.85, (far < 1) & (near < 0.3))[label]
        image += inside * random.uniform(0.7, 2, (3, 1, 1))
    return images.astype(np.float32), labels


def set_up(ob: outboard.Client, bundle: Path) -> tuple[Model, Optimizer]:
    model = ob.pytorch.load(bundle, device="auto", frozen=["conv1.*", "bn1.*", "layer[12].*"])
    optimizer = ob.pytorch.optimizer(
        model,
        AdamW(lr=1e-3, fused=True),
        groups=[Group("head.*", AdamW(lr=1e-2))],
        scheduler=schedulers.CosineAnnealingLR(t_max=EPOCHS * EXAMPLES // BATCH),
        clip_norm=1.0,
    )
    return model, optimizer


def train(optimizer: Optimizer, epochs: int) -> float:
    images, labels = shapes(EXAMPLES, seed=0)
    results = optimizer.fit(
        images,
        labels,
        loss="cross_entropy",
        epochs=epochs,
        batch_size=BATCH,
        validation=shapes(128, seed=1),
    )
    for result in results:
        print(
            f"  loss {result.loss:.3f}, accuracy on new pictures {result.validation.accuracy:.1%}"
        )
    return results[-1].validation.accuracy


def main() -> float:
    weights = hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")
    with tempfile.TemporaryDirectory() as folder:
        bundle, checkpoint = Path(folder, "resnet18.bundle"), Path(folder, "run.safetensors")
        # The one step that needs PyTorch on this side. The rest could be any language.
        export = [sys.executable, "-m", "outboard_examples.resnet", str(bundle), "3", str(SIZE)]
        subprocess.run(export, check=True)

        with outboard.local("pytorch") as ob:
            ob.pytorch.seed(0)
            model, optimizer = set_up(ob, bundle)
            loaded = model.load_weights(weights, strict=False)
            print(f"Loaded the pretrained weights. New: {', '.join(loaded.missing)}")
            train(optimizer, EPOCHS // 2)
            optimizer.save_checkpoint(checkpoint)

        with outboard.local("pytorch") as ob:
            model, optimizer = set_up(ob, bundle)
            optimizer.load_checkpoint(checkpoint)
            print(f"Resumed on another worker, after {optimizer.state().steps} steps")
            return train(optimizer, EPOCHS // 2)


if __name__ == "__main__":
    main()
