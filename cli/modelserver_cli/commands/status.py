"""`modelserver status`: prints what each model is doing, and what to do next."""

import time
from dataclasses import asdict

from modelserver_cli.explanation import exit_code, explain
from modelserver_cli.kubectl import Kubectl
from modelserver_cli.terminal.output import print_data
from modelserver_cli.terminal.output_format import OutputFormat


def show_status(kubectl: Kubectl, name: str | None, all_namespaces: bool, output: OutputFormat) -> int:
    """Print the status of the model called `name`, or else of all models. Returns the exit code."""
    resources = [kubectl.get_model_server(name)] if name else kubectl.list_model_servers(all_namespaces)
    explanations = [explain(resource, time.time()) for resource in resources]
    if output != OutputFormat.text:
        objects = [asdict(explanation) for explanation in explanations]
        print_data(objects[0] if name else objects, output)
    elif explanations:
        print("\n".join(explanation.text() for explanation in explanations))
    else:
        print("There is no ModelServer here. Try `modelserver deploy MODEL`.")
    return exit_code(explanations)
