"""Valid requests for jobs."""

import io

import numpy as np

#: A job that has a result. No other outlasts the request that made it.
DONE = "done"


def script(scene, model, files):
    np.savez(arrays := io.BytesIO(), x=np.eye(4, dtype=np.float32), y=np.arange(4) % 3)
    data = scene.play(
        scene.request("CreateDataSet", file={"content": arrays.getvalue()})
    ).data_set.id

    spec = {"data": data, "epochs": 1, "batch_size": 2, "threads": 1}
    file = files["model.pt2"]
    scene.play(scene.request("SubmitJob", name=DONE, spec=spec, file=file))
    scene.do("WatchJob", name=DONE)
    for rpc in ("GetJob", "StopJob", "CancelJob"):
        scene.add(rpc, name=DONE)
    scene.add("ListJobs", prefix="d")
    scene.add("DownloadJobResult", name=DONE, format="safetensors")

    full = {
        **spec,
        "validation_fraction": 0.5,
        "loss": {"name": "cross_entropy"},
        "optimizer": {"sgd": {"lr": 0.1}},
        "recipe": {"clip_norm": 1},
        "patience": 1,
        "replicas": 2,
        "shards": 1,
        "checkpoint_seconds": 1,
        "publish": "tuned",
        "publish_settings": {"instances": 1},
        "min_score": 1,
    }
    scene.add("SubmitJob", name="full", spec=full, handle=model)
    endless = scene.add("SubmitJob", name="endless", spec={**spec, "epochs": 1 << 30}, file=file)
    scene.add("SetJobLearningRate", name="endless", lr=0.1, prelude=endless)
    scene.add(
        "DeleteJob", name="endless", prelude=scene.add("CancelJob", name="endless", prelude=endless)
    )


def tidy(scene):
    for job in scene.ask("ListJobs").responses[0].jobs:
        if job.name != DONE:
            for rpc in ("CancelJob", "WatchJob", "DeleteJob"):
                scene.ask(rpc, name=job.name)
