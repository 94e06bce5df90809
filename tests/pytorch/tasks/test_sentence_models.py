"""Embeddings and reranking: each thing that a model's files say is honoured, or refused."""

import json
import shutil

import numpy as np
import pytest
import torch

from outboard.pytorch import SGD
from tests.pytorch.tasks import tiny
from tests.pytorch.tasks.oracles import TEXTS, assert_classifies, assert_embeds, assert_reranks
from tests.pytorch.tasks.test_classifiers import unpacked
from tests.support import fails

pytestmark = pytest.mark.large

MODES = ["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
LIBRARY = "config_sentence_transformers.json"
PROMPT = {"prompts": {"q": "query: ", "p": "passage: "}, "default_prompt_name": "q"}


@pytest.mark.parametrize("include_prompt", [True, False])
def test_every_pooling_mode_with_a_prompt(pt, tmp_path, include_prompt):
    tiny.embedding(tmp_path, MODES[::-1], normalize=False)
    tiny.write(tmp_path / "1_Pooling/config.json", include_prompt=include_prompt)
    tiny.write(tmp_path / LIBRARY, **PROMPT)
    model = pt.load(tmp_path)
    assert (model.task, model.outputs[0].shape) == ("embedding", (-1, 96))
    assert_embeds(model, tmp_path)


def test_an_early_layout_with_flags_and_lower_casing(pt, tmp_path):
    tiny.text_model(tmp_path / "0_Transformer", lower=False)
    tiny.write(
        tmp_path / "0_Transformer/sentence_bert_config.json", max_seq_length=9, do_lower_case=True
    )
    flags = {f"pooling_mode_{name}": True for name in ("mean_tokens", "cls_token", "max_tokens")}
    tiny.write(tmp_path / "1_Pooling/config.json", word_embedding_dimension=16, **flags)
    tiny.write_modules(tmp_path, ["Transformer", "Pooling"])
    modules = json.loads((tmp_path / "modules.json").read_text())
    modules[0]["path"] = "0_Transformer"
    (tmp_path / "modules.json").write_text(json.dumps(modules))
    assert_embeds(pt.load(tmp_path), tmp_path)


@pytest.mark.parametrize("lora", [0, 2])
def test_layers_after_the_pooling_run_train_and_are_saved(pt, tmp_path, lora):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    layers = [
        modules.Transformer(str(tiny.text_model(tmp_path / "base")), max_seq_length=20),
        modules.Pooling(16, "cls"),
        modules.Dense(16, 12),
        modules.Dropout(0.5),
        modules.Dense(12, 10, False, torch.nn.GELU(), use_residual=True),
        modules.Dense(10, 10, activation_function=None, use_residual=True),
        modules.LayerNorm(10),
        modules.Normalize(),
    ]
    whole = SentenceTransformer(modules=layers, truncate_dim=8, **PROMPT)
    whole.save(str(folder := tmp_path / "whole"), create_model_card=False)
    assert_embeds(model := pt.load(folder, lora=lora), folder)
    before = model.run({"text": TEXTS})["embedding"]
    pt.optimizer(model, SGD(lr=0.5)).train_step({"text": TEXTS}, -before)
    assert np.abs(model.run({"text": TEXTS})["embedding"] - before).max() > 0.01
    assert_embeds(model, unpacked(model, tmp_path))
    assert_embeds(pt.load(tmp_path / "saved.bundle"), tmp_path / "model")


@pytest.mark.parametrize(
    ("architecture", "config"),
    [
        ("BertForMaskedLM", {}),
        ("DistilBertModel", {"hidden_dim": 32}),
        ("ModernBertModel", {"eos_token_id": 3, "cls_token_id": 2, "sep_token_id": 3}),
        ("LlamaForCausalLM", {}),
        ("T5ForConditionalGeneration", {"d_ff": 32, "d_kv": 8}),
        ("T5EncoderModel", {"d_ff": 32, "d_kv": 8}),
        ("FNetModel", {}),
    ],
)
def test_a_plain_transformer_is_pooled_as_the_library_would(pt, tmp_path, architecture, config):
    folder = tiny.text_model(tmp_path / "plain", architecture, **config)
    with fails("INVALID_MODEL", f"this {architecture} do not settle its task"):
        pt.load(folder)
    assert_embeds(model := pt.load(folder, task="embedding"), folder)
    model.save(tmp_path / "saved.bundle")
    assert_embeds(pt.load(tmp_path / "saved.bundle"), folder)


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("Roberta", {"max_position_embeddings": 65}),
        ("DebertaV2", {"pooler_hidden_size": 16}),
        ("GPT2", {"pad_token_id": None}),
        ("ConvBert", {"embedding_size": 16}),
        ("XLNet", {"d_inner": 32, "d_head": 8, "max_position_embeddings": None}),
    ],
)
def test_a_row_is_not_changed_by_the_rows_beside_it(pt, tmp_path, family, config):
    tiny.classifier(tmp_path, architecture=f"{family}ForSequenceClassification", **config)
    assert_classifies(pt.load(tmp_path), tmp_path, {"text": TEXTS})


def test_a_tokenizer_with_no_limit_keeps_to_the_models_positions(pt, tmp_path):
    tiny.classifier(tmp_path, architecture="RobertaForSequenceClassification")
    tiny.write(tmp_path / "tokenizer_config.json", model_max_length=int(1e30))
    assert_classifies(pt.load(tmp_path), tmp_path, {"text": TEXTS}, max_length=63)


