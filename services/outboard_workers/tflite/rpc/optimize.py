"""OptimizeService."""

from outboard.errors import InvalidArgumentError, InvalidModelError
from outboard.tflite.v1 import optimize_pb2 as pb
from outboard_workers.core.runtime.context import Context
from outboard_workers.core.runtime.objects import StoredFile
from outboard_workers.core.runtime.operations import failing_as, operation
from outboard_workers.litert.base import interpreter
from outboard_workers.litert.formats.model_file import require_tflite
from outboard_workers.tflite.partition import rules, targets

if not interpreter.IS_LEGACY:
    from outboard_workers.tflite.optimize.optimizer import COPIES, Optimizer


@operation
def optimize(request: pb.OptimizeRequest, context: Context) -> pb.OptimizeResponse:
    interpreter.require_current("rewrite a model")
    target, path = _target(request, context), context.file(request.file, "the model")
    require_tflite(path)
    context.handles.make_room(COPIES * path.stat().st_size)
    with failing_as(InvalidModelError, "this model cannot be rewritten"):
        source = path.read_bytes()
        content, report = Optimizer(
            source, target, request.input_shapes, request.verify, context
        ).run()
    return pb.OptimizeResponse(file=context.file_result(StoredFile([content])), optimization=report)


def _target(request: pb.OptimizeRequest, context: Context) -> targets.Target:
    if bool(request.target) + request.HasField("rules") + request.HasField("rules_file") > 1:
        raise InvalidArgumentError("give only one of: a target, rules, or a rules file")
    if request.HasField("rules_file"):
        return targets.Described(rules.read(context.file(request.rules_file, "the rules file")))
    if request.HasField("rules"):
        return targets.Described(request.rules)
    return targets.named(request.target or "xnnpack")
