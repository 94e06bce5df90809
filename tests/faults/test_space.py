"""A full disk or full shared memory is a clear error, and never a half-written file."""

import gc
import os
import shutil
import subprocess
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import outboard
from outboard import wire
from outboard.inference.v1 import inference_pb2
from outboard.pytorch import SGD, layers
from tests.faults import traffic
from tests.faults.disks import Disks, filled, rooms
from tests.faults.sites import Sites
from tests.faults.traffic import INPUTS, LARGE, assert_same, load_model
from tests.support import COMMAND, SOAK, Raw, refused

SHARED_MEMORY = Path(wire.SHARED_MEMORY_FOLDER)


@pytest.fixture(scope="module")
def disks(tmp_path_factory):
    with Disks(tmp_path_factory.mktemp("small")) as disks:
        yield disks


@pytest.fixture(scope="module")
def cramped(disks, files):
    """The four workers, with their temporary folders on the small disk."""
    with (sites := Sites(files, disks.folder, disks=disks)).stack:
        yield sites


def outputs_of(worker, name, files):
    """Each way to have a worker write a file, as a function of the path."""
    model = load_model(worker, name, files)
    match name:
        case "pytorch":
            large = worker.build(1024, [layers.Linear(out_features=1024)])
            optimizer = worker.optimizer(model, SGD())
            return {"weights": large.save_weights, "checkpoint": optimizer.save_checkpoint}
        case "tensorflow":
            return {
                "folder": model.save,
                "model.zip": model.save,
                "model.tflite": lambda path: model.to_tflite(path, samples=[INPUTS[name]]),
            }
        case "tflite":
            plan = model.partition(nodes=[0])
            return {"pieces": plan.split().save, "plan.html": plan.save_html}
    return {
        "net.onnx": model.to_onnx,
        "net.svg": model.draw,
        "net.caffemodel": lambda path: model.save(path.with_suffix(".prototxt"), path),
    }


def sizes(path):
    """Of a file, or of those in a folder. Their content may hold a time or a random name."""
    found = [each for each in (path, *path.rglob("*")) if each.is_file()]
    return {str(each.relative_to(path)): each.stat().st_size for each in found}


def with_ever_more_room(folder, attempt, after_failure):
    """The result of the first attempt that succeeds. All before it must be refused clearly."""
    for room in rooms():
        try:
            with filled(folder, room):
                result = attempt()
        except outboard.OutboardError as error:
            assert error.reason == "OUT_OF_SPACE", f"with {room} bytes free: {error!r}"  # noqa: PT017
            after_failure()
        else:
            assert room, "it needed no room, so this shows nothing"
            return result
    return pytest.fail("it failed on an empty disk too")


@pytest.mark.parametrize("name", wire.WORKERS)
def test_a_workers_full_disk_fails_the_call_and_leaves_no_trace(cramped, disks, name, tmp_path):
    site, disk = cramped[name], disks.seen(disks.folder)
    with site.served.connect() as ob:
        worker = getattr(ob, name)
        model = load_model(worker, name, site.files)

        def try_out(attempt):
            gc.collect()  # Or an object of an earlier attempt may be released during this one.
            before = worker.memory().live_handles, set(site.temporary.rglob("*"))

            def unchanged():
                assert worker.memory().live_handles == before[0]
                assert set(site.temporary.rglob("*")) <= before[1]

            return with_ever_more_room(disk, attempt, unchanged)

        for output, write in outputs_of(worker, name, site.files).items():
            write(whole := tmp_path / f"whole-{output}")
            try_out(partial(write, tmp_path / output))
            assert sizes(tmp_path / output) == pytest.approx(sizes(whole), abs=64)
        if name == "pytorch":
            large = worker.build(1024, [layers.Linear(out_features=1024)])
            try_out(lambda: large.load_weights(tmp_path / "weights"))
        else:
            loaded = try_out(lambda: load_model(worker, name, site.files))
            assert_same(loaded.run(INPUTS[name]), site.expected)
        published = try_out(lambda: model.publish("another"))
        assert_same(published.run(INPUTS[name]), site.expected)
        published.remove()


