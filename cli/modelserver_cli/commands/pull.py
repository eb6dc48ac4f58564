"""`modelserver pull`: fills the weights cache without serving."""

import contextlib

from modelserver_cli.terminal.output import print_data, print_table
from modelserver_cli.terminal.output_format import OutputFormat
from modelserver_cli.terminal.progress import progress_for_terminal
from modelserver_core.process.logs import configure_logging
from modelserver_core.protocol.adapters import WantedAdapter
from modelserver_core.spec.resource import ModelServer
from modelserver_serving.weights.adapters import obtain_adapter
from modelserver_serving.weights.cache import default_cache_folder
from modelserver_serving.weights.obtain import obtain


def pull_models(resources: list[ModelServer], output: OutputFormat) -> None:
    """Download, verify and convert each model and its adapters, and print where they are."""
    configure_logging()
    cache = default_cache_folder()
    pulled = []
    for resource in resources:
        spec = resource.spec
        if spec.remote:
            continue
        with contextlib.closing(progress_for_terminal()) as progress:
            weights = obtain(spec.for_weights, cache, progress, preflight=True)
        pulled.append({"name": resource.metadata.name, "path": str(weights.path)})
        for adapter in spec.adapters:
            fetched = obtain_adapter(WantedAdapter.of(adapter), cache, in_pod=False)
            pulled.append({"name": adapter.name, "path": fetched.path})
    if output == OutputFormat.text:
        print_table((entry["name"], entry["path"]) for entry in pulled)
    else:
        print_data(pulled, output)
