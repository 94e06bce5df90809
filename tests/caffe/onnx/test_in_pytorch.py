"""Caffe nets in the PyTorch worker, and back, against real Caffe."""

import numpy as np
import pytest
import safetensors.numpy

from outboard.pytorch import SGD, Loss
from tests.caffe.corpus import Case, assert_close, make_up_weights, noise
from tests.caffe.model.test_corpus import CASES, LARGE
from tests.caffe.nets import feed, inputs, layer
from tests.support import corpus, fails, shared


@pytest.fixture(scope="module")
def pytorch(workers):
    with workers.new_client() as client:
        yield client.pytorch


@pytest.fixture
def to_pytorch(pytorch, tmp_path):
    def load(net, blobs=(), **options):
        net.to_onnx(path := tmp_path / "net.onnx", outputs=blobs, verify=False)
        model = pytorch.load(path, **options)
        path.unlink()
        return model

    return load


def made(caffe, text):
    net = caffe.load(text.encode())
    make_up_weights(net)
    return net


def blob_names(net):
    return {f"{e.name}.{index}" for e in net.layers for index in range(len(e.param_shapes))}


def is_large(name):
    return any(f"/{word}" in name for word in LARGE)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.large] * is_large(name)) for name in CASES]
)
def test_results_equal_caffes(caffe, to_pytorch, name):
    case = Case(name)
    given, blobs = case.inputs(), list(case.recorded["run"]["shapes"])
    with case.load(caffe, input_shapes=case.recorded["run"]["input_shapes"]) as net:
        if case.recorded["run"]["weights"] == "recipe":
            make_up_weights(net)
        if case.sampled:  # Among so many boxes, near ties decide which survive.
            detections = {t for e in net.layers if e.type == "DetectionOutput" for t in e.tops}
            blobs = [blob for blob in blobs if blob not in detections]
        # A made-up image is larger than the recorded one, and costs a large net seconds.
        with to_pytorch(net, blobs, samples=[given] * is_large(name)) as model:
            # That one takes only sizes that its Reshape divides, which made-up inputs miss.
            assert bool(model.verification.not_verified) == name.endswith("reshape_0_minus_1")
            outputs = model.run({spec.name: given[spec.name] for spec in model.inputs})
            case.assert_matches(dict(zip(blobs, outputs.values(), strict=True)), net)
            parameters = {spec.name for spec in model.parameters}
            assert parameters <= blob_names(net)
            if case.sampled and "siamese" not in name:
                learning = [e for e in net.layers if e.type != "BatchNorm"]
                assert len(parameters) == sum(len(e.param_shapes) for e in learning)


def conv(wiring, settings="", outputs=4, **more):
    return layer("Convolution", f"num_output: {outputs} kernel_size: 3 {settings}", wiring, **more)


def product(wiring, outputs=3, settings="", **more):
    return layer("InnerProduct", f"num_output: {outputs} {settings}", wiring, **more)


def normalized(blob, settings=""):
    wiring = f"{blob}>{blob}"
    return layer("BatchNorm", settings, wiring, f"{blob}/bn") + layer(
        "Scale", "bias_term: true", wiring, f"{blob}/scale"
    )


