"""Public speech and text models go to TFLite, and give their source's answers on real inputs."""

import warnings

import numpy as np
import onnxruntime
import pytest
import torch

from tests.support import cli, lacking, shared

pytestmark = [pytest.mark.large, pytest.mark.usefixtures("cli_workers")]
SENTENCES = [
    "The ferry leaves at noon.",
    "Our boat departs at twelve, if the weather holds.",
    "No.",
]


def downloaded(repository, *files):
    from huggingface_hub import snapshot_download

    try:
        return snapshot_download(repository, allow_patterns=list(files))
    except OSError:
        return lacking(f"{repository}, from the hub,")


def converted(ob, source, folder, *options):
    cli("convert", source, folder / "model.tflite", *options)
    return ob.tflite.load(folder / "model.tflite")


def voice(rate):
    """A second of faint noise, a second and a half of changing vowels, and faint noise again."""
    time = np.arange(int(1.5 * rate)) / rate
    pitch = 120 + 25 * np.sin(2 * np.pi * 1.3 * time)
    phase, glide = 2 * np.pi * np.cumsum(pitch) / rate, np.sin(2 * np.pi * 2.1 * time)
    formants = [(550 + 200 * glide, 90), (1500 - 500 * glide, 120), (2500, 170)]
    vowels = sum(
        np.sin(n * phase) / n / (1 + ((n * pitch - centre) / width) ** 2)
        for n in range(1, 27)
        for centre, width in formants
    )
    vowels *= 0.6 + 0.4 * np.sin(2 * np.pi * 4 * time)
    audio = np.pad(vowels / np.abs(vowels).max() / 2, rate)
    return (audio + np.random.default_rng(0).normal(0, 0.002, audio.size)).astype(np.float32)


def probabilities_of_speech(run, rate):
    """As Silero's own wrapper streams: each chunk follows the end of the one before."""
    chunk, context = 512 * rate // 16000, 64 * rate // 16000
    audio, state, found = np.pad(voice(rate), (context, 0)), np.zeros((2, 1, 128), np.float32), []
    for start in range(0, audio.size - chunk - context, chunk):
        window = audio[None, start : start + context + chunk]
        probability, state = run({"input": window, "state": state, "sr": np.array(rate)})
        found.append(probability.item())
    return np.array(found)


@pytest.mark.parametrize(
    ("options", "rates"),
    [
        ([], [16000, 8000]),
        (["--input-shape", "input=1,576", "--input-shape", "state=2,1,128"], [16000]),
    ],
)
def test_silero_vad_over_a_stream(ob, tmp_path, options, rates):
    source = shared("onnx/silero_vad.onnx")
    lite, session = converted(ob, source, tmp_path, *options), onnxruntime.InferenceSession(source)
    for rate in rates:
        wanted = probabilities_of_speech(lambda feeds: session.run(None, feeds), rate)
        assert wanted[:20].max() < 0.2 < 0.8 < wanted.max()
        got = probabilities_of_speech(lambda feeds: lite.run(feeds).values(), rate)
        np.testing.assert_allclose(got, wanted, atol=1e-3)
    assert ("IF" in lite.subgraphs[0].ops) == (len(rates) > 1)


@pytest.mark.parametrize(("name", "least"), [("model", 0.99999), ("model_quantized", 0.98)])
def test_minilm_embeds_sentences(ob, tmp_path, name, least):
    from tokenizers import Tokenizer

    folder = downloaded("Xenova/all-MiniLM-L6-v2", f"onnx/{name}.onnx", "tokenizer.json")
    source, tokenizer = (
        f"{folder}/onnx/{name}.onnx",
        Tokenizer.from_file(f"{folder}/tokenizer.json"),
    )
    tokenizer.enable_padding()
    encoded = tokenizer.encode_batch(SENTENCES)
    fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
    feeds = {k: np.array([getattr(each, field) for each in encoded]) for k, field in fields.items()}

    def pooled(states):
        sums = (states * feeds["attention_mask"][..., None]).sum(1)
        return sums / np.linalg.norm(sums, axis=1, keepdims=True)

    wanted = pooled(*onnxruntime.InferenceSession(source).run(None, feeds))
    got = pooled(*converted(ob, source, tmp_path).run(feeds).values())
    assert (got * wanted).sum(1).min() > least
    assert got[0] @ got[1] > got[0] @ got[2] + 0.2


def test_whisper_encodes_a_voice(ob, tmp_path):
    from transformers import WhisperFeatureExtractor, WhisperModel

    folder = downloaded("openai/whisper-tiny", "*config.json", "model.safetensors")
    encoder = WhisperModel.from_pretrained(folder).encoder.eval()
    features = WhisperFeatureExtractor()(voice(16000), sampling_rate=16000).input_features
    features = torch.from_numpy(np.asarray(features))
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        torch.onnx.export(encoder, (features,), tmp_path / "encoder.onnx", dynamo=False)
        wanted = encoder(features).last_hidden_state.numpy()
    (got,) = converted(ob, tmp_path / "encoder.onnx", tmp_path).run(features.numpy()).values()
    assert np.abs(got - wanted).max() < 1e-3 * np.abs(wanted).max()


def test_a_recurrent_model_goes_from_pytorch_to_tflite(ob, tmp_path):
    layers, x = torch.nn.LSTM(4, 3, 2, bidirectional=True).eval(), torch.randn(40, 2, 4)
    torch.export.save(torch.export.export(layers, (x,)), tmp_path / "layers.pt2")
    got = converted(ob, tmp_path / "layers.pt2", tmp_path).run(x.numpy())
    y, states = layers(x)
    for ours, theirs in zip(got.values(), (y, *states), strict=True):
        np.testing.assert_allclose(ours, theirs.detach(), atol=1e-5)
