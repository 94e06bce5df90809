"""Valid requests for each worker's methods, and the objects that they need.

A method that is left out gets a guessed request. Write one here if that guess is refused.
"""

import hashlib
import math
import zlib

import numpy as np
import safetensors.numpy
from google.protobuf.any_pb2 import Any

from outboard.pytorch.v1.optimizers_pb2 import OptimizerOptions
from outboard.v1.tensor_pb2 import Tensor
from outboard.wire import tensors
from outboard.wire.datatypes import datatype_code
from tests.hostile.rpcs import jobs
from tests.hostile.rpcs.scene import SPARE_LEASE

PUBLISHED = "net"
COMMIT = "c" * 40


def tensor(array, name=""):
    array = np.asarray(array)
    dtype, data = tensors.dtype_code(array.dtype), bytes(tensors.encode(array))
    return Tensor(name=name, dtype=dtype, shape=array.shape, data=data)


def floats(*shape, name=""):
    return tensor(np.linspace(0.1, 0.9, math.prod(shape), dtype=np.float32).reshape(shape), name)


def step(request):
    packed = Any()
    packed.Pack(request)
    return packed


def everything(scene, stage):
    files = {name: {"content": content} for name, content in stage.files.items()}
    model = _WORKERS[stage.worker](scene, files)
    core(scene, stage)
    _serving(scene, stage, model)
    if "CreateDataSet" in scene.methods:
        _data_sets(scene)
    scene.guess_the_rest()


def _data_sets(scene):
    table = b"a;b;c;y\n1,5;x;?;p\n2;y;0;q\n"
    options = {"label": "y", "ignore": ["c"], "categories": ["b"], "decimal": ",", "missing": ["-"]}
    create = scene.add("CreateDataSet", file={"content": table}, options=options, source="s")
    stored = scene.play(create).data_set.id
    uploaded = {"handle": _upload(scene, table, data_set=True)}
    scene.add("CreateDataSet", file=uploaded, options={"text": "b", "label": "y"})
    scene.add("FindDataSet", sha256=hashlib.sha256(table).hexdigest(), options=options)
    scene.add("GetDataSet", id=stored, prelude=create)
    scene.add("DeleteDataSet", id=stored, prelude=create)


def _resident(scene, value):
    return Tensor(handle=scene.do("CreateTensor", copy_of=value).tensor.handle)


def _upload(scene, content, **header):
    parts = {"header": {"size": len(content), **header}}, {"chunk": content}
    return scene.play(scene.add_stream("Upload", *parts, {"crc32": zlib.crc32(content)})).handle


def core(scene, stage):
    scene.add("OpenLease", ttl={"seconds": 5}, max_bytes="1M", max_physical_bytes="1G")
    scene.add("CloseLease", alone=True)
    scene.add("EndLease", label=SPARE_LEASE)
    grid, words = floats(2, 3), tensor(np.array([b"a", b"\0b"], object))
    for value in (grid, words):
        held = _resident(scene, value)
        scene.add("ReadTensor", tensor=held)
        scene.do("ViewTensor", tensor=held.handle, position=1, limit=2, shape={"dims": [-1, 1]})
        scene.add("FillTensor", tensor=held.handle)
        scene.add("CopyTensor", destination=held.handle, source=value)
        scene.add("CompareTensors", left=held, right=value)
        scene.add("Download", handle=held.handle)
        _upload(scene, value.data, tensor={"dtype": value.dtype, "shape": value.shape})
    zeros = scene.do("CreateTensor", zeros={"dtype": "DATA_TYPE_INT32", "shape": [2, 2]}).tensor
    scene.add("FillTensor", tensor=zeros.handle, value={"numbers": [7]})
    scene.add("Download", handle=_upload(scene, b"a file"))
    scene.do("AttachMemory", key=stage.upload_memory.name)
    scene.add_stream("CopyAttached", {"tensor": zeros.handle, "size": 8, "position": 8})
    scene.add("Retain", handle=zeros.handle)
    scene.do("Release", handles=[_resident(scene, grid).handle])
    scene.add("Deallocate", handle=_resident(scene, grid).handle)
    first = {"handle": {"from_step": {"step": 0}}}
    steps = scene.request("CreateTensor", copy_of=grid), scene.request("ReadTensor", tensor=first)
    scene.add("RunBatch", steps=[step(each.requests[0]) for each in steps])


