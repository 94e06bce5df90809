"""InternalCall: what the front has runtime processes do for jobs."""

import importlib
import os
from pathlib import Path
from typing import Any

from outboard_workers.core.common import internal_pb2 as pb
from outboard_workers.core.runtime.context import Context
from outboard_workers.core.runtime.operations import operation

#: When cores are short, published models and leases get about three times a job's share.
_NICENESS = 5


@operation
def check_job(request: pb.CheckJobRequest, context: Context) -> pb.CheckJobResponse:
    from outboard_workers.jobs.member_pb2 import Assignment  # Other workers never need it.

    plan = _worker(context).check(Assignment.FromString(request.assignment), context)
    return pb.CheckJobResponse(plan=plan.SerializeToString())


@operation
def run_job(request: pb.RunJobRequest, context: Context) -> pb.Done:
    from outboard_workers.jobs.member_pb2 import Start
    from outboard_workers.jobs.pipes import Pipes
    from outboard_workers.jobs.runtime.member import Member

    os.nice(_NICENESS)
    member = Member(Start.FromString(request.start), Pipes.of_process(Path(request.pipes)))
    _worker(context).run(member, context)
    return pb.Done()


@operation
def save_base_model(request: pb.SaveBaseModelRequest, context: Context) -> pb.SaveBaseModelResponse:
    digest, gpu = _worker(context).save_base_model(request.model, Path(request.path), context)
    return pb.SaveBaseModelResponse(digest=digest, gpu=gpu)


def _worker(context: Context) -> Any:
    return importlib.import_module(f"outboard_workers.{context.spec.name}.jobs")
