"""The scenarios in Python, which the other languages follow line by line.

Each takes the setup that program.py describes, and returns what JSON can hold. Arrays are flat. The
asserts keep all four from being wrong alike, and the other languages need none.
"""

import numpy as np

import outboard
from outboard.pytorch import SGD, AdamW
from tests.languages.conftest import TOKEN

#: Plain numbers, labels too: use the language's own arrays of floats.
X = [[0.5, -1, 2, 0.25], [1.5, 0, -0.75, 1], [-2, 0.5, 1, -0.5]]
Y = [0.0, 2.0, 1.0]
CE = {"loss": "cross_entropy"}
TEXTS = ["Where is my refund?", "the parcel is late, très late"]


def connect(s, worker, **options):
    address = {worker: getattr(s, worker)}
    return outboard.connect(**address, token=TOKEN, options=outboard.Options(**options))


def only(outputs):
    (output,) = outputs.values()
    return output.ravel()


def answers(classified):
    return [[each.label, each.score, each.scores] for each in classified]


def reason(function, *arguments):
    """Why the call fails, or "" if it does not."""
    try:
        function(*arguments)
    except outboard.OutboardError as error:
        return error.reason
    return ""


# A model on each worker.


def pytorch_model(s):
    with connect(s, "pytorch") as ob:
        model = ob.pytorch.load(s.files / "net.bundle")
        model.save(s.out / "copy.bundle")
        return {
            "inputs": [[each.name, each.dtype, each.shape] for each in model.inputs],
            "output": only(model.run(X)),
            "saved": only(ob.pytorch.load(s.out / "copy.bundle").run(X)),
            "published": only(model.publish(s.name).run(X)),
            "misnamed": reason(model.save, s.out / "copy.csv"),
        }


def tensorflow_model(s):
    with connect(s, "tensorflow") as ob:
        model = ob.tensorflow.load(s.files / "net.onnx")
        model.save(s.out / "folder")
        return {
            "output": only(model.run(X)),
            "saved": only(ob.tensorflow.load(s.out / "folder").run(X)),
            "published": only(model.publish(s.name).run(X)),
        }


def tflite_model(s):
    with connect(s, "tflite") as ob:
        model = ob.tflite.load(s.files / "net.tflite")
        result = {"output": only(model.run(X)), "published": only(model.publish(s.name).run(X))}
        origin = ob.tflite.list_models(s.name).models[0].versions[0].provenance
        assert origin.source == "net.tflite"
        return result | {"provenance": [origin.source, origin.author]}


def caffe_net(s):
    with connect(s, "caffe") as ob:
        net = ob.caffe.load(s.files / "net.prototxt", s.files / "net.caffemodel")
        edited = net.edit({"eps": 0.5}, layers="norm")
        saved = s.out / "copy.prototxt", s.out / "copy.caffemodel"
        edited.save(*saved)
        return {
            "layers": [[each.name, each.type] for each in net.layers],
            "eps": edited.batch_norms()["norm"].eps,
            "output": only(net.run(X)),
            "saved": only(ob.caffe.load(*saved).run(X)),
            "published": only(net.publish(s.name).run(X)),
            "from_files": only(ob.caffe.publish(s.name, saved[0]).run(X)),
        }


def plain_numbers(s):
    """The model takes int64."""
    with connect(s, "pytorch") as ob:
        model = ob.pytorch.load(s.files / "lookup.bundle")
        served = model.publish(s.name)
        result = {
            "leased": only(model.run([[2.0, 0.0]])),
            "published": only(served.run([[2.0, 0.0]])),
            "fraction": [reason(model.run, [[2.5, 0.0]]), reason(served.run, [[2.5, 0.0]])],
            "booleans": only(served.run([[True, False]])),
            "ragged": reason(served.run, [[2.0, 0.0], [1.0]]),
        }
    assert {*result["fraction"], result["ragged"]} == {"INVALID_ARGUMENT"}
    return result