def _serving(scene, stage, model):
    scene.do("RepositoryModelLoad", model_name=PUBLISHED)
    described = scene.do("ModelMetadata", name=PUBLISHED)
    for rpc in ("ModelReady", "ModelConfig", "ModelStatistics"):
        scene.add(rpc, name=PUBLISHED, version="1")
    files = {f"file:1/{name}": {"bytes_param": data} for name, data in stage.published.items()}
    config = {"config": {"string_param": '{"instance_group": [{"count": 1}]}'}}
    load = scene.add("RepositoryModelLoad", model_name="sent", parameters=files | config)
    scene.add("RepositoryModelUnload", model_name="sent", prelude=load)

    port, output = described.inputs[0], described.outputs[0].name
    value = floats(*map(abs, port.shape))
    assert value.dtype == datatype_code(port.datatype)
    publish = scene.add("Publish", model=model, name="copy", author="a", source="s")
    contents = {f"net/{name}": {"content": data} for name, data in stage.published.items()}
    scene.add("Publish", files=contents, name="copy")
    scene.add("RollBackModel", name=PUBLISHED, version=1, request_id="once")
    scene.add("RemoveModel", name="copy", prelude=publish)
    scene.add("ListModels", name=PUBLISHED)
    if "FetchModel" in scene.methods:
        scene.add("FetchModel", name=f"hf:acme/net@{COMMIT}")
    shapes = {"shape": value.shape, "warm_up_shape": value.shape, "dtype": "float32"}
    scene.add("Publish", model=model, name="copy", settings={"inputs": {port.name: shapes}})

    region = {"name": "region", "key": stage.region.name, "byte_size": 1 << 16}
    clear = scene.request("SystemSharedMemoryUnregister")
    scene.play(clear)
    register = scene.add("SystemSharedMemoryRegister", **region, prelude=clear)
    scene.play(register)
    scene.add("SystemSharedMemoryStatus", name="region", prelude=register)
    scene.add("SystemSharedMemoryUnregister", name="region", prelude=register)

    def in_region(offset, size):
        return {
            "shared_memory_region": {"string_param": "region"},
            "shared_memory_offset": {"int64_param": offset},
            "shared_memory_byte_size": {"int64_param": size},
        }

    given = {"name": port.name, "datatype": port.datatype, "shape": value.shape}
    typed = {"fp32_contents": np.frombuffer(value.data, np.float32)}
    requests = [
        {"inputs": [given], "raw_input_contents": [value.data], "id": "7"},
        {"inputs": [{**given, "contents": typed}], "outputs": [{"name": output}]},
        {
            "inputs": [{**given, "parameters": in_region(0, len(value.data))}],
            "outputs": [{"name": output, "parameters": in_region(1 << 15, 1 << 10)}],
        },
    ]
    for request in requests:
        scene.add("ModelInfer", model_name=PUBLISHED, **request, prelude=register)
    scene.add_stream("ModelStreamInfer", *({"model_name": PUBLISHED, **r} for r in requests[:2]))


