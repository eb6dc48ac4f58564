"""How a child of `run` tells its parent a result, or why it has failed: as a container's termination message does."""

import contextlib
import os
import sys
from collections.abc import Iterator
from typing import IO

from pydantic import BaseModel, ValidationError

from modelserver_core.spec.status import ModelServerError, Problem


def write_report(descriptor: int, report: BaseModel) -> None:
    os.write(descriptor, report.model_dump_json().encode())


@contextlib.contextmanager
def reporting_problems(descriptor: int) -> Iterator[None]:
    """In a child: write a ModelServerError to the inherited file `descriptor`, and exit."""
    try:
        yield
    except ModelServerError as error:
        write_report(descriptor, error.problem)
        sys.exit(1)


def read_report(file: IO[bytes]) -> bytes:
    file.seek(0)
    return file.read()


def read_problem(file: IO[bytes], exit_status: int) -> str:
    try:
        return Problem.model_validate_json(read_report(file)).message
    except ValidationError:
        return f"Its process ended with status {exit_status}. The log may have the cause."