def test_a_reranker_has_its_own_activation_prompt_and_length(pt, tmp_path):
    from sentence_transformers import CrossEncoder

    for name, activation in (("plain", "torch.nn.Identity"), ("sigmoid", "torch.nn.Sigmoid")):
        assert_reranks(pt.load(tiny.reranker(tmp_path / name, activation)), tmp_path / name)
    unmarked = tiny.classifier(tmp_path / "unmarked", ["LABEL_0"])
    with fails("INVALID_MODEL", "name the task, 'text-classification' or 'rerank'"):
        pt.load(unmarked)
    assert_reranks(pt.load(unmarked, task="rerank"), unmarked)
    new = CrossEncoder(str(unmarked), max_length=21, activation_fn=torch.nn.Identity(), **PROMPT)
    new.save(str(tmp_path / "new"), create_model_card=False)
    assert_reranks(model := pt.load(tmp_path / "new"), tmp_path / "new")
    pairs = {"query": ["a", "b"], "text": ["c", "d"]}
    assert pt.optimizer(model, SGD(lr=0.1)).train_step(pairs, [0, 1]).updated
    assert_reranks(model, unpacked(model, tmp_path))
    with fails("INVALID_ARGUMENT", "'query' has 1, 'text' has 2"):
        model.run({**pairs, "query": ["a"]})
    with fails("INVALID_MODEL", "a reranker gives one score, and this model gives 3"):
        pt.load(tiny.classifier(tmp_path / "three"), task="rerank")
    with fails("UNSUPPORTED", "'os.abort' is not PyTorch's"):
        pt.load(tiny.reranker(tmp_path / "code", "os.abort"))


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return tiny.embedding(tmp_path_factory.mktemp("original"))


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "model")


@pytest.mark.parametrize(
    ("file", "entries", "match"),
    [
        ("config.json", {"auto_map": {"AutoModel": "own.Model"}}, "remote code"),
        ("tokenizer_config.json", {"auto_map": {"AutoTokenizer": ["own.T", None]}}, "remote code"),
        ("config.json", {"model_type": "home-made"}, "no model of the type 'home-made'"),
        ("config.json", {"attn_implementation": "someone/kernel"}, "remote code"),
        ("config.json", {"text_config": {"_attn_implementation": "a/b"}}, "remote code"),
        ("config.json", {"quantization_config": {"quant_method": "fp8"}}, "quantized weights"),
        ("config.json", {"transformers_weights": "adapter_model.bin"}, "names other files"),
        ("1_Pooling/config.json", {"pooling_mode": "median"}, "'median', which is unknown"),
        ("1_Pooling/config.json", {"pooling_mode_new": True}, "sets pooling_mode_new"),
        ("2_Normalize/config.json", {"module_input_name": "token_embeddings"}, "module_input_name"),
        ("sentence_bert_config.json", {"processing_kwargs": {"text": {"a": 1}}}, "processing_kw"),
        ("sentence_bert_config.json", {"modality_config": {"message": {}}}, "modality_config"),
        (LIBRARY, {"model_type": "SparseEncoder"}, "a SparseEncoder, for which there is no task"),
    ],
)
def test_what_cannot_be_honoured_is_refused(pt, folder, file, entries, match):
    tiny.write(folder / file, **entries)
    with fails("UNSUPPORTED", match):
        pt.load(folder)


def test_other_modules_are_refused(pt, folder):
    tiny.write_modules(folder, ["Transformer", "Pooling", "LSTM"])
    with fails("UNSUPPORTED", "has a LSTM module"):
        pt.load(folder)
    modules = (folder / "modules.json").read_text()
    (folder / "modules.json").write_text(modules.replace("sentence_transformers.models.L", "own.L"))
    with fails("UNSUPPORTED", r"'own\.LSTM', and remote code is never run"):
        pt.load(folder)


def test_a_faster_attention_and_stale_paths_change_nothing(pt, folder, original):
    tiny.write(folder / "config.json", attn_implementation="flash_attention_2")
    tiny.write(folder / "tokenizer_config.json", tokenizer_file="/elsewhere/tokenizer.json")
    assert_embeds(pt.load(folder), original)


def test_weights_in_shards_and_in_half_precision_run_in_float32(pt, folder, tmp_path):
    import transformers

    halved = transformers.AutoModel.from_pretrained(folder).bfloat16()
    (folder / "model.safetensors").unlink()
    halved.save_pretrained(folder, max_shard_size="8KB")
    assert len(list(folder.glob("*.safetensors"))) > 1
    model = pt.load(folder)
    halved.float().save_pretrained(folder)
    assert_embeds(model, folder)


def test_nothing_that_is_missing_is_made_up(pt, folder, tmp_path):
    with fails("INVALID_MODEL", "has no trained head"):
        pt.load(folder, task="rerank")
    with fails("INVALID_MODEL", "has no trained head"):
        tagger = tiny.classifier(tmp_path / "tagger", architecture="RobertaForTokenClassification")
        pt.load(tagger, task="text-classification")
    with fails("INVALID_MODEL", "no preprocessor_config"):
        pt.load(folder, task="image-classification")
    tiny.write(folder / "config.json", num_hidden_layers=3)
    with fails("INVALID_MODEL", r"16 of the weights .* would be random: 'encoder.layer.2"):
        pt.load(folder)
    tiny.write(folder / "config.json", num_hidden_layers=2)
    (folder / "tokenizer.json").unlink()
    with fails("INVALID_MODEL", "no tokenizer.json or vocabulary"):
        pt.load(folder)