def _pytorch(scene, files):
    x, classes = floats(2, 4), tensor([0, 2])
    loaded = scene.do("LoadModel", file=files["model.pt2"], options={"device": "cpu"}).info.model
    layers = [
        {"linear": {"out_features": 5}},
        {"batch_norm": {}},
        {"activation": {"name": "relu"}},
        {"dropout": {"p": 0.1}},
        {"linear": {"out_features": 3}},
    ]
    model = scene.do("BuildModel", input_shape=[4], layers=layers).info.model
    layers = [
        {"conv": {"out_channels": 2, "kernel_size": 3}},
        {"max_pool": {"kernel_size": 2}},
        {"avg_pool": {"kernel_size": 1}},
        {"global_avg_pool": {}},
        {"flatten": {}},
    ]
    scene.add("BuildModel", input_shape=[1, 6, 6], layers=layers, options={"frozen": ["0.bias"]})
    scene.add("BuildModel", layers=[{"embedding": {"num_embeddings": 5, "embedding_dim": 3}}])
    for each in (model, loaded):
        scene.add("RunModel", model=each, inputs=[x])
        scene.add("GetStateDict", model=each)
    scene.add("SaveModel", model=loaded, format="bundle")
    scene.add("RunModel", model=model, inputs=[_resident(scene, x)], keep_outputs=True)
    scene.add("SetModelMode", model=model, mode="MODEL_MODE_TRAIN")
    scene.add("FreezeParameters", model=model, patterns=["0.*"], unfreeze=True)
    scene.add("ImportWeights", model=model, file=scene.do("ExportWeights", model=model).file)
    scene.add("ImportWeights", model=model, tensors=[floats(5, name="0.bias")], partial=True)
    scene.add("Seed", seed=1)
    verify, head = {"samples": [{"inputs": [x]}]}, {"logits": True, "classes": 3}
    scene.add("LoadModel", file=files["model.onnx"], verify=verify, onnx=head)
    scene.add("ExportToOnnx", model=loaded, verify=verify)
    _training(scene, model, x, classes)
    _autograd(scene, model, x, classes)
    jobs.script(scene, loaded, files)

    pop = scene.request("PopMode")
    push = scene.add("PushMode", kind="MODE_KIND_TRACE", max_ops=100, prelude=pop)
    trace = scene.play(push).mode.handle
    assert scene.ask("RunModel", model=model, inputs=[x])
    assert scene.ask("PopMode", expected=trace)
    scene.add("PopMode", prelude=push)
    scene.play(push)
    scene.play(scene.add("StashModes", all=True, prelude=push))
    scene.add("GetModeReport", mode=trace)
    scene.add("ExportTrace", mode=trace)
    return loaded


def _training(scene, model, x, classes):
    for kind in OptimizerOptions.DESCRIPTOR.fields_by_name:
        scene.add("CreateOptimizer", model=model, options={kind: {"lr": 0.01}}, only=["0.weight"])
    sgd, stepped = {"sgd": {"lr": 0.01, "momentum": 0.9}}, {"step": {"step_size": 2}}
    for scheduler in (
        {"multi_step": {"milestones": [1, 2]}},
        {"exponential": {"gamma": 0.9}},
        {"cosine_annealing": {"t_max": 2}},
        {"warm_restarts": {"t_0": 2}},
        {"polynomial": {}},
        {"inverse": {"gamma": 0.1, "power": 0.75}},
        {"sigmoid": {"gamma": 0.1, "midpoint": 2}},
        {"one_cycle": {"max_lr": 0.1, "total_steps": 4}},
        {"cyclic": {"base_lr": 0.01, "max_lr": 0.1, "mode": "exp_range"}},
        {"on_plateau": {"mode": "min"}},
        {"sequential": {"schedulers": [{"linear": {}}, {"constant": {}}], "milestones": [1]}},
    ):
        scene.add("CreateOptimizer", model=model, options=sgd, recipe={"scheduler": scheduler})
    optimizer = scene.do(
        "CreateOptimizer",
        model=model,
        options={"adam": {"betas": {"first": 0.8}}},
        groups=[{"patterns": ["*.bias"], "options": {"adam": {"lr": 0.1}}}],
        recipe={"scheduler": stepped, "clip_norm": 1},
    ).optimizer
    arrays = {"arrays": [floats(2, 4, name="x"), floats(2, 3, name="y")], "target_name": "y"}
    data_sets = [(arrays, {"name": "auto"})]
    for stream, loss, target in (
        (1, {"name": "cross_entropy"}, classes),
        (2, {"name": "binary_cross_entropy_with_logits"}, floats(2, 3)),
    ):
        data = {"inputs": [x], "target": target}
        batch = {"optimizer": optimizer, **data, "loss": loss}
        scene.do("TrainStep", **batch)
        steps = ({"step": batch, "stream_id": stream, "index": n} for n in (0, 1))
        scene.add_stream("TrainStream", *steps)
        data_sets.append((data, loss))
    for data, loss in data_sets:
        fit = {"optimizer": optimizer, "data": data, "validation": data, "loss": loss, "epochs": 2}
        scene.add("Fit", **fit)
        scene.add("StartFit", fit=fit)
        scene.add("Evaluate", model=model, data=data, loss=loss, batch_size=2)
    scene.add("ContinueFit", fit=scene.do("StartFit", fit=fit).fit)
    scene.add("AssignOptions", optimizer=optimizer, group=1, options={"adam": {"lr": 0.01}})
    scene.add("SetLearningRate", optimizer=optimizer, lr=0.01, group=0)
    scene.add("Step", optimizer=optimizer, gradients=[floats(5, name="0.bias")])
    scene.add("StepScheduler", optimizer=optimizer, metric=1)
    checkpoint = scene.do("SaveCheckpoint", optimizer=optimizer).file
    scene.add("LoadCheckpoint", optimizer=optimizer, file=checkpoint)
    for rpc in ("GetOptimizerState", "ZeroGrad"):
        scene.add(rpc, optimizer=optimizer)


