"""Declares the user's commands: their arguments and their help.

Each command imports its implementation only when it runs, so that `--help` stays quick.
"""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from modelserver_cli.commands.options import (
    Backend,
    Context,
    ContextLength,
    Kubeconfig,
    Namespace,
    Output,
    Quantization,
    RolloutAction,
    Source,
    Sources,
)
from modelserver_cli.terminal.errors import report_errors
from modelserver_cli.terminal.output_format import OutputFormat

user_commands = typer.Typer()


class CacheAction(StrEnum):
    """What `modelserver cache` can do."""

    list = "list"
    prune = "prune"
    remove = "remove"


def _spec_fields(quantization: str | None, backend: str | None, context_length: int | None) -> dict[str, object]:
    """Return the fields of the spec that the shared options stand for."""
    return {"quantization": quantization, "backend": backend, "contextLength": context_length}


@user_commands.command()
def run(
    sources: Sources,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="The port to listen on. 0 picks a free one.")] = 8000,
    quantization: Quantization = None,
    backend: Backend = None,
    context_length: ContextLength = None,
    api_keys: Annotated[
        Path | None,
        typer.Option(exists=True, help="A file with one API key on each line. It replaces the Secret of spec.auth."),
    ] = None,
    secrets: Annotated[
        Path | None,
        typer.Option(
            exists=True,
            file_okay=False,
            help="A folder with the API keys for spec.remote: one file for each Secret, named after that Secret.",
        ),
    ] = None,
    engine: Annotated[
        str | None, typer.Option(help="A local program to run instead of the container image of spec.sidecar.")
    ] = None,
    cors_origin: Annotated[
        list[str] | None,
        typer.Option(help="A web page's origin, such as http://localhost:3000, that may call every model. Repeatable."),
    ] = None,
    memory: Annotated[
        str | None,
        typer.Option(help="The memory, such as 12Gi, beyond which idle models sleep. Default: what is free."),
    ] = None,
    output: Annotated[
        OutputFormat,
        typer.Option("--output", "-o", help="With json, print one line with the address once the models answer."),
    ] = OutputFormat.text,
) -> None:
    """Serve models on this machine, without a cluster. Saving a manifest applies it."""
    with report_errors(required_extra="serving"):
        from modelserver_cli.commands.run import run_locally
        from modelserver_cli.local import sources as local_sources
        from modelserver_cli.local.substitutes import ClusterSubstitutes

        substitutes = ClusterSubstitutes(api_keys, secrets, engine)
        spec_fields = _spec_fields(quantization, backend, context_length)
        loaded = local_sources.Sources(sources, spec_fields, cors_origin or (), substitutes)
        run_locally(loaded, host, port, substitutes, memory, output)


@user_commands.command()
def pull(
    sources: Sources, quantization: Quantization = None, backend: Backend = None, output: Output = OutputFormat.text
) -> None:
    """Download and convert models without serving them, so that `run` needs no network."""
    with report_errors(required_extra="serving"):
        from modelserver_cli.commands.pull import pull_models
        from modelserver_cli.manifests import load_for_this_machine

        resources = []
        for source in sources:
            resources += load_for_this_machine(source, _spec_fields(quantization, backend, None))
        pull_models(resources, output)