IMAGES = inputs(x=(4, 2, 9, 8))
SHARED_FILTERS = 'param { name: "w" } param { name: "b" lr_mult: 2 }'
NETS = {
    "alexnet": IMAGES
    + conv("x>a", "pad: 1")
    + layer("ReLU", "", "a>a", "relu")
    + layer("LRN", "local_size: 3 alpha: 0.5", "a>b")
    + layer("Pooling", "pool: MAX kernel_size: 3 stride: 2", "b>c")
    + conv("c>d", "group: 2 pad: 2 dilation: 2")
    + layer("LRN", "local_size: 3 norm_region: WITHIN_CHANNEL", "d>e")
    + layer("Pooling", "pool: AVE kernel_size: 3 stride: 2 pad: 1", "e>f")
    + product("f>y"),
    "resnet": IMAGES
    + conv("x>a", "bias_term: false")
    + normalized("a", "moving_average_fraction: 0.75")
    + layer("PReLU", "", "a>a", "prelu")
    + conv("a>b", "pad: 1")
    + normalized("b", "use_global_stats: true")
    + layer("Eltwise", "coeff: 1 coeff: -0.5", "a b>c")
    + layer("Pooling", "pool: AVE global_pooling: true", "c>d")
    + product("d>y", settings="transpose: true"),
    "fcn": IMAGES
    + conv("x>a", "stride: 2")
    + layer("Deconvolution", "num_output: 2 kernel_size: 5 stride: 3 pad: 1 group: 2", "a>b")
    + layer("Crop", "offset: 0", "b x>c")
    + layer("Eltwise", "operation: MAX", "c x>d")
    + layer("Eltwise", "operation: PROD", "c d>e")
    + layer("Concat", "", "e c>f")
    + layer("Bias", "", "f>g")
    + layer("ELU", "", "g>y"),
    "siamese": IMAGES
    + layer("Slice", "", "x>l r")
    + conv("l>a", extra=SHARED_FILTERS)
    + conv("r>b", extra=SHARED_FILTERS)
    + layer("TanH", "", "a>c")
    + layer("Eltwise", "", "c b>d")
    + layer("MVN", "normalize_variance: false", "d>e")
    + product("e>f")
    + layer("Softmax", "", "f>y"),
    "lstm": inputs(x=(4, 2, 3), go=(4, 2))
    + layer("Threshold", "threshold: -0.5", "go>flags")
    + layer("LSTM", "num_output: 3", "x flags>a")
    + product("a>y", settings="axis: 2"),
}


def train_both(caffe, pytorch, to_pytorch, real_caffe, folder, text, solver, steps):
    """Returns the blobs at the start, the trained net, and real Caffe's blobs after each step."""
    net = made(caffe, text)
    shape = net.blob_shapes["y"]
    net.save(folder / "net.prototxt", folder / "weights.caffemodel")
    with (folder / "net.prototxt").open("a") as file:
        file.write(inputs(target=shape) + layer("EuclideanLoss", "", "y target>loss"))
    (folder / "solver.prototxt").write_text(f'net: "net.prototxt" solver_mode: CPU {solver}')
    feeds = [
        {name: noise(name, step, net.blob_shapes[name]).astype("f") for name in net.inputs}
        for step in range(steps)
    ]
    target = noise("target", 0, shape).astype("f")
    theirs = real_caffe(folder, *({**each, "target": target} for each in feeds))

    model, plan = to_pytorch(net), caffe.solver(folder / "solver.prototxt", net)
    optimizer = pytorch.optimizer(model, plan.options, recipe=plan.recipe)
    # Caffe's loss is half the sum of squares, over the size of the first axis.
    gain = 1 / (2 * shape[0])
    for each in feeds:
        for _ in range(plan.recipe.accumulate):
            (y,) = model.forward(each).values()
            loss = pytorch.loss(y, target, Loss("mse", reduction="sum"))
            pytorch.backward(loss, np.float32(gain / plan.recipe.accumulate))
        optimizer.step()
        optimizer.zero_grad()
    model.save_weights(folder / "trained.safetensors")
    return blobs_of(net), net.with_weights(folder / "trained.safetensors"), theirs[-1], plan


def blobs_of(net):
    return {
        f"{each.name}.{index}": blob
        for each in net.layers
        for index, blob in enumerate(net.params(each.name) if each.param_shapes else ())
    }


@pytest.fixture
def train(caffe, pytorch, to_pytorch, real_caffe, tmp_path):
    return lambda *rest: train_both(caffe, pytorch, to_pytorch, real_caffe, tmp_path, *rest)


def assert_same_steps(start, ours, theirs, names):
    """Compares how far each blob has moved, which is a stricter test than where it is."""
    for name in names:
        wanted = theirs[name] - start[name]
        limit = 1e-4 * np.abs(wanted).max() + 5e-7  # The blobs are float32, and near 1.
        np.testing.assert_allclose(ours[name] - start[name], wanted, 0, limit, err_msg=name)