def _autograd(scene, model, x, classes):
    leaf = Tensor(handle=scene.do("PlaceTensor", tensor=x, requires_grad=True).tensor.handle)
    scene.add("PlaceTensor", tensor=leaf, device="cpu")
    optimizer = scene.do("CreateOptimizer", tensors=[leaf], options={"sgd": {}}).optimizer
    scene.add("Step", optimizer=optimizer, gradients=[x])
    scene.add("Forward", model=model, inputs=[leaf])
    for target, loss in (
        (classes, {"name": "cross_entropy", "weight": floats(4), "label_smoothing": 0.1}),
        (classes, {"name": "multi_margin", "reduction": "sum"}),
        (x, {"name": "binary_cross_entropy_with_logits", "pos_weight": floats(4)}),
        (x, {"name": "huber", "delta": 0.5, "reduction": "none"}),
    ):
        scene.add("ComputeLoss", prediction=leaf, target=target, loss=loss)
    total = scene.do("CallOp", name="sum", args=[{"tensor": leaf}]).results[0].tensor.handle
    scene.do("Backward", tensors=[total], retain_graph=True)
    scene.add("Backward", tensors=[total], gradients=[floats()], retain_graph=True)
    for owner in (leaf.handle, model):
        scene.add("GetGradients", owner=owner)
    pair, sizes = [{"tensor": leaf}, {"tensor": x}], [{"integer": 2}, {"integer": 4}]
    scene.add("CallOp", name="aten::add.Tensor", args=pair, kwargs={"alpha": {"real": 2}})
    scene.add("CallOp", name="cat", args=[{"list": {"values": pair}}])
    scene.add("CallOp", name="expand", args=[{"tensor": floats(4)}, {"list": {"values": sizes}}])
    kind = {"dtype": {"text": "int8"}, "device": {"text": "cpu"}}
    scene.add("CallOp", name="zeros", args=[{"list": {"values": sizes}}], kwargs=kind)
    scene.do("CallOp", name="to_sparse", args=[{"tensor": x}])
    scene.add("ListOps", pattern="add*")


