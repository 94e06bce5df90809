"""Models that take and return more than tensors, held to the module itself."""

import dataclasses
import io
import json
from typing import NamedTuple

import numpy as np
import onnx
import pytest
import torch
from torch import Tensor, nn

import outboard
from outboard.pytorch import SGD
from tests.pytorch.conftest import assert_same_weights, step_in_process
from tests.pytorch.model.test_files import scripted
from tests.pytorch.onnx_models import assert_close, in_onnxruntime
from tests.support import cli, fails

# Of TorchScript's deprecation, and of what tracing fixes.
pytestmark = pytest.mark.filterwarnings("ignore")


class State(NamedTuple):
    hidden: Tensor
    cell: Tensor


class Nested(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(3, 3)

    def forward(
        self,
        Query: Tensor,  # noqa: N803
        batch: dict[str, Tensor],
        state: State,
        pair: tuple[Tensor, list[Tensor]],
    ):
        first, second = pair[1]
        scores = self.layer(Query - 2 * batch["key"]) * batch["mask"] + pair[0] / 3 + first - second
        return {"scores": scores, "again": scores}, State(state.hidden + scores, state.cell), None


INPUTS = "Query batch_key batch_mask state_hidden state_cell pair_0 pair_1_0 pair_1_1"


def nested_example(rows):
    q, k, m, h, c, p, a, b = flat = torch.rand(8, rows, 3)
    arguments = q, {"key": k, "mask": m}, State(h, c), (p, [a, b])
    return arguments, dict(zip(INPUTS.split(), flat, strict=True))


def flat_results(module, arguments):
    named, state, _ = module(*arguments)
    return [*named.values(), *state]


@pytest.mark.parametrize("form", ["bundle", "script"])
def test_nested_structures_run_train_publish_and_export(ob, tmp_path, form):
    module, (arguments, inputs) = Nested(), nested_example(5)
    if form == "bundle":
        outboard.pytorch.export(module, nested_example(2)[0], file := tmp_path / "net.bundle")
    else:
        file = scripted(torch.jit.script, module)
    model = ob.pytorch.load(file)
    assert [spec.name for spec in model.inputs] == INPUTS.split()
    names = [f"output_{each}" for each in ("0_scores", "0_again", "1_hidden", "1_cell")]
    assert list(model.run(inputs)) == names

    target, direct = torch.rand(5, 3), torch.optim.SGD(module.parameters(), lr=0.1)
    loss = outboard.pytorch.Loss(name="mse", output=names[0])
    ob.pytorch.optimizer(model, SGD(lr=0.1)).fit(inputs, target, loss=loss, shuffle=False)
    step_in_process(
        lambda _: module(*arguments)[0]["scores"], direct, None, target, nn.functional.mse_loss
    )
    assert_same_weights(model, module)

    wanted = flat_results(module, arguments)
    published = model.publish(f"nested-{form}")
    got = published.run(dict(reversed(inputs.items())))
    assert list(got) == names
    assert_close(got.values(), wanted)
    published.unload()

    model.to_onnx(path := tmp_path / "net.onnx", samples=[nested_example(2)[1]])
    graph = onnx.load(path).graph
    assert [[v.name for v in side] for side in (graph.input, graph.output)] == [[*inputs], names]
    assert_close(in_onnxruntime(path, *inputs.values()), wanted)


class Traceable(nn.Module):
    def forward(self, batch, parts):
        return {"y": batch["b"] - batch["a"] * parts[1][0] + parts[0]}


def test_a_trace_takes_the_structures_of_its_example(ob):
    a, b, c, d = torch.rand(4, 2)
    example = {"a": a, "b": b}, (c, (d,))
    model = ob.pytorch.load(scripted(lambda: torch.jit.trace(Traceable(), example, strict=False)))
    inputs = {"batch_a": a, "batch_b": b, "parts_0": c, "parts_1_0": d}
    assert [spec.name for spec in model.inputs] == list(inputs)
    assert_close([model.run(inputs)["y"]], Traceable()(*example).values())


class Flexible(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.tensor([2.0], dtype=torch.float64))

    def forward(
        self,
        x: Tensor,
        state: tuple[Tensor, Tensor] | None = None,
        scale: float = 1.0,
        extras: list[dict[str, Tensor]] | None = None,
    ):
        y = x * self.gain * scale
        if state is not None:
            y = y + state[0] - state[1]
        if extras is not None:
            for at, extra in enumerate(extras):
                for key, value in extra.items():
                    y = y + value * len(key) * (at + 1)
        return {"plain" if state is None else "carried": y}


def test_optional_inputs_and_any_number_of_them(ob, tmp_path):
    module, (x, h, c) = Flexible(), torch.rand(3, 4, dtype=torch.float64)
    model = ob.pytorch.load(scripted(torch.jit.script, module))
    optional = [spec.name for spec in model.inputs if spec.optional]
    assert optional == ["state_0", "state_1", "scale", "extras_*_*"]
    published = model.publish("flexible")
    for inputs, arguments in [
        ({}, {}),
        ({"scale": 0.1}, {"scale": 0.1}),
        ({"state_1": c, "state_0": h}, {"state": (h, c)}),
        ({"extras_1_a_b": c, "extras_0_a": h}, {"extras": [{"a": h}, {"a_b": c}]}),
    ]:
        wanted = {name: y.detach().numpy() for name, y in module(x, **arguments).items()}
        for runner in (model, published):
            np.testing.assert_equal(runner.run({"x": x, **inputs}), wanted)
    for runner in (model, published):
        with fails("INVALID_ARGUMENT", "no tensor is given for 'state_1'"):
            runner.run({"x": x, "state_0": h})
        with fails("INVALID_ARGUMENT", "no input 'sale'.*'scale'"):
            runner.run({"x": x, "sale": 0.1})
        # Python's floats take the model's type.
        assert runner.run([0.1])["plain"].tolist() == [0.2]
    published.unload()

    model.to_onnx(path := tmp_path / "net.onnx", samples=[{"x": x, "scale": 3.0}])
    assert_close(in_onnxruntime(path, x, 0.5), module(x, scale=0.5).values())

    inputs, direct = {"x": x, "state_0": h, "state_1": c}, torch.optim.SGD(module.parameters(), 0.1)
    ob.pytorch.optimizer(model, SGD(lr=0.1)).fit(
        {**inputs, "scale": 0.5}, c, loss="mse", shuffle=False
    )
    step_in_process(
        lambda _: module(x, (h, c), 0.5)["carried"], direct, None, c, nn.functional.mse_loss
    )
    assert_same_weights(model, module)


class Detector(nn.Module):
    def forward(self, images: list[Tensor], options: dict[str, float]):
        floor = options.get("floor", 0.0)
        return [{"boxes": image[image > floor]} for image in images]


def test_a_list_of_any_length_gives_as_many_outputs(ob):
    model = ob.pytorch.load(scripted(torch.jit.script, Detector()))
    published = model.publish("detector")
    first, second = np.float32([1, 5]), np.float32([-1, 2, 3])
    for runner in (model, published):
        np.testing.assert_equal(runner.run(second), {"output_0_boxes": second[1:]})
        np.testing.assert_equal(
            runner.run({"images_1": second, "images_0": first, "options_floor": 2.5}),
            {"output_0_boxes": first[1:], "output_1_boxes": second[2:]},
        )
        with fails("INVALID_ARGUMENT", "no tensor is given for 'images_0'"):
            runner.run({"images_1": first})
    published.unload()


class Digits(nn.Module):
    def forward(self, digits: list[Tensor]):
        number = torch.zeros_like(digits[0])
        for each in digits:
            number = 10 * number + each
        return number


def test_commands_fill_a_list_with_their_unnamed_arguments(ob, cli_workers, tmp_path):
    (path := tmp_path / "digits.pt").write_bytes(scripted(torch.jit.script, Digits()))
    published = ob.pytorch.publish("digits", path)
    for command in (("run", path), ("models", "call", "digits")):
        done = cli(*command, "[1]", "[3]", "digits_1=[2]", "[4]", "--json")
        assert json.loads(done.stdout) == {"outputs": {"output": [1234]}}
    published.remove()


class Words(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(1, 2)

    def forward(self, words: list[str], suffix: str = "!"):
        lengths = torch.tensor([[float(len(word))] for word in words])
        return [word + suffix for word in words], self.layer(lengths), 0.1, [[1], [2, 3]]


def test_text_and_numbers_go_in_and_come_out(ob, tmp_path):
    module, words = Words(), ["oak", "björk", ""]
    model = ob.pytorch.load(scripted(torch.jit.script, module))
    published = model.publish("words")
    for outputs in (model.run(words), published.run(words)):
        assert {name: value.tolist() for name, value in outputs.items()} == {
            "output_0": [f"{word}!".encode() for word in words],
            "output_1": torch.jit.script(module)(words)[1].tolist(),
            "output_2": 0.1,
            "output_3_0": [1],
            "output_3_1": [2, 3],
        }
    published.unload()
    kept = model.run_resident({"words": ["a"], "suffix": "b"})["output_0"]
    assert kept.numpy().tolist() == [b"ab"]
    optimizer = ob.pytorch.optimizer(model, SGD(lr=0.05))
    epochs = optimizer.fit(words, [0, 0, 1], loss="cross_entropy", epochs=5, batch_size=3)
    assert epochs[-1].loss < epochs[0].loss
    with fails("INVALID_ARGUMENT", "not UTF-8"):
        model.run(np.array([b"\xff"], object))
    with fails("UNSUPPORTED", "'words' is text"):
        model.to_onnx(tmp_path / "net.onnx", samples=[{"words": words}])


class Towers(nn.Module):
    def text(self, x):
        return x + 1

    def image(self, pixels):
        return pixels * 2


@pytest.mark.usefixtures("cli_workers")
def test_a_method_is_chosen_and_stays_chosen(ob, tmp_path):
    x = torch.tensor([3.0])
    file = scripted(torch.jit.trace_module, Towers(), {"text": x, "image": x})
    with fails("INVALID_MODEL", "no forward method.*'text', 'image'"):
        ob.pytorch.load(file)
    with fails("INVALID_ARGUMENT", "no method 'sound'"):
        ob.pytorch.load(file, method="sound")
    ob.pytorch.load(file, method="image").save(path := tmp_path / "towers.pt")
    assert ob.pytorch.load(path).run({"pixels": x})["output"].tolist() == [6]
    assert ob.pytorch.load(path, method="text").run(x)["output"].tolist() == [4]
    done = cli("run", path, "[3.0]", "--method", "text", "--json")
    assert json.loads(done.stdout)["outputs"] == {"output": [4]}


@dataclasses.dataclass
class Batch:
    tokens: Tensor
    state: State


@dataclasses.dataclass
class Output:
    logits: Tensor
    loss: Tensor | None = None


class WithClasses(nn.Module):
    def forward(self, batch):
        pairs = batch.tokens.view(-1, 2).sum(1)[: batch.tokens.shape[0] // 2]
        return Output(pairs + batch.state.hidden.sum() - batch.state.cell.sum()), "name", 0.1


def test_a_torch_export_file_loads_without_the_library_of_its_classes(ob, tmp_path):
    for kind in (Batch, Output):
        torch.export.register_dataclass(kind, serialized_type_name=f"absent.{kind.__name__}")
    torch.utils._pytree._register_namedtuple(State, serialized_type_name="absent.State")
    batch = Batch(torch.rand(8), State(torch.rand(5), torch.rand(3)))
    shapes = torch.export.ShapesCollection()
    for tensor in (batch.tokens, batch.state.hidden):
        shapes[tensor] = {0: torch.export.Dim.AUTO}
    program = torch.export.export(WithClasses(), (batch,), dynamic_shapes=shapes)
    torch.export.save(program, file := io.BytesIO())
    ob.pytorch.load(file.getvalue()).save(tmp_path / "plain.pt2")

    batch = Batch(torch.rand(12), State(torch.rand(7), torch.rand(3)))
    inputs = {
        "batch_tokens": batch.tokens,
        "batch_state_hidden": batch.state.hidden,
        "batch_state_cell": batch.state.cell,
    }
    for source in (file.getvalue(), tmp_path / "plain.pt2"):
        model = ob.pytorch.load(source)
        assert {name: value.tolist() for name, value in model.run(inputs).items()} == {
            "output_0_logits": WithClasses()(batch)[0].logits.tolist(),
            "output_1": b"name",
            "output_2": 0.1,
        }
        with fails("EXECUTION_FAILED", "Guard failed"):
            model.run({**inputs, "batch_tokens": torch.rand(7)})


class Difference(nn.Module):
    def forward(self, query, unused, key):
        return {"key": query - key, "scale": 2, "a_b": query, "a": {"b": key}}


def test_inputs_and_outputs_keep_their_order_through_export_and_onnx(ob, tmp_path):
    same, (q, u, k) = torch.zeros(2, 3), torch.rand(3, 4, 3)
    example = {"key": same, "query": same, "unused": same}
    outboard.pytorch.export(Difference(), example, tmp_path / "net.bundle", dynamic_shapes=())
    q, u, k = q[:2], u[:2], k[:2]
    ob.pytorch.load(tmp_path / "net.bundle").to_onnx(path := tmp_path / "net.onnx")
    again = ob.pytorch.load(path)
    assert [spec.name for spec in again.inputs] == ["query", "unused", "key"]
    assert [spec.name for spec in again.outputs] == ["key_output", "scale", "a_b", "a_b_"]
    assert_close(in_onnxruntime(path, q, u, k), [q - k, np.int64(2), q, k])


class Skips(nn.Module):
    def forward(self, query, unused, key):
        return query - key


def test_an_unused_input_of_torchscript_keeps_its_place_in_onnx(ob, tmp_path):
    inputs = dict(zip(("query", "unused", "key"), torch.rand(3, 2), strict=True))
    model = ob.pytorch.load(scripted(torch.jit.script, Skips()))
    untyped = {name: value.tolist() for name, value in inputs.items()}
    model.to_onnx(path := tmp_path / "net.onnx", samples=[untyped])
    assert_close(in_onnxruntime(path, *inputs.values()), [Skips()(**inputs)])


def test_a_recurrent_state_has_its_batch_second(ob, tmp_path):
    def example(batch):
        return torch.rand(batch, 6, 4), tuple(torch.rand(2, 1, batch, 5))

    module = nn.LSTM(4, 5, batch_first=True)
    outboard.pytorch.export(module, example(3), tmp_path / "lstm.pt2")
    x, (h, c) = example(7)
    got = ob.pytorch.load(tmp_path / "lstm.pt2").run({"input": x, "hx_0": h, "hx_1": c})
    assert_close([got["output_0"]], [module(x, (h, c))[0]])
    # Scripted, its forward method is overloaded.
    model = ob.pytorch.load(scripted(torch.jit.script, module))
    assert_close([model.run(x)["output_0"]], [module(x)[0]])


@pytest.mark.large
def test_the_command_takes_examples_as_numpy_users_save_them(ob, tmp_path):
    (tmp_path / "net.py").write_text("import torch\nnet = torch.nn.Linear(3, 2)\n")
    np.savez(tmp_path / "data.npz", x=np.asfortranarray(np.ones((4, 3), ">f8")), y=np.arange(4))
    done = cli("export", "net.py:net", "net.bundle", "--input", "data.npz", cwd=tmp_path)
    assert "no argument for y" in done.stderr
    (spec,) = ob.pytorch.load(tmp_path / "net.bundle").inputs
    assert spec == outboard.Spec("input", "float32", (-1, 3))