def conversions(s):
    """split.onnx is net.onnx, with its weights in a file beside it."""
    with connect(s, "pytorch") as ob:
        ob.pytorch.load(s.files / "split.onnx").to_onnx(s.out / "torch.onnx")
        result = {"torch": only(ob.pytorch.load(s.out / "torch.onnx").run(X))}
    with connect(s, "tensorflow") as ob:
        model = ob.tensorflow.load(s.files / "split.onnx")
        variables = ob.tensorflow.load(s.files / "other.onnx").read_variables()
        model.assign_variables(variables)
        result["variables"] = len(variables)
        result["assigned"] = only(model.run(X, signature=model.default_signature))
        model.to_tflite(s.out / "other.tflite", input_shapes={"input": [3, 4]})
    with connect(s, "tflite") as ob:
        result["tflite"] = only(ob.tflite.load(s.out / "other.tflite").run(X))
    with connect(s, "caffe") as ob:
        net = ob.caffe.load(s.files / "net.prototxt", s.files / "net.caffemodel")
        folded = net.deploy().fold_batch_norm()
        folded.to_onnx(s.out / "caffe.onnx")
        result["folded"] = [len(folded.layers), only(folded.run(X))]
    assert np.allclose(result["assigned"], result["tflite"], atol=1e-5)
    assert not np.allclose(result["assigned"], result["torch"], atol=1e-2)
    return result | {"written": (s.out / "caffe.onnx").is_file()}


def protected_files(s):
    """No file is replaced by one of another format, and a net's two are saved together."""
    with connect(s, "pytorch") as ob:
        model = ob.pytorch.load(s.files / "net.bundle")
        optimizer = ob.pytorch.optimizer(model, SGD(lr=0.1))
        whole, checkpoint, exported = (s.out / each for each in ("model", "run.pt", "exported"))
        saves = [
            (model.save, whole),
            (model.save, whole),
            (optimizer.save_checkpoint, checkpoint),
            (optimizer.save_checkpoint, checkpoint),
            (model.to_onnx, exported),
            (model.save_weights, whole),
            (optimizer.save_checkpoint, whole),
            (model.save, exported),
        ]
        reasons = [reason(*each) for each in saves]
    with connect(s, "caffe") as ob:
        net = ob.caffe.load(s.files / "net.prototxt", s.files / "net.caffemodel")
        failed = bool(reason(net.save, s.out / "none/net.prototxt", s.out / "net.caffemodel"))
        result = {"reasons": reasons, "net": [failed, (s.out / "net.caffemodel").exists()]}
    assert result == {"reasons": [""] * 5 + ["INVALID_ARGUMENT"] * 3, "net": [True, False]}
    return result


# Training on a lease.


def fit(s):
    """With no option but the loss, 45 rows make two shuffled batches."""
    with connect(s, "pytorch") as ob:
        model = ob.pytorch.load(s.files / "net.bundle")
        optimizer = ob.pytorch.optimizer(model, AdamW(lr=0.01, betas=(0.8, 0.9)))
        ob.pytorch.seed(7)
        (first,) = optimizer.fit(X * 15, Y * 15, **CE)
        optimizer.save_checkpoint(s.out / "run.ckpt")
        options = {"epochs": 2, "batch_size": 0, "shuffle": False, "validation": (X, Y)}
        later = optimizer.fit(X * 15, Y * 15, **CE, **options)
        trained = model.evaluate(X, Y, **CE)
        optimizer.load_checkpoint(s.out / "run.ckpt")
        assert first.batches == 2
        return {
            "first": [first.batches, first.loss],
            "later": [[each.batches, each.loss, each.validation.loss] for each in later],
            "trained": [trained.loss, trained.accuracy],
            "restored": [optimizer.state().steps, model.evaluate(X, Y, **CE).loss],
        }


# The five native concepts.


def optimizer_options(s):
    with connect(s, "pytorch") as ob:
        model = ob.pytorch.load(s.files / "net.bundle")
        optimizer = ob.pytorch.optimizer(model, SGD(lr=0.1, momentum=0.9))
        steps = []

        def step():
            steps.append([optimizer.get_lr(), optimizer.train_step(X, Y, **CE).loss])

        step()
        options = optimizer.options()
        clone = options.clone()
        clone.set_lr(0.05)
        clone.nesterov = True
        step()
        optimizer.set_options(clone)
        step()
        optimizer.set_lr(0.01)
        step()
        step()
        assert [rate for rate, _ in steps] == [0.1, 0.1, 0.05, 0.01, 0.01]
        return {"steps": steps, "options": [options.get_lr(), clone.get_lr(), clone.momentum]}


