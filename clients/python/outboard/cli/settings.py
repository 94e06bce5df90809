"""Reads the NAME=VALUE of options such as ``--set``."""

import json
import tomllib
from collections.abc import Sequence
from typing import Any

import click

from outboard.v1.publish_pb2 import ModelSettings


def parse_option(text: str) -> tuple[str, Any]:
    """An optimizer's."""
    name, _, value = text.partition("=")
    try:
        return name, json.loads(value)
    except ValueError:
        return name, value


def parse_model_settings(given: Sequence[str], flag: str) -> dict[str, Any]:
    """Each is a line of a model's .toml file, in which text may go without quotes."""
    known = ModelSettings.DESCRIPTOR.fields_by_name
    lines = []
    for line in given:
        key, equals, value = line.partition("=")
        if not equals or key.partition(".")[0].strip() not in known:
            raise click.BadParameter(
                f"{line!r} is not NAME=VALUE for one of {', '.join(known)}", param_hint=flag
            )
        try:
            tomllib.loads(f"value = {value}")
        except tomllib.TOMLDecodeError:
            value = json.dumps(value, ensure_ascii=False)
        lines.append(f"{key} = {value}")
    try:
        return tomllib.loads("\n".join(lines))
    except tomllib.TOMLDecodeError as error:
        raise click.BadParameter(str(error), param_hint=flag) from None
