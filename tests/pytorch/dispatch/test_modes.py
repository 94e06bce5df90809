import json
import warnings

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import outboard
from outboard.pytorch import LBFGS, SGD, layers
from outboard_workers.pytorch.base import private_api
from tests.pytorch.conftest import exported, images
from tests.support import fails

CE = {"loss": "cross_entropy"}
MLP = [
    layers.Linear(out_features=256),
    layers.Activation(name="relu"),
    layers.Linear(out_features=10),
]


def test_the_private_names_that_the_worker_uses():
    seen = []

    class Spy(private_api.TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(private_api.schema_of(func).name)
            return func(*args, **kwargs or {})

    private_api.preload()
    with Spy(), private_api.without_modes():
        x = torch.ones(1)
    with Spy():
        x.neg()
    assert seen == ["aten::neg"]
    assert private_api.FakeTensorMode().from_tensor(x).untyped_storage().device.type == "meta"
    assert {"aten::add.Tensor", "aten::save"} & set(private_api.operator_names()) == {
        "aten::add.Tensor"
    }
    assert private_api.parse_schema("a::b(int c) -> ()").arguments[0].name == "c"
    assert not private_api.is_metadata_assertion(torch.ops.aten.neg.default)
    assert not private_api.is_functional_batch_norm(torch.ops.aten.neg.default)
    with warnings.catch_warnings(action="ignore"):
        script = torch.jit.script(torch.nn.Tanh())
        source = "def forward(self, x):\n    return -self.model.forward(x)\n"
        assert private_api.script_wrapper(script, source, {})(x) == -x.tanh()
    graph = private_api.script_methods(script)["forward"].inlined_graph
    assert private_api.script_function(graph, script)(x) == x.tanh()


def test_a_trace_sees_what_a_mode_in_process_sees(ob, bundle, twin):
    class Names(private_api.TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            direct.append(str(func))
            return func(*args, **kwargs or {})

    model, x, direct = ob.pytorch.load(bundle), images()[0], []
    with torch.no_grad(), Names():
        twin.eval()(x)
    with ob.pytorch.mode("trace") as trace:
        model.run(x)
        with ob.pytorch.stash_mode() as guard:
            assert (guard.mode, ob.pytorch.current_mode()) == (trace, None)
            model.run(x)
    model.run(x)
    ops = trace.report().ops
    assert [op.name for op in ops] == direct
    assert (ops[0].module, ops[0].inputs[0].shape, ops[0].outputs[0].shape) == (
        "0",
        [8, 1, 6, 6],
        [8, 4, 4, 4],
    )


@pytest.mark.parametrize("options", [SGD(), LBFGS(max_iter=1)], ids=["sgd", "lbfgs"])
def test_a_trace_covers_a_whole_step_is_bounded_and_exports(ob, bundle, tmp_path, options):
    optimizer = ob.pytorch.optimizer(ob.pytorch.load(bundle), options)
    with ob.pytorch.mode("trace") as whole, ob.pytorch.mode("trace", max_ops=3) as short:
        optimizer.train_step(*images(), **CE)
    ops = whole.report().ops
    assert {op.phase for op in ops} == {"forward", "loss", "backward", "optimizer"}
    backward = [(op.phase, op.module) for op in ops if "convolution_backward" in op.name]
    assert backward == [("backward", "0")]
    assert (len(short.report().ops), short.report().dropped_ops) == (3, len(ops) - 3)
    whole.save_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert [(e["name"], e["ph"], e["dur"] > 0) for e in events] == [
        (op.name, "X", True) for op in ops
    ]


def test_guards_restore_after_errors_and_when_nested(ob):
    torch_worker = ob.pytorch
    for action in (torch_worker.stash_mode, torch_worker.stash_modes, torch_worker.pop_mode):
        with fails("INVALID_ARGUMENT", "empty"):
            action()
    stack = [torch_worker.mode(kind) for kind in ("flops", "nan", "trace")]
    with (
        pytest.raises(KeyError),
        torch_worker.stash_mode() as outer,
        torch_worker.stash_mode() as inner,
    ):
        assert (outer.mode.kind, inner.mode.kind, torch_worker.modes()) == (
            "trace",
            "nan",
            stack[:1],
        )
        raise KeyError
    assert torch_worker.modes() == stack
    with torch_worker.stash_modes() as guard:
        assert (list(guard.modes), torch_worker.modes()) == (stack, [])
    with ob.scope():
        torch_worker.stash_mode()
        torch_worker.stash_mode()
    with fails("INVALID_ARGUMENT", "not the current one"), stack[0]:
        pass
    assert [torch_worker.pop_mode() for _ in stack] == stack[::-1]


def test_modes_belong_to_their_lease(ob, workers):
    with ob.pytorch.mode("trace") as trace, workers.new_client() as other:
        other.pytorch.op("ones", [2])
        assert (other.pytorch.modes(), len(trace.report().ops)) == ([], 0)


def test_flops_equal_pytorchs_counter(ob, bundle, twin):
    x, y = images()
    with FlopCounterMode(display=False) as counter:
        nn.functional.cross_entropy(twin(x), y).backward()
    with ob.pytorch.mode("flops") as flops:
        ob.pytorch.optimizer(ob.pytorch.load(bundle), SGD()).train_step(x, y, **CE)
    assert (flops.report().flops, flops.report().uncounted_ops) == (counter.get_total_flops(), [])


def test_flops_count_attention_and_flag_what_they_cannot(ob):
    query = ob.pytorch.place(torch.rand(2, 3, 16, 8), requires_grad=True)
    with ob.pytorch.mode("flops") as flops:
        output = ob.pytorch.op("scaled_dot_product_attention", query, query, query)
        one_product = 2 * 2 * 3 * 16 * 16 * 8
        assert flops.report().flops == 2 * one_product
        ob.pytorch.backward(ob.pytorch.op("sum", output))
        assert flops.report().flops == 7 * one_product
        ob.pytorch.op("linalg_inv", torch.eye(3))
    assert flops.report().uncounted_ops == ["aten.linalg_inv_ex"]


class Root(nn.Module):
    def forward(self, x):
        masked = x.masked_fill(x > 50, -torch.inf).softmax(-1)
        return x.sqrt() + masked


def test_nan_names_the_first_op_and_module(ob):
    module = nn.Sequential(nn.Identity(), nn.Sequential(Root()), nn.Linear(2, 2))
    model = ob.pytorch.load(exported(module, torch.ones(2, 2)))

    def culprit(x, backward=False):
        with ob.pytorch.mode("trace") as trace, ob.pytorch.mode("nan") as nan:
            output = model.forward(ob.pytorch.place(x, requires_grad=True))["output"]
            if backward:
                ob.pytorch.backward(output, [[1, 1]])
        assert not any("isnan" in op.name for op in trace.report().ops)
        report = nan.report()
        return report.first_non_finite.name, report.first_non_finite.module, report.from_input

    assert culprit([[1.0, 99.0]], backward=True) == ("", "", False)
    assert culprit([[1.0, -1.0]]) == ("aten.sqrt.default", "1.0", False)
    assert culprit([[1.0, 0.0]], backward=True) == ("aten.div.Tensor", "1.0", False)
    assert culprit([[1.0, np.nan]])[1:] == ("1.0", True)


def test_a_dry_run_gives_the_shapes_and_memory_of_the_real_one(ob):
    model = ob.pytorch.build(784, MLP)
    optimizer, before = ob.pytorch.optimizer(model, SGD(lr=1)), model.state_dict()

    def peak(kind, call, *arguments, **options):
        with ob.pytorch.mode(kind) as mode:
            call(*arguments, **options)
        return mode.report().peak_bytes

    x, y = np.ones((1000, 784), np.float32), np.zeros(1000, np.int64)
    assert peak("memory", model.run, x) == peak("fake", model.run, x) == 2 * 1000 * 256 * 4
    huge = outboard.Spec("", "float32", (10**9, 784)), outboard.Spec("", "int64", (10**9,))
    with ob.pytorch.mode("fake") as fake, ob.pytorch.mode("flops") as flops, ob.pytorch.mode("nan"):
        assert model.run(huge[0])["output"].shape == (10**9, 10)
        assert flops.report().flops == 2 * 10**9 * (784 * 256 + 256 * 10)
        assert not optimizer.train_step(*huge, **CE).updated
        with fails("UNSUPPORTED", "fake mode"):
            optimizer.fit(x, y, **CE)
    assert fake.report().peak_bytes >= 3 * 10**9 * 256 * 4
    np.testing.assert_equal((model.state_dict(), model.gradients()), (before, {}))
    with fails("INVALID_ARGUMENT", "not a dry run"):
        model.run(huge[0])
    assert peak("fake", optimizer.train_step, x, y, **CE) == pytest.approx(
        peak("memory", optimizer.train_step, x, y, **CE), rel=0.05
    )


def test_a_dry_run_of_an_exported_model_changes_nothing(ob, bundle):
    model = ob.pytorch.load(bundle)
    optimizer, before = ob.pytorch.optimizer(model, SGD()), model.state_dict()
    with ob.pytorch.mode("fake"):
        assert model.run(outboard.Spec("", "float32", (10**9, 1, 6, 6)))["output"].shape == (
            10**9,
            3,
        )
        optimizer.train_step(*images(), **CE)
    np.testing.assert_equal(model.state_dict(), before)
    assert optimizer.train_step(*images(), **CE).steps == 1


def test_a_mode_is_popped_when_a_deadline_ends_its_block(ob, bundle):
    optimizer = ob.pytorch.optimizer(ob.pytorch.load(bundle), SGD())
    with fails("DEADLINE_EXCEEDED"), outboard.deadline(1), ob.pytorch.mode("flops"):
        optimizer.fit(*images(), epochs=10**9, **CE)
    assert ob.pytorch.modes() == []


def test_a_released_mode_leaves_the_stack_and_its_stash(ob):
    worker = ob.pytorch
    below, fake, above = (worker.mode(kind) for kind in ("trace", "fake", "flops"))
    fake.release()
    assert worker.modes() == [below, above]
    with worker.stash_modes():
        below.release()
    assert worker.modes() == [above]
    with above:
        above.release()
    assert worker.modes() == []