def stash_guard(s):
    with connect(s, "pytorch") as ob:
        model, stacks = ob.pytorch.load(s.files / "net.bundle"), []

        def look():
            stacks.append([each.kind for each in ob.pytorch.modes()])

        with ob.pytorch.mode("flops"), ob.pytorch.mode("trace") as trace:
            model.run(X)
            with ob.pytorch.stash_mode() as guard:
                stashed = guard.mode.kind
                look()
                model.run(X)
            look()
            ops = [op.name for op in trace.report().ops]
        look()
    assert stacks == [["flops"], ["flops", "trace"], []]
    return {"stashed": stashed, "stacks": stacks, "ops": ops}


def closed_fake_mode(s):
    """It is closed by itself, and then by a scope."""
    with connect(s, "pytorch") as ob:
        optimizer = ob.pytorch.optimizer(ob.pytorch.load(s.files / "net.bundle"), SGD(lr=0.1))
        with ob.pytorch.mode("fake"):
            dry = optimizer.train_step(X, Y, **CE)
        first = optimizer.train_step(X, Y, **CE)
        with ob.scope():
            ob.pytorch.mode("fake")
        second = optimizer.train_step(X, Y, **CE)
    assert second.loss < first.loss
    return {"updated": [dry.updated, first.updated], "losses": [first.loss, second.loss]}


def streams_and_events(s):
    with connect(s, "tensorflow") as ob:
        devices = ob.tensorflow.configure(cpus=2)
        first, second = ob.tensorflow.stream("CPU:0"), ob.tensorflow.stream("CPU:1")
        on_device = ob.tensorflow.context("CPU:0").upload(np.float32(X))
        product = first.op("MatMul", on_device, on_device, transpose_b=True)
        second.wait_for(multiplied := first.record("multiplied"))
        pending = second.op("Softmax", second.copy(product, "CPU:1"))
        (event := second.record("done")).wait()
        return {
            "devices": [[each.name, each.gpu_id] for each in devices],
            "done": event.query().done,
            "later": event.seconds_since(multiplied) > 0,
            "watched": [each.label for each in ob.tensorflow.watch()],
            "softmax": pending.numpy().ravel(),
        }


def node_subsets(s):
    with connect(s, "tflite") as ob:
        model = ob.tflite.load(s.files / "net.tflite")
        plan = model.partition(ops=["FULLY_CONNECTED"])
        plan.split().save(s.out / "pieces")
        pieces = ob.tflite.load_pieces(s.out / "pieces")
        assert plan.partitions == 2
        return {
            "subsets": [
                [
                    each.type is each.type.PARTITION,
                    each.nodes,
                    each.input_tensors,
                    each.output_tensors,
                ]
                for each in plan.subsets
            ],
            "on_cpu": [each.op for each in plan.explain().cpu_nodes],
            "pieces": len(pieces.pieces),
            "cut": len(model.split(at=[str(plan.subsets[0].output_tensors[0])]).pieces),
            "output": only(pieces.run(X)),
        }


def caffe_message(s):
    with connect(s, "caffe") as ob:
        text = "use_global_stats: true moving_average_fraction: 0.9"
        original = ob.caffe.message("BatchNormParameter", text)
        edited = original.copy()
        edited.set({"eps": 0.001})
        edited.clear("moving_average_fraction")
        state = edited.read()
        original.swap(edited, "eps")
        edited.merge_from("moving_average_fraction: 0.5")
        return {
            "fields": [[each.name, each.present, each.value] for each in state.fields],
            "byte_size": state.byte_size,
            "original": original.serialize("text"),
            "edited": edited.serialize().hex(),
        }


# Published models.