def _tensorflow(scene, files):
    x, second = floats(2, 4, name="x"), "CPU:1"
    scene.play(scene.add("ConfigureDevices", cpus=2, intra_op_threads=1, alone=True))
    scene.add("ConfigureDevices", cpu_memory_limit="64M", hide_gpus=True, alone=True)
    model = scene.do("LoadModel", file=files["model.zip"], tags=["serve"]).model
    scene.add("LoadModel", file=files["frozen.pb"], inputs=["x"], outputs=["y"], device=second)
    stream = scene.do("CreateStream", capacity=1000).stream
    scene.add("CreateStream", device=second)
    placed = Tensor(handle=scene.do("PlaceTensor", tensor=x, device=second).tensor.handle)
    scene.add("PlaceTensor", tensor=placed, to_host=True, stream=stream)
    scene.add("DescribeTensor", tensor=placed.handle, timeout={"nanos": 1000})
    scene.add("RunModel", model=model, inputs=[x], signature="serving_default")
    scene.add("RunModel", model=model, inputs=[placed], keep_outputs=True)
    scene.add("RunModel", model=model, inputs=[x], stream=stream)
    (variable,) = scene.do("ReadVariables", model=model).values
    scene.add("ReadVariables", model=model, names=[variable.name])
    scene.add("AssignVariables", model=model, values=[variable])
    scene.add("ReportPlacement", model=model, inputs=[x])
    fixed = [{"name": "x", "shape": x.shape}]
    verify = {"samples": [{"inputs": [x]}]}
    scene.add("ConvertToTfLite", model=model, verify=verify, input_shapes=fixed)
    scene.add("LoadModel", file=files["model.onnx"], verify=verify, input_shapes=fixed)

    plain = floats(2, 4)
    scene.do("CallOp", name="AddN", inputs=[plain, plain], stream=stream)
    scene.add("CallOp", name="MatMul", inputs=[placed, plain], attributes={"transpose_b": True})
    scene.add("CallOp", name="Cast", inputs=[plain], attributes={"DstT": "int32"}, device=second)
    scene.add("CallOp", name="Split", inputs=[{"numbers": [0]}, plain], attributes={"num_split": 2})
    scene.add("CallOp", name="Fill", inputs=[tensor(np.int32([2, 3])), floats()])
    scene.add("ListOps", pattern="Add*")
    start, end = (scene.do("RecordEvent", stream=stream, label=n).event for n in ("start", "end"))
    scene.do("WaitEvent", event=end, timeout={"seconds": 60})
    scene.add("EnqueueWait", stream=stream, event=start)
    scene.add("MeasureEvents", start=start, end=end)
    scene.add("WatchEvents", after=1, timeout={"nanos": 1000})
    return model


def _tflite(scene, files):
    first = scene.do("LoadModel", file=files["model.tflite"], options={"threads": 1}).model
    scene.add("RunModel", model=first, inputs=[floats(1, 1)], keep_outputs=True)
    scene.add("QuantizeModel", model=first, verify={"samples": [{"inputs": [floats(1, 1)]}]})
    for name in sorted(files.keys() - {"model.tflite"}):
        loaded = scene.do("LoadModel", file=files[name], options={"keep_intermediates": True})
        ports = (loaded.signatures or loaded.subgraphs)[0]
        inputs = [
            tensor(
                np.ones([abs(n) for n in each.shape], tensors.numpy_dtype(each.dtype)), each.name
            )
            for each in ports.inputs
        ]
        signature = ports.name if loaded.signatures else ""
        model = loaded.model
        scene.do("RunModel", model=model, inputs=inputs, signature=signature, resize=True)
        scene.add("InspectModel", model=model)
        scene.add("Split", model=model, segments=1)
    scene.add("ReadModelTensor", model=model, tensor=1)

    nodes = [{"op": "ADD", "inputs": [n], "outputs": [n + 1]} for n in range(3)]
    graph = {"nodes": nodes, "outputs": [3], "control_edges": {"edges": [{"after": 2}]}}
    rules = {"ops": [{"op": "FULLY_CONNECTED", "dtypes": ["float32"], "constant_inputs": [1]}]}
    for question in (
        {"model": first, "support": {"delegate": "xnnpack"}},
        {"model": model, "support": {"ops": ["RESHAPE"]}, "max_partitions": 1},
        {"file": files["model.tflite"], "support": {"rules": rules}},
        {"model": first, "support": {"rules_file": {"content": b'[[ops]]\nop = "ADD"'}}},
        {"graph": graph, "support": {"nodes": [0, 2]}, "mode": "PARTITION_MODE_FEWEST"},
    ):
        scene.add("Partition", question=question)
        scene.add("Explain", question=question, html=True, seconds={0: 0.5})
    scene.add(
        "Optimize", file=files["model.tflite"], verify={"samples": [{"inputs": [floats(1, 1)]}]}
    )
    for name in sorted(files.keys() - {"model.tflite"}):
        scene.add("Optimize", file=files[name], rules=rules)
    split = scene.do("Split", model=first, plan={"support": {"nodes": [1]}})
    cut = str(split.manifest.pieces[0].outputs[0])
    scene.add("Split", model=first, cuts={"tensors": [cut]})
    scene.add("RunModel", model=split.pieces, inputs=[floats(1, 1)])
    scene.add("TimePieces", pieces=split.pieces, inputs=[floats(1, 1)], runs=2)
    scene.add("ImportPieces", archive=scene.do("ExportPieces", pieces=split.pieces).archive)
    return first