@pytest.mark.parametrize("name", NETS)
def test_gradients_equal_caffes(train, name):
    start, trained, theirs, _ = train(NETS[name], 'base_lr: 1 lr_policy: "fixed"', 1)
    learned = [blob for blob in start if "/bn" not in blob]
    assert all(np.abs(theirs[blob] - start[blob]).max() > 1e-4 for blob in learned)
    assert_same_steps(start, blobs_of(trained), theirs, learned)


def test_batch_norm_statistics_move_as_caffes_do_unless_frozen(train):
    # The made-up factor is 4, which is where a moving_average_fraction of 0.75 settles.
    start, trained, theirs, _ = train(NETS["resnet"], 'base_lr: 0.1 lr_policy: "fixed"', 3)
    ours = blobs_of(trained)
    for index in (0, 1):
        assert ours["a/bn.2"] == ours["b/bn.2"] == 1
        assert_close(ours[f"a/bn.{index}"], theirs[f"a/bn.{index}"] / theirs["a/bn.2"])
        assert np.abs(ours[f"a/bn.{index}"] - start[f"a/bn.{index}"] / 4).max() > 0.01
        np.testing.assert_array_equal(ours[f"b/bn.{index}"], start[f"b/bn.{index}"] / 4)


MULTIPLIED = (
    inputs(x=(4, 5))
    + product("x>a", 4, extra="param { lr_mult: 0 } param { lr_mult: 2 decay_mult: 0 }")
    + layer("TanH", "", "a>b")
    + product("b>y", extra="param { decay_mult: 3 }")
)
FIXED = 'lr_policy: "fixed" '
SOLVERS = [
    FIXED + "momentum: 0.9",
    FIXED + 'momentum: 0.9 type: "Nesterov"',
    FIXED + "solver_type: NESTEROV",
    FIXED + 'momentum: 0.5 regularization_type: "L1"',
    FIXED + "clip_gradients: 0.3 iter_size: 2",
    'type: "AdaGrad" delta: 0.01 lr_policy: "exp" gamma: 0.8',
    'type: "RMSProp" rms_decay: 0.9 delta: 0.01 lr_policy: "inv" gamma: 0.3 power: 0.75',
    'type: "AdaDelta" momentum: 0.9 delta: 0.001 lr_policy: "step" stepsize: 2 gamma: 0.5',
    'type: "Adam" momentum: 0.8 momentum2: 0.9 lr_policy: "poly" power: 0.5 max_iter: 8',
    'lr_policy: "multistep" stepvalue: [0, 3, 3] gamma: 0.5',
    'lr_policy: "sigmoid" stepsize: 3 gamma: 0.7',
]


@pytest.mark.parametrize("solver", SOLVERS)
def test_steps_equal_caffes_solvers(train, solver):
    start, trained, theirs, plan = train(MULTIPLIED, f"base_lr: 0.1 weight_decay: 0.05 {solver}", 6)
    assert_same_steps(start, blobs_of(trained), theirs, start)
    assert [name for name in start if (theirs[name] == start[name]).all()] == ["a.0"]
    assert len(plan.notes) == ("Adam" in solver)


@pytest.mark.parametrize(
    ("solver", "note"),
    [
        ('momentum: 0.9 lr_policy: "step" stepsize: 2 gamma: 0.1', "momentum holds past updates"),
        (FIXED + 'type: "Adam" momentum: 0.9 delta: 0.01', "before Adam's bias correction"),
    ],
)
def test_a_note_marks_each_rule_that_differs(train, solver, note):
    start, trained, theirs, plan = train(MULTIPLIED, f"base_lr: 0.1 {solver}", 4)
    assert [note in each for each in plan.notes] == [True]
    with pytest.raises(AssertionError):
        assert_same_steps(start, blobs_of(trained), theirs, start)


