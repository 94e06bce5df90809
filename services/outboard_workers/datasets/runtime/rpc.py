"""InternalCall: what the front has a lease's process do for a data set."""

import hashlib
from contextlib import closing, nullcontext
from pathlib import Path

from outboard.errors import InvalidArgumentError
from outboard_workers.core.common import internal_pb2 as pb
from outboard_workers.core.runtime.context import Context
from outboard_workers.core.runtime.handles import LeaseObject
from outboard_workers.core.runtime.objects import DataSetFile, StoredFile
from outboard_workers.core.runtime.operations import operation
from outboard_workers.datasets.runtime.output import Output

_MOST_WARNINGS = 20
_LONGEST_WARNING = 1000


@operation
def parse_data_set(request: pb.ParseDataSetRequest, context: Context) -> pb.ParseDataSetResponse:
    # Only a lease that sends a data set pays for pyarrow.
    from outboard_workers.datasets.runtime.parsing import parse

    output = Output(Path(request.folder), context.check_cancelled)
    inline = request.file.HasField("content")
    stored = StoredFile([request.file.content]) if inline else _uploaded(request, context)
    with closing(stored) if inline else nullcontext(), stored.open():
        parse(stored.path, request.options, output)
        with stored.path.open("rb") as file:
            sha256 = hashlib.file_digest(file, "sha256").hexdigest()
    warnings = [each[:_LONGEST_WARNING] for each in output.warnings[:_MOST_WARNINGS]]
    if more := len(output.warnings) - len(warnings):
        warnings.append(f"there are {more} more warnings")
    return pb.ParseDataSetResponse(sha256=sha256, warnings=warnings)


def _uploaded(request: pb.ParseDataSetRequest, context: Context) -> StoredFile:
    if not request.file.HasField("handle"):
        raise InvalidArgumentError("the file is missing from the request")
    held = context.handles.get(request.file.handle, LeaseObject)
    if isinstance(held, DataSetFile):
        return held.file
    return context.handles.get(request.file.handle, StoredFile)