def _caffe(scene, files):
    text, x = {"definition": files["deploy.prototxt"]}, floats(1, 3, 32, 32, name="data")
    trained = {**text, "weights": files["weights.caffemodel"]}
    net = scene.do("LoadNet", source=trained, threads=1).handle
    bare = scene.do("LoadNet", source={**text, "state": {"phase": "TRAIN"}}).handle
    for rpc in ("LoadNet", "InspectNet", "CheckNet"):
        scene.add(rpc, source={**trained, "input_shapes": {"data": {"dims": x.shape}}})
    scene.add("RunNet", net=net, inputs=[x], outputs=["prob", "conv1"])
    params = scene.do("GetParams", net=net, layer="bn1").params
    for each in (net, bare):
        scene.add("SetParams", net=each, layers=[{"layer": "bn1", "params": params}])
    weights = safetensors.numpy.save({"scores.1": np.ones(10, np.float32)})
    scene.add("ReplaceWeights", net=net, weights={"content": weights})
    solver = {"content": b'base_lr: 0.1 lr_policy: "step" stepsize: 2 gamma: 0.5 max_iter: 4'}
    scene.add("TranslateSolver", solver=solver, net={"source": text})
    scene.add("ExportOnnx", net=net, outputs=["scores"])
    scene.add("ExportNet", net=net, format="FORMAT_JSON", weights=True)
    scene.add("DiffNets", first={"handle": net}, second={"source": text})
    scene.add("DiffNets", first={"source": trained}, second={"handle": bare})

    path = "batch_norm_param.eps"
    values = {"mask": {"paths": [path]}, "values": {"text": "batch_norm_param { eps: 1 }"}}
    whole = {"type": "NetParameter", "file": files["deploy.prototxt"]}
    for edit in (
        {"assign": {"path": path, "value": "0.5"}, "layer_types": ["BatchNorm"]},
        {"assign": {"path": "convolution_param.group", "value": "1"}, "layers": ["conv1"]},
        {"set": values, "layers": ["bn1"]},
        {"clear": {"paths": ["name"]}},
        {"merge_from": {"json": '{"name": "other"}'}},
        {"upgrade": True},
    ):
        scene.add("EditNet", net=net, edits=[edit])
        scene.add("EditMessage", message=whole, edits=[edit], format="FORMAT_BINARY")
    small = {"type": "BatchNormParameter", "text": "eps: 0.5"}
    scene.add("ReadMessage", message=whole, path="layer.0.convolution_param")
    scene.add("ReadMessage", message={"type": "BatchNormParameter", "binary": b"\x08\x01"})
    scene.add("SwapMessages", first=small, second={"json": "{}"}, mask={"paths": ["eps"]})
    scene.add("DescribeMessage", type="BatchNormParameter")
    scene.add("DecodeBlobs", message=scene.do("EncodeBlob", blob=floats(1, 2, 2, 2)).message)
    return net


_WORKERS = {"pytorch": _pytorch, "tensorflow": _tensorflow, "tflite": _tflite, "caffe": _caffe}