@pytest.mark.parametrize("name", corpus("caffe/solvers/*"))
def test_published_solvers_make_optimizers(caffe, pytorch, to_pytorch, name):
    path = shared(name) / "solver.prototxt"
    plan = caffe.solver(path)
    if (upgraded := path.with_name("upgraded.prototxt")).exists():
        assert plan == caffe.solver(upgraded)
    assert any("no net was given" in note for note in plan.notes) != ("consolidated" in name)
    net = Case("caffe/nets/lenet").load(caffe)
    make_up_weights(net)
    optimizer = pytorch.optimizer(to_pytorch(net, logits=True), plan.options, recipe=plan.recipe)
    assert f"base_lr: {optimizer.get_lr():g}" in path.read_text()
    assert f"max_iter: {plan.max_iter}" in path.read_text()
    for _ in range(plan.recipe.accumulate):
        step = optimizer.train_step(feed(net, data=(1, 1, 28, 28)), [1], loss="cross_entropy")
    assert step.steps == 1


def test_multipliers_come_from_a_training_net_with_data_layers(caffe, pytorch, to_pytorch):
    solver = shared("caffe/solvers/lenet_multistep/solver.prototxt")
    plan = caffe.solver(solver, shared("caffe/train/lenet/net.prototxt"))
    net = Case("caffe/nets/lenet").load(caffe)
    make_up_weights(net)
    optimizer = pytorch.optimizer(to_pytorch(net), plan.options, recipe=plan.recipe, clip_norm=1)
    layers = ("conv1", "conv2", "ip1", "ip2")
    assert [(group.lr, list(group.parameters)) for group in optimizer.state().groups] == [
        (0.01, [f"{name}.0" for name in layers]),
        (0.02, [f"{name}.1" for name in layers]),
    ]
    with fails("INVALID_ARGUMENT", "multipliers are for other parameters, such as 'conv1.0'"):
        pytorch.optimizer(to_pytorch(made(caffe, MULTIPLIED)), plan.options, recipe=plan.recipe)


@pytest.mark.parametrize(
    ("text", "reason", "cause"),
    [
        ("", "INVALID_MODEL", "empty|no base_lr"),
        (MULTIPLIED, "INVALID_MODEL", "solver"),
        ("base_lr: 0.1", "INVALID_MODEL", "needs an lr_policy"),
        ("base_lr: -1", "INVALID_MODEL", "base_lr must be 0 or more"),
        ('base_lr: 0.1 lr_policy: "plateau"', "UNSUPPORTED", "'plateau' is not one of"),
        ('base_lr: 0.1 lr_policy: "step"', "INVALID_MODEL", "needs a stepsize"),
        ('base_lr: 0.1 lr_policy: "poly"', "INVALID_MODEL", "needs a max_iter"),
        (FIXED + 'base_lr: 0.1 type: "LARS"', "UNSUPPORTED", "'LARS' is not one of"),
        (FIXED + 'base_lr: 1 type: "AdaGrad" momentum: 0.9', "INVALID_MODEL", "takes no momentum"),
        (FIXED + 'base_lr: 1 regularization_type: "L3"', "INVALID_MODEL", "L1 or L2"),
    ],
)
def test_solvers_that_are_refused(caffe, text, reason, cause):
    with fails(reason, cause):
        caffe.solver(text.encode())


def test_dropout_drops_only_in_train_mode(caffe, to_pytorch):
    text = inputs(x=(100, 100)) + layer("Dropout", "dropout_ratio: 0.25")
    model, ones = to_pytorch(caffe.load(text.encode())), np.ones((100, 100), "f")
    np.testing.assert_array_equal(model.run(ones)["y"], ones)
    model.train()
    values, counts = np.unique(model.run(ones)["y"], return_counts=True)
    np.testing.assert_allclose(values, [0, 4 / 3], rtol=1e-6)
    assert 2000 < counts[0] < 3000


TRUNK = IMAGES + conv("x>a") + normalized("a") + layer("PReLU", "", "a>a", "prelu")
POOL = layer("Pooling", "pool: AVE global_pooling: true", "b>c")
HEADS = {
    "product": product("a>scores", 7),
    "transposed": product("a>scores", 7, "transpose: true bias_term: false"),
    "squeezenet": conv("a>b", outputs=7)
    + layer("ReLU", "", "b>b", "relu")
    + POOL.replace('"c"', '"scores"'),
    "reshaped": conv("a>b", outputs=7)
    + normalized("b")
    + POOL
    + layer("Reshape", "shape { dim: [-1, 7] }", "c>scores"),
}