def versions(s):
    with connect(s, "tflite") as ob:
        files = [s.files / "net.tflite", s.files / "other.tflite"]
        numbers = [ob.tflite.publish(s.name, each).version for each in files]
        served = ob.tflite.published(s.name)
        result = {"numbers": numbers, "newest": only(served.run(X))}
        result["rolled_back"] = served.rollback()
        result["live"] = only(served.run(X))
        result["named"] = only(ob.tflite.published(s.name, 2).run(X))
        (listed,) = ob.tflite.list_models(s.name).models
        result["listed"] = [listed.live_version, [each.version for each in listed.versions]]
        result["removed"] = served.remove()
        result["gone"] = reason(served.run, X)
    assert (result["listed"], result["gone"]) == ([1, [1, 2]], "MODEL_NOT_FOUND")
    return result


def sequence(s):
    """The worker already serves "sum", which adds a sequence's inputs to 100."""
    with connect(s, "pytorch") as ob:
        served = ob.pytorch.published("sum")
        steps = [(True, False), (False, False), (False, True), (True, True)]
        sums = [
            only(served.run([1.0], sequence_id=s.name, sequence_start=start, sequence_end=end))
            for start, end in steps
        ]
    assert np.ravel(sums).tolist() == [101, 102, 103, 101]
    return sums


def replica_dies(s):
    """The address is a balancer's, in front of two replicas that serve "net"."""
    with connect(s, "tflite") as ob:
        served = ob.tflite.published("net")
        before = [only(served.run(X)) for _ in range(8)]
        s.ask("check that both answered")
        s.ask("kill one")
        return before + [only(served.run(X)) for _ in range(8)]


def tasks(s):
    """The worker already serves "classifier", "reranker" and "pictures"."""
    with connect(s, "pytorch") as ob:
        embedder = ob.pytorch.publish(s.name, s.files / "embedder", engine="eager")
        pictures = [(s.files / "pets" / each).read_bytes() for each in ("cat/0.png", "dog/0.png")]
        result = {
            "embed": embedder.embed(TEXTS).ravel(),
            "classify": answers(ob.pytorch.published("classifier").classify(TEXTS)),
            "rerank": ob.pytorch.published("reranker").rerank("my refund", TEXTS),
            "pictures": answers(ob.pytorch.published("pictures").classify(pictures)),
            "wrong_task": reason(embedder.classify, TEXTS),
            "no_table": reason(embedder.run, {"text": ["a", None]}),
        }
        embedder.remove()
    assert (len(result["embed"]), len(set(result["rerank"]))) == (2 * 16, 2)
    return result


def hub(s):
    """Each download is reported to its end. "cached" is a model's folder in the hub's cache."""
    reports = []
    with connect(s, "pytorch") as ob:
        data = ob.pytorch.dataset(s.files / "tickets.csv", text="body", label="team")
        result = {"cached": only(ob.pytorch.load(s.files / "cached").run(TEXTS))}
        with outboard.transfer_progress(lambda done, total: reports.append(done == total)):
            result["loaded"] = only(ob.pytorch.load(f"hf:loaded/{s.name}").run(TEXTS))
            result["reported"] = [reports[-1]]
            reports.clear()
            options = {"model": f"hf:tuned/{s.name}", "task": "text-classification"}
            ob.pytorch.submit(s.name, data=data, **options).cancel()
            result["reported"].append(reports[-1])
    assert result["reported"] == [True, True]
    return result


# Data sets and jobs.


def picture_data_set(s):
    """A folder is sent with progress, and only once."""
    with connect(s, "pytorch") as ob:
        reports = []

        def note(done, total):
            reports.append(done == total)

        data = ob.pytorch.dataset(s.files / "pets", on_progress=note)
        result = {"id": data.id, "rows": data.rows, "classes": data.classes, "sent": reports[-1]}
        reports.clear()
        result["same"] = ob.pytorch.dataset(s.files / "pets", on_progress=note).id == data.id
        result["sent_again"] = bool(reports)
        data.delete()
        result["deleted"] = reason(ob.pytorch.stored_dataset, data.id)
    assert (result["classes"], result["sent_again"]) == ({"cat": 2, "dog": 2}, False)
    return result


