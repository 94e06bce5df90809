"""Tiny Hugging Face models with random weights. Each function fills a folder, and returns it."""

import io
import json
import string
from pathlib import Path

import numpy as np
import torch
from PIL import Image

LABELS = ["billing", "shipping", "other"]
WORDS = ["where", "is", "my", "refund", "parcel", "late", "hello", "query", "passage", "the"]
MAX_POSITIONS = 64
#: Weights this large make the answers differ from one text to the next.
SIZES = {
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 32,
    "initializer_range": 0.3,
}


def text_model(folder, architecture="BertModel", *, lower=True, seed=0, **config):
    import transformers

    symbols = string.ascii_letters + string.digits + string.punctuation
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *symbols, *WORDS]
    vocabulary = list(dict.fromkeys([*tokens, *(f"##{each}" for each in symbols)]))
    tokenizer = transformers.BertTokenizer(
        {token: at for at, token in enumerate(vocabulary)},
        do_lower_case=lower,
        model_max_length=MAX_POSITIONS,
    )
    tokenizer.save_pretrained(folder)
    usual = {"vocab_size": len(vocabulary), "max_position_embeddings": MAX_POSITIONS}
    config = SIZES | usual | {"pad_token_id": 0} | config
    return _save(folder, architecture, seed, {k: v for k, v in config.items() if v is not None})


def embedding(folder, pooling="mean", normalize=True, **config):
    text_model(folder := Path(folder), **config)
    modules = ["Transformer", "Pooling", *(["Normalize"] if normalize else [])]
    write_modules(folder, modules)
    write(folder / "1_Pooling/config.json", embedding_dimension=16, pooling_mode=pooling)
    write(folder / "sentence_bert_config.json", max_seq_length=32, do_lower_case=False)
    return folder


def classifier(folder, labels=LABELS, architecture="BertForSequenceClassification", **config):
    return text_model(folder, architecture, id2label=dict(enumerate(labels)), **config)


def reranker(folder, activation="torch.nn.modules.linear.Identity"):
    return classifier(folder, ["LABEL_0"], sbert_ce_default_activation_function=activation)


def image_classifier(
    folder, labels=("cat", "dog", "bird"), architecture="ViTForImageClassification", **config
):
    write(
        Path(folder) / "preprocessor_config.json",
        image_processor_type="BitImageProcessor",
        size={"shortest_edge": 20},
        crop_size={"height": 16, "width": 16},
    )
    usual = {"image_size": 16, "patch_size": 8, "id2label": dict(enumerate(labels))}
    return _save(folder, architecture, 0, SIZES | usual | config)


def picture(kind="PNG", mode="RGB", size=(30, 22), seed=0, **options):
    """The bytes of a file."""
    pixels = np.random.default_rng(seed).integers(0, 256, (4, 4, 4), np.uint8)
    image = Image.fromarray(pixels).resize(size)
    image = image if mode in ("RGBA", "LA") else image.convert("RGB")
    image.convert(mode).save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def write(path, **entries):
    """Adds the entries to a JSON file, or makes one of them."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | entries))


def write_modules(folder, kinds):
    modules = [
        {
            "idx": at,
            "name": str(at),
            "path": f"{at}_{kind}" if at else "",
            "type": f"sentence_transformers.models.{kind}",
        }
        for at, kind in enumerate(kinds)
    ]
    (folder / "modules.json").write_text(json.dumps(modules))


def _save(folder, architecture, seed, config):
    import transformers

    kind = getattr(transformers, architecture)
    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        kind(kind.config_class(**config)).save_pretrained(folder)
    return Path(folder)
