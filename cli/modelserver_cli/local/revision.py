"""One version of a model's spec under `run`, with its weights and its replicas."""

import tempfile
from collections.abc import Callable

from modelserver_cli.local.keeper import stop_process
from modelserver_cli.local.node import Node
from modelserver_cli.local.replicas import LocalReplica
from modelserver_cli.local.reports import read_problem, read_report
from modelserver_cli.local.server import adapter_list
from modelserver_cli.local.subprocesses import start_child
from modelserver_core import names
from modelserver_core.process import logs
from modelserver_core.protocol.description import Description
from modelserver_core.sizing.resolution import Resolution
from modelserver_core.spec.quantity import parse_quantity
from modelserver_core.spec.resource import ModelServer, Spec
from modelserver_core.spec.status import ModelServerError
from modelserver_gateway.routing.catalog import Model
from modelserver_operator.manifests import resolve_job
from modelserver_operator.manifests.pod import spec_for_containers
from modelserver_operator.manifests.resources import PodResources, compute_resources
from modelserver_serving.weights.cache import default_cache_folder
from modelserver_serving.weights.obtain import hold


class Revision:
    """Fetches and measures its weights as soon as it is made. Replicas can be started once it `is_prepared`."""

    def __init__(self, node: Node, model: Model, resource: ModelServer) -> None:
        self.resource = resource
        self.is_prepared = False
        self.memory = 0
        """The bytes that one replica needs, as the operator would request them."""
        self.description: Description | None = None
        self._node = node
        self._model = model
        self._manifest_line = resource.model_dump_json(exclude_unset=True, exclude={"spec": {"adapters"}}).encode()
        self._started: list[LocalReplica] = []
        self._preparation_problem: str | None = None
        self._release_weights: Callable[[], None] = lambda: None
        self._preparing = node.start_task(self._prepare())

    @property
    def processes(self) -> list[LocalReplica]:
        """The replicas that take memory, which the retired ones do until their answers are done."""
        return [replica for replica in self._started if not replica.has_ended]

    @property
    def replicas(self) -> list[LocalReplica]:
        return [replica for replica in self.processes if not replica.is_retired]

    @property
    def ready_replicas(self) -> list[LocalReplica]:
        return [replica for replica in self.replicas if replica.ready_at is not None]

    @property
    def problem(self) -> str | None:
        """Why it cannot serve."""
        if self.ready_replicas:
            return None
        problems = [self._preparation_problem, *(replica.problem for replica in self._started)]
        return next(filter(None, problems), None)

    def can_serve(self, resource: ModelServer) -> bool:
        """Tell whether an edit leaves the replicas as they are, by the same fields as on a cluster."""
        return _intent(resource) == _intent(self.resource)

    def update(self, resource: ModelServer) -> None:
        """Take an edit that it `can_serve`."""
        self.resource = resource
        for replica in self.replicas:
            replica.set_adapters(adapter_list(resource.spec))

    def start_replica(self) -> None:
        adapters = adapter_list(self.resource.spec)
        replica = LocalReplica(
            self._node, self._model, self._manifest_line, adapters, lambda: bool(self.ready_replicas)
        )
        self._started = [*self.processes, replica]

    def scale_down(self, count: int) -> None:
        for replica in self.replicas[count:]:
            replica.retire()

    def retire(self) -> None:
        self._preparing.cancel()
        self._release_weights()
        self.scale_down(0)

    async def _prepare(self) -> None:
        spec = self.resource.spec
        try:
            resolution = resolve_job.REMOTE if spec.remote else await self._fetch_and_measure()
            resources = compute_resources(spec, resolution, cache_size=None, has_ephemeral_cache=False)
            if not spec.remote:
                self._release_weights = hold(spec.for_weights, default_cache_folder())
        except (ModelServerError, OSError, ValueError) as error:
            self._preparation_problem = str(error)
            return
        self.memory = _memory_of_a_replica(spec, resources)
        self.description = _expected_description(spec, resolution, resources)
        self.is_prepared = True

    async def _fetch_and_measure(self) -> Resolution:
        with tempfile.TemporaryFile() as report:
            variables = {logs.MODEL_VARIABLE: self._model.facts.id}
            process = await start_child(
                "prepare", str(report.fileno()), descriptors=[report.fileno()], variables=variables
            )
            try:
                assert process.stdin is not None
                process.stdin.write(self._manifest_line + b"\n")
                exit_status = await process.wait()
            finally:
                await stop_process(process)
            if exit_status != 0:
                raise ModelServerError("LoadFailed", read_problem(report, exit_status))
            return Resolution.model_validate_json(read_report(report))


def _intent(resource: ModelServer) -> object:
    return spec_for_containers(resource.spec), resource.metadata.annotations.get(names.RESTART_ANNOTATION)


def _memory_of_a_replica(spec: Spec, resources: PodResources) -> int:
    containers = [resources.server]
    if spec.sharding or spec.sidecar:
        containers += [resources.worker_or_sidecar] * (spec.sharding.workers if spec.sharding else 1)
    return int(sum(parse_quantity(container["requests"]["memory"]) for container in containers))


def _expected_description(spec: Spec, resolution: Resolution, resources: PodResources) -> Description:
    """Describe a model from its headers, until a replica has said more."""
    return Description(
        task=(resolution.own_task or "generate") if spec.task == "auto" else spec.task,
        backend=resolution.resolved.backend,
        context_length=resources.status.context_length or 0,
        reads_images=bool(resolution.resolved.reads_images),
    )
