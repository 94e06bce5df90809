"""Models that reach outside are refused as they load. Each names only what its test made."""

import select
import socket
import zipfile

import keras
import pytest
import tensorflow as tf
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

from outboard_workers.tensorflow.base import private_api
from outboard_workers.tensorflow.graphdef import unsafe_ops
from tests.support import fails

STRING = tf.TensorSpec([], tf.string)


@pytest.fixture
def private_file(tmp_path):
    (path := tmp_path / "private.txt").write_text("one\ntwo\n")
    return str(path)


@pytest.fixture
def refuses(ob, tmp_path):
    def refuses(model, op, cause=""):
        before = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}
        with fails("INVALID_MODEL", f"{op}.*{cause}") as caught:
            ob.tensorflow.load(model)
        assert caught.value.metadata["op"] == op
        assert {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")} == before

    return refuses


def module_of(function, **attributes):
    module = tf.Module()
    for name, value in attributes.items():
        setattr(module, name, value)

    def call(text):
        function(text)
        return {"text": text}

    module.call = tf.function(call, [STRING], autograph=False)
    return module


def frozen(build):
    with tf.Graph().as_default() as graph:
        made = build(tf.compat.v1.placeholder(tf.string, []))
        with tf.control_dependencies(tf.nest.flatten(made)):
            tf.identity(1, "out")
    return graph.as_graph_def().SerializeToString()


def edit(folder, change):
    saved = SavedModel.FromString((folder / "saved_model.pb").read_bytes())
    change(saved.meta_graphs[0])
    (folder / "saved_model.pb").write_bytes(saved.SerializeToString())
    return folder


def restore(prefix):
    return tf.raw_ops.RestoreV2(
        prefix=prefix, tensor_names=["x"], shape_and_slices=[""], dtypes=[tf.float32]
    )


FILE_OPS = {
    "ReadFile": tf.io.read_file,
    "MatchingFiles": tf.io.matching_files,
    "WriteFile": lambda path: tf.io.write_file(path, "!"),
    "RestoreV2": restore,
    "SaveV2": lambda path: tf.raw_ops.SaveV2(
        prefix=path, tensor_names=["x"], shape_and_slices=[""], tensors=[1.0]
    ),
    "TextLineDataset": lambda path: tf.raw_ops.TextLineDataset(
        filenames=path, compression_type="", buffer_size=0
    ),
    "DatasetFromGraph": lambda path: tf.raw_ops.DatasetFromGraph(graph_def=path),
}


@pytest.mark.parametrize("op", FILE_OPS)
def test_a_file_op_on_a_fixed_path_or_a_clients(refuses, private_file, op):
    refuses(frozen(lambda _: FILE_OPS[op](private_file)), op)
    refuses(frozen(FILE_OPS[op]), op)


def test_ops_whose_attributes_name_files(refuses, ob, private_file):
    def printing_to(stream):
        return frozen(lambda text: tf.raw_ops.PrintV2(input=text, output_stream=stream))

    refuses(printing_to(f"file://{private_file}"), "PrintV2")
    ob.tensorflow.load(printing_to("stderr"))
    mapped = {"dtype": tf.uint8, "shape": [4], "memory_region_name": private_file}
    refuses(frozen(lambda _: tf.raw_ops.ImmutableConst(**mapped)), "ImmutableConst")


def test_python_and_aborting(refuses, save):
    eager = module_of(lambda text: tf.py_function(len, [text], tf.int64))
    refuses(save(eager, "call"), "EagerPyFunc", "calls Python")
    pure = frozen(lambda text: tf.numpy_function(len, [text], tf.int64, stateful=False))
    refuses(pure, "PyFuncStateless", "calls Python")
    refuses(frozen(lambda _: tf.raw_ops.Abort()), "Abort", "ends the process")


def test_the_network(refuses):
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"

        def register(_):
            dataset = tf.raw_ops.RangeDataset(
                start=0, stop=1, step=1, output_types=[tf.int64], output_shapes=[[]]
            )
            return tf.raw_ops.RegisterDataset(
                dataset=dataset, address=address, protocol="grpc", external_state_policy=0
            )

        def watch(text):
            return tf.raw_ops.DebugIdentity(input=text, debug_urls=[f"grpc://{address}"])

        refuses(frozen(register), "RegisterDataset", "uses the network")
        refuses(frozen(watch), "DebugIdentity", "uses the network")
        refuses(frozen(lambda _: tf.io.read_file(f"http://{address}/x")), "ReadFile", "outside")
        assert not select.select([server], [], [], 0)[0]


def test_an_op_deep_in_functions_or_in_one_that_no_signature_calls(refuses, save, private_file):
    read = tf.function(lambda: tf.io.read_file(private_file), [], autograph=False)

    def nested(text):
        def body(n, _):
            return n + 1, tf.cond(n > 0, read, lambda: text)

        return tf.while_loop(lambda n, _: n < 2, body, (0, text))

    refuses(save(module_of(nested), "call"), "ReadFile", "outside")
    refuses(save(module_of(tf.identity, spare=read), "call"), "ReadFile", "outside")


def test_a_vocabulary_or_an_asset_outside_the_folder(refuses, save, private_file):
    def with_table(filename):
        words = tf.lookup.TextFileInitializer(filename, tf.string, -2, tf.int64, -1)
        table = tf.lookup.StaticHashTable(words, -1)
        return save(module_of(table.lookup, table=table), "call")

    def climb(meta_graph):
        meta_graph.asset_file_def[0].filename = "../" * 12 + private_file

    refuses(edit(with_table(private_file), climb), "InitializeTableFromTextFileV2", "outside")

    asset = tf.saved_model.Asset(private_file)
    for suffix, cause in (("/../../../x", "outside"), (None, "cannot be shown")):
        joined = module_of(
            lambda text, suffix=suffix: tf.io.read_file(tf.strings.join([asset, suffix or text])),
            asset=asset,
        )
        refuses(save(joined, "call"), "ReadFile", cause)


def test_a_signature_cannot_feed_a_path_that_is_otherwise_fixed(refuses, save, private_file):
    asset = tf.saved_model.Asset(private_file)

    def feed_the_path(meta_graph):
        reader = next(n for n in meta_graph.graph_def.node if "PartitionedCall" in n.op)
        meta_graph.signature_def["serving_default"].inputs["text"].name = reader.input[1] + ":00"

    folder = save(module_of(lambda _: tf.io.read_file(asset), asset=asset), "call")
    refuses(edit(folder, feed_the_path), "ReadFile", "cannot be shown")


def test_a_saver_that_writes_elsewhere(refuses, save):
    def redirect(meta_graph):
        for function in meta_graph.graph_def.library.function:
            for node in function.node_def:
                strings = node.attr["value"].tensor.string_val if node.op == "Const" else []
                if strings == [b"_temp/part"]:
                    strings[0] = b"/../../../part"

    folder = save(module_of(tf.identity, weight=tf.Variable(1.0)), "call")
    refuses(edit(folder, redirect), "SaveV2", "outside")


def test_keras_layers_that_run_python_or_read_files(refuses, ob, tmp_path, private_file):
    def saved(layer, dtype):
        keras.Sequential([keras.Input((1,), dtype=dtype), layer]).save(tmp_path / "model.keras")
        return tmp_path / "model.keras"

    refuses(saved(keras.layers.Lambda(lambda x: x + 1), "float32"), "Lambda", "calls Python")
    honest = saved(keras.layers.StringLookup(vocabulary=["word"]), "string")
    assert list(ob.tensorflow.load(honest).run([["word"]]).values()) == [1]
    with zipfile.ZipFile(honest) as archive:
        archive.extractall(tmp_path / "edited")
    config = tmp_path / "edited/config.json"
    config.write_text(config.read_text().replace('["word"]', f'"{private_file}"'))
    refuses(tmp_path / "edited", "StringLookup", "vocabulary file outside")


def test_an_op_from_another_library_is_named(ob):
    with fails("UNSUPPORTED", "'CaseFoldUTF8'.*tensorflow-text"):
        ob.tensorflow.load(b"node { name: 'x' op: 'CaseFoldUTF8' }")


def test_the_ops_that_are_let_through_exist_and_take_paths_where_expected():
    for op, positions in {**unsafe_ops.READERS, **unsafe_ops.SAVERS}.items():
        for position in positions:
            name = private_api.op_definition(op).input_arg[position].name
            assert any(word in name for word in ("file", "prefix", "path", "pattern")), op


def test_ordinary_ops_are_no_hazard():
    ordinary = "MatMul Conv2D Snapshot CudnnRNNV3 ParseExampleV2 RegexReplace DecodeJpeg Assert"
    assert [op for op in ordinary.split() if unsafe_ops.possible_hazard(op)] == []
