"""Assembles the `modelserver` command from the user's commands and the containers' hidden ones."""

from typing import Annotated

import typer

from modelserver_cli.commands.definitions import user_commands
from modelserver_cli.commands.options import Context, Kubeconfig, Namespace
from modelserver_cli.entrypoints.definitions import hidden_commands
from modelserver_core import __version__

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.add_typer(user_commands)
app.add_typer(hidden_commands)


def _show_version(requested: bool) -> None:
    if requested:
        typer.echo(__version__)
        raise typer.Exit


@app.callback()
def main(
    invocation: typer.Context,
    namespace: Namespace = None,
    context: Context = None,
    kubeconfig: Kubeconfig = None,
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """Serve language models through the OpenAI, Anthropic and Ollama APIs.

    Exit codes: 0 on success, 1 on an error, 2 on a wrong command line, and 3 if a model is not ready yet.
    """
    # As with kubectl, these options may come before the command or after it. Those before it become its defaults.
    options = {"namespace": namespace, "context": context, "kubeconfig": kubeconfig}
    defaults = {name: value for name, value in options.items() if value}
    invocation.default_map = {invocation.invoked_subcommand or "": defaults}
