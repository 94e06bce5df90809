"""The ``outboard`` command."""

import sys
import warnings

import click

from outboard import __version__
from outboard.cli import (
    caffe,
    convert,
    data_sets,
    devices,
    export,
    jobs,
    leases,
    model_files,
    models,
    status,
    tensorflow,
    tflite,
    train,
    workers,
)
from outboard.cli.display import printable, warn
from outboard.errors import OutboardError

_INTERRUPTED = 130


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(__version__, prog_name="outboard")
def outboard() -> None:
    """PyTorch, TensorFlow, TFLite and Caffe, outside your process.

    A command uses the workers of 'outboard up', or those named by variables such as
    OUTBOARD_PYTORCH=HOST:PORT. With none running, most start their own.
    """


@outboard.command()
def demo() -> None:
    """Start the four workers, and show each one at work on an example."""
    from outboard_examples import tour

    tour.main()


for command in (
    workers.up,
    workers.serve,
    status.status,
    leases.leases,
    workers.token,
    devices.devices,
    model_files.inspect,
    model_files.run,
    models.models,
    data_sets.data,
    jobs.jobs,
    train.train,
    export.export,
    convert.convert,
    tensorflow.tensorflow,
    tflite.tflite,
    caffe.caffe,
):
    outboard.add_command(command)


def main() -> int:
    warnings.showwarning = lambda message, *_: warn(str(message))
    try:
        return int(outboard.main(prog_name="outboard", standalone_mode=False) or 0)
    except click.Abort:
        return _INTERRUPTED
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        return error.exit_code
    except click.ClickException as error:
        return _fail(error.format_message(), error.exit_code)
    except OutboardError as error:
        return _fail(f"{error.message} ({error.reason})")
    except OSError as error:
        return _fail(f"{error.filename}: {error.strerror}" if error.filename else str(error))


def _fail(message: str, exit_code: int = 1) -> int:
    print("error:", printable(" ".join(message.split())), file=sys.stderr)
    return exit_code
