"""The commands. Each imports what it needs when it runs, so that `--help` stays quick."""

import contextlib
import importlib.util
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from modelserver_core import __version__

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)

_EXTRAS = {"serving": "fastapi", "operator": "kopf"}


def _show_version(asked: bool) -> None:
    if asked:
        typer.echo(__version__)
        raise typer.Exit


@app.callback()
def main(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """Run language models behind the OpenAI and Anthropic APIs."""


@contextlib.contextmanager
def _reporting(extra: str) -> Iterator[None]:
    """Ends with a message in place of a traceback for whatever the user can mend."""
    from modelserver_core.status import Failure

    try:
        if importlib.util.find_spec(_EXTRAS[extra]) is None:
            raise Failure("MissingExtra", f"This command needs the {extra} extra: pip install '.[{extra}]' in a clone.")
        yield
    except Failure as failure:
        typer.echo(f"error: {failure}", err=True)
        raise typer.Exit(1) from None


@app.command()
def run(
    files: Annotated[
        list[Path], typer.Argument(metavar="FILE...", help="ModelServer manifests, or - for standard input.")
    ],
    host: Annotated[str, typer.Option(help="Address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="Port to listen on; 0 picks a free one.")] = 8000,
    api_keys: Annotated[
        Path | None,
        typer.Option(exists=True, help="A file with one API key on each line, in place of spec.auth's Secret."),
    ] = None,
    secrets: Annotated[
        Path | None,
        typer.Option(exists=True, file_okay=False, help="A folder with a file for each Secret that an upstream names."),
    ] = None,
    engine: Annotated[str | None, typer.Option(help="A program to run in place of spec.sidecar's image.")] = None,
) -> None:
    """Serve manifests on this machine, with no cluster."""
    with _reporting("serving"):
        from modelserver_cli.local import Extras, run_locally

        run_locally(files, host, port, Extras(api_keys, secrets, engine))


@app.command(hidden=True)
def replica(
    descriptor: int, api_keys: Path | None = None, secrets: Path | None = None, engine: str | None = None
) -> None:
    """One of the processes behind `run`'s gateway."""
    with _reporting("serving"):
        from modelserver_cli.local import Extras, run_replica

        run_replica(descriptor, Extras(api_keys, secrets, engine))


@app.command(hidden=True)
def worker(descriptor: int | None = None, among: int = 1) -> None:
    """A sharded model's worker: a container or, with a descriptor, one of `run`'s processes."""
    with _reporting("serving"):
        from modelserver_cli import containers, local

        containers.serve_layers() if descriptor is None else local.run_worker(descriptor, among)


@app.command(hidden=True)
def engine(server: str, command: list[str]) -> None:
    """Keeps a sidecar's engine running for `run`."""
    from modelserver_cli.companions import keep_engine

    keep_engine(server, command)


@app.command(hidden=True)
def resolve() -> None:
    """A model's resolve Job."""
    with _reporting("serving"):
        from modelserver_cli.containers import resolve_model

        resolve_model()


@app.command(hidden=True)
def fetch() -> None:
    """A model pod's init container."""
    with _reporting("serving"):
        from modelserver_cli.containers import fetch_weights

        fetch_weights()


@app.command(hidden=True)
def serve() -> None:
    """A model pod's server container."""
    with _reporting("serving"):
        from modelserver_cli.containers import serve_model

        serve_model()


@app.command(hidden=True)
def operator() -> None:
    """The operator's container."""
    with _reporting("operator"):
        from modelserver_operator.main import run_operator

        run_operator()


@app.command(hidden=True)
def gateway() -> None:
    """The gateway's container."""
    with _reporting("operator"):
        from modelserver_cli.listening import listen
        from modelserver_core.names import PORT
        from modelserver_gateway.main import run_gateway

        run_gateway(listen("", PORT))