@user_commands.command()
def deploy(
    source: Source,
    name: Annotated[
        str | None, typer.Option(help="Only with MODEL: the resource's name. Default: derived from the model's name.")
    ] = None,
    quantization: Quantization = None,
    backend: Backend = None,
    context_length: ContextLength = None,
    replicas: Annotated[int | None, typer.Option(help="Only with MODEL: the number of replicas.")] = None,
    storage: Annotated[
        str | None,
        typer.Option(help="Only with MODEL: cache the weights on a PersistentVolumeClaim of this size, such as 20Gi."),
    ] = None,
    secret: Annotated[
        str | None, typer.Option(help="Only with MODEL: a Secret with download credentials, such as HF_TOKEN.")
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Print the manifest instead of applying it.")] = False,
    timeout: Annotated[
        float, typer.Option(min=0, help="How many seconds to wait for the model to become ready.")
    ] = 3600,
    namespace: Namespace = None,
    context: Context = None,
    kubeconfig: Kubeconfig = None,
    output: Output = OutputFormat.text,
) -> None:
    """Deploy a model to a cluster, and wait until it is ready."""
    with report_errors():
        from modelserver_cli.commands.deploy import apply_and_wait, manifest_to_apply
        from modelserver_cli.kubectl import Kubectl
        from modelserver_cli.manifests import load_resources
        from modelserver_cli.terminal.output import print_objects

        spec_fields = _spec_fields(quantization, backend, context_length)
        spec_fields["replicas"] = replicas
        if storage is not None:
            spec_fields["storage"] = {"size": storage}
        if secret is not None:
            spec_fields["download"] = {"secretRef": {"name": secret}}
        manifests = [manifest_to_apply(resource, namespace) for resource in load_resources(source, name, spec_fields)]
        if dry_run:
            print_objects(manifests, as_json=output == OutputFormat.json)
            return
        exit_code = apply_and_wait(manifests, Kubectl(namespace, context, kubeconfig), timeout, output)
        raise typer.Exit(exit_code)


@user_commands.command()
def status(
    name: Annotated[
        str | None, typer.Argument(help="The ModelServer's name. Default: all of them in the namespace.")
    ] = None,
    all_namespaces: Annotated[
        bool, typer.Option("--all-namespaces", "-A", help="List the models in all namespaces.")
    ] = False,
    namespace: Namespace = None,
    context: Context = None,
    kubeconfig: Kubeconfig = None,
    output: Output = OutputFormat.text,
) -> None:
    """Show a model's status, and what to do next."""
    with report_errors():
        from modelserver_cli.commands.status import show_status
        from modelserver_cli.kubectl import Kubectl

        kubectl = Kubectl(namespace, context, kubeconfig)
        exit_code = show_status(kubectl, name, all_namespaces, output)
        raise typer.Exit(exit_code)


@user_commands.command()
def rollout(
    action: Annotated[RolloutAction, typer.Argument()],
    name: Annotated[str, typer.Argument(help="The ModelServer's name.")],
    namespace: Namespace = None,
    context: Context = None,
    kubeconfig: Kubeconfig = None,
    output: Output = OutputFormat.text,
) -> None:
    """Pause, resume, promote or abort a model's rollout.

    pause holds a canary at its step, and resume lets it go on. promote skips the remaining steps. abort goes back to
    the last good revision.
    """
    with report_errors():
        from modelserver_cli.commands.rollout import steer_rollout
        from modelserver_cli.kubectl import Kubectl

        steer_rollout(Kubectl(namespace, context, kubeconfig), action, name, output)


@user_commands.command()
def chat(
    target: Annotated[
        str | None,
        typer.Argument(
            metavar="[NAME|URL]",
            help="A model under a local `run` or on the cluster, or a server's address. Default: the local `run`.",
        ),
    ] = None,
    model: Annotated[
        str | None, typer.Option(help="Which of a server's models to talk to. Default: its first that can chat.")
    ] = None,
    adapter: Annotated[str | None, typer.Option(help="One of spec.adapters, to answer with.")] = None,
    image: Annotated[
        list[Path] | None,
        typer.Option(exists=True, dir_okay=False, help="A picture for the first message. Repeatable."),
    ] = None,
    system: Annotated[str | None, typer.Option(help="The system prompt.")] = None,
    max_tokens: Annotated[int | None, typer.Option(min=1, help="The maximum number of tokens in each answer.")] = None,
    api_key: Annotated[
        str | None, typer.Option(envvar="MODELSERVER_API_KEY", help="The API key, if the model sets spec.auth.")
    ] = None,
    namespace: Namespace = None,
    context: Context = None,
    kubeconfig: Kubeconfig = None,
    output: Output = OutputFormat.text,
) -> None:
    """Chat with a model. Each line is one message, and `/image FILE` adds a picture to the next."""
    with report_errors():
        from modelserver_cli.commands.chat import ChatOptions, run_chat
        from modelserver_cli.commands.chat_endpoints import find_endpoint
        from modelserver_cli.kubectl import Kubectl

        kubectl = Kubectl(namespace, context, kubeconfig)
        endpoint = find_endpoint(target, adapter or model, kubectl, api_key)
        run_chat(endpoint, ChatOptions(system, max_tokens, image or ()), output)


@user_commands.command()
def plan(
    source: Source,
    quantization: Quantization = None,
    backend: Backend = None,
    context_length: ContextLength = None,
    output: Output = OutputFormat.text,
) -> None:
    """Estimate a model's memory, cores and disk without downloading it."""
    with report_errors(required_extra="serving"):
        from modelserver_cli.commands.plan import show_plan
        from modelserver_cli.manifests import load_for_this_machine

        resources = load_for_this_machine(source, _spec_fields(quantization, backend, context_length))
        show_plan(resources, output)


@user_commands.command()
def render(
    source: Source,
    registry: Annotated[
        str, typer.Option(help="The registry of the images, as in the Helm value image.registry.")
    ] = "localhost",
    namespace: Namespace = None,
    output: Output = OutputFormat.yaml,
) -> None:
    """Print the Kubernetes objects that the operator would create."""
    with report_errors(required_extra="serving"):
        from modelserver_cli.commands.render import render_objects
        from modelserver_cli.manifests import load_resources
        from modelserver_cli.terminal.output import print_objects

        objects = []
        for resource in load_resources(source):
            objects += render_objects(resource, namespace, registry)
        print_objects(objects, as_json=output == OutputFormat.json)


@user_commands.command()
def cache(
    action: Annotated[CacheAction, typer.Argument()] = CacheAction.list,
    model: Annotated[
        str | None, typer.Argument(help="For remove: a model, such as org/repo:Q4_K_M, or its name in the list.")
    ] = None,
    days: Annotated[float, typer.Option(min=0, help="For prune: remove weights unused for this many days.")] = 30,
    output: Output = OutputFormat.text,
) -> None:
    """List, prune or remove the weights that `run` and `pull` have downloaded."""
    if (action == CacheAction.remove) != (model is not None):
        raise typer.BadParameter("`remove` takes one model, and the other actions take none.")
    with report_errors():
        from modelserver_cli.commands.cache import list_cache, prune_cache, remove_from_cache

        if model is not None:
            remove_from_cache(model, output)
        elif action == CacheAction.prune:
            prune_cache(days, output)
        else:
            list_cache(output)