def write_outputs(name, address, files, folder):
    """In the namespace, with the worker outside it."""
    tempfile.tempdir = folder
    with outboard.connect(**{name: address}) as ob:
        worker = getattr(ob, name)
        for output, write in outputs_of(worker, name, Path(files)).items():
            place = Path(tempfile.mkdtemp(dir=folder), output)
            write(whole := place.with_name(f"whole-{output}"))
            if whole.is_file():
                place.write_text("older")
            before, handles = sizes(place.parent), worker.memory().live_handles

            def unchanged():
                assert sizes(place.parent) == before  # noqa: B023
                assert worker.memory().live_handles == handles  # noqa: B023

            with_ever_more_room(folder, partial(write, place), unchanged)
            assert sizes(place) == pytest.approx(sizes(whole), abs=64)
            shutil.rmtree(place.parent)


@pytest.mark.parametrize("name", wire.WORKERS)
def test_a_clients_full_disk_leaves_the_older_file_as_it_was(sites, disks, name, files):
    disks.run(write_outputs, name, sites[name].address, files, disks.folder)


def export(folder):
    import torch

    path, tempfile.tempdir = Path(folder, "bundle"), folder
    attempt = partial(outboard.pytorch.export, torch.nn.Linear(2, 2), torch.ones(2, 2), path)
    with_ever_more_room(folder, attempt, lambda: path.exists() and pytest.fail("it was left"))
    path.unlink()


@pytest.mark.skipif(not SOAK, reason="it imports PyTorch; left to make soak")
def test_an_export_to_a_full_disk_does_not_abort_the_application(disks):
    disks.run(export, disks.folder)


def test_the_command_line_says_that_the_disk_is_full(sites, disks, files, tmp_path):
    np.save(tmp_path / "x.npy", np.ones((1, 256, 256, 1), np.float32))
    folder = disks.seen(disks.folder) / "outputs"
    folder.mkdir()
    (folder / "out.npz").write_text("older")
    output = disks.folder / "outputs/out.npz"
    command = [*disks.prefix, *COMMAND, "run", files / "edges.tflite", tmp_path / "x.npy"]
    environment = {**os.environ, "OUTBOARD_TFLITE": sites["tflite"].address}
    with filled(folder, room=64 << 10):
        done = subprocess.run(
            [*command, "-o", output], env=environment, capture_output=True, text=True
        )
    expected = f"error: cannot write {output}: No space left on device (OUT_OF_SPACE)\n"
    assert (done.returncode, done.stderr) == (1, expected)
    assert sizes(folder) == {"out.npz": len("older")}


def upload_with_little_shared_memory(address):
    for room in (0, 1 << 20):
        with filled(SHARED_MEMORY, room), outboard.connect(tflite=address) as ob:
            assert np.array_equal(ob.tflite.tensor(LARGE).numpy(), LARGE)
            assert not list(SHARED_MEMORY.iterdir())


def test_with_shared_memory_full_an_upload_goes_through_grpc(cramped, disks):
    disks.run(upload_with_little_shared_memory, cramped["tflite"].address)


@pytest.mark.parametrize("side", ["inputs", "outputs"])
def test_a_region_that_full_shared_memory_cannot_back_is_refused(cramped, disks, side):
    site, x = cramped["tflite"], INPUTS["tflite"]
    with (region := disks.seen(SHARED_MEMORY / side)).open("wb") as file:
        file.truncate(x.nbytes)
    with site.served.connect() as ob, Raw(site.address) as raw:
        crashes, request = ob.tflite.status().crashes, traffic.inference_request(site)
        request.outputs.add(name=next(iter(site.expected)))
        if side == "inputs":
            request.ClearField("raw_input_contents")
        (tensor,) = getattr(request, side)
        tensor.parameters["shared_memory_region"].string_param = side
        tensor.parameters["shared_memory_byte_size"].int64_param = x.nbytes
        register = inference_pb2.SystemSharedMemoryRegisterRequest
        raw.call(register(name=side, key=side, byte_size=x.nbytes))
        with filled(region.parent), refused("OUT_OF_SPACE"):
            raw.call(request)
        raw.call(request)
        assert ob.tflite.status().crashes == crashes
    region.unlink()