def table_job(s):
    with connect(s, "pytorch") as ob:
        data = ob.pytorch.dataset(s.files / "churn.csv", label="churned")
        options = {"epochs": 2, "batch_size": 8, "validation": 0.25, "seed": 1, "threads": 1}
        options |= {"data": data, "optimizer": AdamW(lr=0.01), "publish": s.name}
        ob.pytorch.submit(s.name, **options)
        status = ob.pytorch.job(s.name).wait()
        (job := ob.pytorch.submit(s.name, **options)).save(s.out / "tuned.bundle")
        rows = {"age": [25, None, 60], "plan": ["gold", "basic", None]}
        assert status.state == "succeeded"
        return {
            "status": [status.state, status.step, status.published_version],
            "losses": [each.loss for each in status.history],
            "accuracy": status.validation.accuracy,
            "listed": [each.name for each in ob.pytorch.jobs(s.name)] == [s.name],
            "another": reason(lambda: ob.pytorch.submit(s.name, data=data, epochs=3)),
            "published": answers(ob.pytorch.published(s.name).classify(rows)),
            "no_plan": answers(ob.pytorch.published(s.name).classify({"age": [1], "plan": [None]})),
            "misnamed": reason(job.save, s.out / "tuned.safetensors"),
            "saved": ob.pytorch.load(s.out / "tuned.bundle").run(rows)["scores"].ravel(),
        }


def stopped_job(s):
    """The watch outlasts its connection, and then stops a job that would never end."""
    with connect(s, "pytorch") as ob:
        data = ob.pytorch.dataset(s.files / "arrays.npz")
        options = {"model": s.files / "net.bundle", "optimizer": SGD(lr=0.1), "epochs": 10**7}
        job = ob.pytorch.submit(s.name, data=data, **options, **CE)
        cut_at = None

        def on_status(status):
            nonlocal cut_at
            if cut_at is None and status.step:
                cut_at = status.step
                s.ask("cut the connections")
            elif cut_at and status.step > cut_at:
                job.stop()

        status = job.watch(on_status)
        job.delete()
        result = {"status": [status.state, status.stopped], "deleted": reason(job.status)}
    assert result == {"status": ["succeeded", True], "deleted": "JOB_NOT_FOUND"}
    return result


# Faults.


def interrupted_watch(s):
    """Its stream ends as CANCELLED, INTERNAL and UNKNOWN, and only then with the job."""
    with connect(s, "pytorch") as ob:
        states = []
        ob.pytorch.job(s.name).watch(lambda status: states.append(status.state))
    assert states == ["running"] * 4 + ["succeeded"]
    return states


def restart(s):
    with connect(s, "tflite") as ob:
        model = ob.tflite.load(s.files / "net.tflite")
        served = model.publish(s.name)
        s.ask("restart")
        result = {"published": only(served.run(X)), "old_lease": reason(model.run, X)}
        with ob.new_client() as again:  # In the other languages, a new lease of the same client.
            result["new_lease"] = only(again.tflite.load(s.files / "net.tflite").run(X))
    assert result["old_lease"] == "WRONG_REPLICA"
    return result


def lost_reply(s):
    with connect(s, "pytorch") as ob:
        model = ob.pytorch.load(s.files / "net.bundle")
        optimizer = ob.pytorch.optimizer(model, SGD(lr=0.1))
        s.ask("lose a reply")
        step = optimizer.train_step(X, Y, **CE)
        s.ask("lose a reply")
        version = model.publish(s.name).version
        steps = optimizer.state().steps
    assert (steps, version) == (1, 1)
    return {"loss": step.loss, "steps": steps, "version": version}


def timed_out_call(s):
    with connect(s, "tflite") as ob:
        s.ask("freeze", pid := ob.tflite.info().lease_pid)
        with outboard.deadline(0.3):
            failure = reason(ob.tflite.load, s.files / "net.tflite")
        s.ask("thaw", pid)
        result = {"reason": failure, "handles": ob.tflite.memory().live_handles}
    assert result == {"reason": "DEADLINE_EXCEEDED", "handles": 0}
    return result


def long_call(s):
    """It outlasts the connection's age, and the next keepalive. No retry may hide a cut."""
    with connect(s, "tflite", retry_for=0) as ob:
        model = ob.tflite.load(s.files / "net.tflite")
        s.ask("freeze for a while", ob.tflite.info().lease_pid)
        return only(model.run(X))
