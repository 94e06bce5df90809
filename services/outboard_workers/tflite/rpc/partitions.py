"""PartitionService."""

import numpy as np

from outboard.errors import InvalidArgumentError, LimitExceededError
from outboard.tflite.v1 import partition_pb2 as pb
from outboard.tflite.v1.tflite_pb2 import InterpreterOptions
from outboard.v1.tensor_pb2 import TensorSpec
from outboard.wire.tensors import Array, numpy_dtype
from outboard_workers.core.common.inputs import choose
from outboard_workers.core.runtime.context import Context
from outboard_workers.core.runtime.objects import StoredFile
from outboard_workers.core.runtime.operations import operation
from outboard_workers.litert.base import interpreter
from outboard_workers.tflite.model.inputs import bind
from outboard_workers.tflite.model.model import Model
from outboard_workers.tflite.partition.explain import Planning
from outboard_workers.tflite.pieces import pieces
from outboard_workers.tflite.pieces.cuts import Cutter
from outboard_workers.tflite.pieces.pieces import Pieces
from outboard_workers.tflite.report import page
from outboard_workers.tflite.report.advice import Adviser, Report, Stage

if not interpreter.IS_LEGACY:
    from outboard_workers.tflite.pieces import timed_cuts
    from outboard_workers.tflite.pieces.writer import Writer


MAX_PIECES = 2000  # Limit: Pieces of a model (LIMIT_EXCEEDED)
_DEFAULT_RUNS = 10


@operation
def partition(request: pb.PartitionRequest, context: Context) -> pb.PartitionResponse:
    return pb.PartitionResponse(plan=_answer(request.question, context).plan())


@operation
def explain(request: pb.ExplainRequest, context: Context) -> pb.ExplainResponse:
    planning = _answer(request.question, context)
    response = pb.ExplainResponse(plan=planning.plan(), explanation=planning.explanation())
    report, explanation = Report(Stage(planning)), response.explanation
    if request.advise if request.HasField("advise") else request.html:
        report = Adviser(planning, request.name, context).run()
        explanation.advice.extend(report.advice)
        explanation.notes.extend(report.notes)
        for each in explanation.cpu_nodes:
            if each.node in (seconds := report.before.seconds or {}):
                each.seconds = seconds[each.node]
    if request.html:
        drawn = StoredFile([page.draw(report, request.name, request.seconds)])
        response.html.CopyFrom(context.file_result(drawn))
    return response


def _answer(question: pb.Question, context: Context) -> Planning:
    model = None
    if question.HasField("model"):
        model = context.handles.get(question.model, Model)
    elif not question.HasField("graph"):
        model = Model(context.file(question.file, "the model"), InterpreterOptions())
    return Planning(question, model, context)


@operation
def split(request: pb.SplitRequest, context: Context) -> pb.SplitResponse:
    model = context.handles.get(request.model, Model)
    interpreter.require_current("write pieces")
    context.handles.make_room(model.nbytes())
    index, writer = request.plan.subgraph, Writer(model.file)
    cutter = Cutter(model.file.subgraph(index), writer.calls_with_state(index))
    by_time = choose({"bytes": False, "time": True}, request.balance or "bytes", "balance")
    if request.balance and not request.HasField("segments"):
        raise InvalidArgumentError("only segments are balanced; give their number")
    if from_plan := request.HasField("plan"):
        cuts = cutter.into(
            [each.nodes for each in Planning(request.plan, model, context).subsets] or [[]]
        )
    elif request.cuts.tensors:
        cuts = cutter.at_tensors(request.cuts.tensors)
    elif by_time:
        cuts = timed_cuts.segments(model, cutter, writer, request.segments, context.check_cancelled)
    elif request.HasField("segments"):
        cuts = cutter.into_segments(request.segments)
    else:
        raise InvalidArgumentError("give a plan, tensors to cut at, or a number of segments")
    if len(cuts) > MAX_PIECES:
        raise LimitExceededError(
            f"a model has at most {MAX_PIECES} pieces, and this makes {len(cuts)}"
        )
    made = pieces.assemble(
        model, index, cuts, (writer.write(index, cut) for cut in cuts), from_plan
    )
    return pb.SplitResponse(pieces=context.handles.add(made), manifest=made.manifest)


@operation
def time_pieces(request: pb.TimePiecesRequest, context: Context) -> pb.TimePiecesResponse:
    timed = context.handles.get(request.pieces, Pieces)
    interface = timed.interface("")
    if request.inputs:
        inputs = bind(interface, request.inputs, context)
    else:
        context.handles.make_room(sum(info.size for info in interface.inputs))
        inputs = [_blank(info.spec) for info in interface.inputs]
    seconds = timed.time(inputs, request.runs or _DEFAULT_RUNS, context.check_cancelled)
    return pb.TimePiecesResponse(seconds=seconds)


def _blank(spec: TensorSpec) -> Array:
    dtype = numpy_dtype(spec.dtype)
    return np.full([abs(size) for size in spec.shape], b"" if dtype.hasobject else 0, dtype)


@operation
def export_pieces(request: pb.ExportPiecesRequest, context: Context) -> pb.ExportPiecesResponse:
    archive = context.handles.get(request.pieces, Pieces).export()
    return pb.ExportPiecesResponse(archive=context.file_result(archive))


@operation
def import_pieces(request: pb.ImportPiecesRequest, context: Context) -> pb.ImportPiecesResponse:
    loaded = pieces.load_archive(
        context.file(request.archive), request.options, context.handles.make_room
    )
    return pb.ImportPiecesResponse(pieces=context.handles.add(loaded), manifest=loaded.manifest)
