"""Declares the hidden commands. They are not meant for users.

Each command imports its implementation only when it runs, so that `--help` stays quick.
"""

from pathlib import Path

import typer

from modelserver_cli.terminal.errors import report_errors

hidden_commands = typer.Typer()


@hidden_commands.command(hidden=True)
def resolve() -> None:
    """Pin a model's revision and read its headers. This is the resolve Job."""
    with report_errors(required_extra="serving"):
        from modelserver_cli.entrypoints.model_pod import resolve_model

        resolve_model()


@hidden_commands.command(hidden=True)
def fetch() -> None:
    """Download, verify and convert the weights. This is the init container of a model's pod."""
    with report_errors(required_extra="serving"):
        from modelserver_cli.entrypoints.model_pod import fetch_weights

        fetch_weights()


@hidden_commands.command(hidden=True)
def serve() -> None:
    """Serve the model. This is the main container of a model's pod."""
    with report_errors(required_extra="serving"):
        from modelserver_cli.entrypoints.model_pod import serve_model

        serve_model()


@hidden_commands.command(hidden=True)
def sync_adapters() -> None:
    """Fetch adapters whenever their list changes. This is the second container of a model's pod."""
    from modelserver_cli.entrypoints.adapter_watch import watch_adapters

    watch_adapters()


@hidden_commands.command(hidden=True)
def fetch_adapters() -> None:
    """Fetch the listed adapters once. This is a child of `sync-adapters`."""
    from modelserver_cli.entrypoints.pod_adapters import fetch_listed_adapters
    from modelserver_core.process.logs import configure_logging

    configure_logging(json_by_default=True)
    raise typer.Exit(0 if fetch_listed_adapters() else 1)


@hidden_commands.command(hidden=True)
def worker(descriptor: int | None = None, among: int = 1, kernels: bool = True) -> None:
    """Serve some layers of a sharded model. This is a worker's container or, with a descriptor, a child of `run`."""
    with report_errors(required_extra="serving"):
        if descriptor is None:
            from modelserver_cli.entrypoints.model_pod import serve_layers

            serve_layers()
        else:
            from modelserver_cli.local.shard_workers import run_worker

            run_worker(descriptor, worker_count=among, kernels=kernels)


@hidden_commands.command(hidden=True)
def prepare(report: int) -> None:
    """Fetch and measure one model, and write the result to the descriptor `report`. This is a child of `run`."""
    from modelserver_cli.local.preparation import prepare_model
    from modelserver_cli.local.reports import reporting_problems, write_report

    with reporting_problems(report):
        write_report(report, prepare_model())


@hidden_commands.command(hidden=True)
def replica(
    descriptor: int,
    report: int,
    standby: bool = False,
    api_keys: Path | None = None,
    secrets: Path | None = None,
    engine: str | None = None,
) -> None:
    """Serve one replica behind the local gateway. This is a child of `run`."""
    from modelserver_cli.local.reports import reporting_problems
    from modelserver_cli.local.server import run_replica
    from modelserver_cli.local.substitutes import ClusterSubstitutes

    with reporting_problems(report):
        run_replica(descriptor, ClusterSubstitutes(api_keys, secrets, engine), standby)


@hidden_commands.command(hidden=True)
def engine(server: str, command: list[str]) -> None:
    """Keep a sidecar's engine running. This is a child of `run`."""
    from modelserver_cli.local.sidecar import supervise_engine

    supervise_engine(server, command)


@hidden_commands.command(hidden=True)
def operator() -> None:
    """Run the operator."""
    with report_errors(required_extra="operator"):
        from modelserver_operator.main import run_operator

        run_operator()


@hidden_commands.command(hidden=True)
def gateway() -> None:
    """Run the gateway."""
    with report_errors(required_extra="operator"):
        from modelserver_cli.local.sockets import listen
        from modelserver_core.names import PORT
        from modelserver_gateway.main import run_gateway

        run_gateway(listen("", PORT))