@pytest.mark.parametrize("head", HEADS)
def test_a_retrained_net_with_other_classes_runs_in_real_caffe(
    caffe, pytorch, to_pytorch, real_caffe, tmp_path, head
):
    net = made(caffe, TRUNK + HEADS[head] + layer("Softmax", "", "scores>prob"))
    assert to_pytorch(net).probabilities == ("prob",)
    model = to_pytorch(net, logits=True, classes=2)
    assert model.new_parameters[0] in ("scores.0", "b.0")
    x, optimizer = feed(net), pytorch.optimizer(model, SGD(lr=0.1))
    losses = [optimizer.train_step(x, [0, 1, 1, 0], loss="cross_entropy").loss for _ in range(5)]
    assert losses[-1] < losses[0]
    assert model.evaluate(x, [0, 1, 1, 0], loss="cross_entropy").HasField("accuracy")

    optimizer.save_checkpoint(tmp_path / "run.safetensors")
    trained = net.with_weights(tmp_path / "run.safetensors")
    assert "now has num_output 2, not 7" in trained.notes[0]
    assert len(trained.notes) == 1 + (head == "reshaped")
    trained.save(tmp_path / "net.prototxt", tmp_path / "weights.caffemodel")
    (theirs,) = real_caffe(tmp_path, x)
    assert theirs["prob"].shape[:2] == (4, 2)
    assert_close(model.run(x)["scores"], theirs["scores"])


def test_a_blob_shared_at_two_shapes_is_one_parameter(caffe, to_pytorch):
    sharing = 'param { name: "s" }'
    text = (
        inputs(x=(2, 3, 4, 4), v=(2, 3))
        + layer("Scale", "", "x>a", extra=sharing)
        + layer("Scale", "", "v>b", extra=sharing)
    )
    assert [spec.name for spec in to_pytorch(made(caffe, text)).parameters] == ["a.0"]


def test_weights_are_not_dropped_by_a_net_with_unknown_shapes(caffe, tmp_path):
    made(caffe, IMAGES + conv("x>a")).save(tmp_path / "definition", tmp_path / "weights")
    net = caffe.load((layer("Data", "", ">x") + conv("x>a")).encode(), tmp_path / "weights")
    with fails("INVALID_ARGUMENT", "load it with input shapes"):
        net.with_weights(safetensors.numpy.save({"a.1": np.ones(4, "f")}))


def test_weights_go_back_in_part_or_not_at_all(caffe):
    net = made(caffe, TRUNK + HEADS["product"])
    before = blobs_of(net)

    def replaced(**arrays):
        named = {name.replace("_", "."): np.ones(shape, "f") for name, shape in arrays.items()}
        return net.with_weights(safetensors.numpy.save(named))

    partly = replaced(a_1=4)
    assert partly.notes[0].startswith("4 layers are not in the file")
    np.testing.assert_equal(blobs_of(partly), {**before, "a.1": np.ones(4)})
    for arrays, cause in [
        ({"fc_weight": 3}, "1 of their 1 are unknown .'fc.weight'"),
        ({}, "not this net's"),
        ({"a_0": (4, 2, 9, 1)}, r"a.0 has shape \[4, 2, 9, 1\]"),
        ({"scores_0": (2, 168)}, "lack 'scores.1'"),
        ({"a_0": (5, 2, 3, 3), "a_1": 5}, "do not fit the net"),
        ({"a/bn_0": 4}, "half of 'a/bn'"),
    ]:
        with fails("INVALID_CHECKPOINT", cause):
            replaced(**arrays)
    with fails("INVALID_CHECKPOINT", "not a whole safetensors file"):
        net.with_weights(b"nonsense, and more of it")
    np.testing.assert_equal(blobs_of(net), before)
