"""Does for one model under `run` what the operator does on a cluster: it scales the model, and rolls out edits."""

import logging
import time
from collections.abc import Callable
from typing import Literal

from modelserver_cli.local.local_manifest import LocalIdentity, replica_count
from modelserver_cli.local.node import Node
from modelserver_cli.local.replicas import LocalReplica
from modelserver_cli.local.revision import Revision
from modelserver_cli.local.room import Room, Sleeper
from modelserver_cli.local.substitutes import can_sleep
from modelserver_core.spec.resource import ModelServer
from modelserver_core.spec.workload import Autoscaling, Rollout
from modelserver_gateway.routing.catalog import ModelFacts
from modelserver_operator.autoscaling.policy import LoadSample, ScalingPolicy

log = logging.getLogger(__name__)

State = Literal["loading", "ok", "sleeping", "waking", "restarting", "failed"]
FindRoom = Callable[["Deployment", int], Room]

_FIRST_RETRY_SECONDS = 10
_MAX_RETRY_SECONDS = 300


class Deployment:
    """One model. Its *stable* revision serves, and a *candidate* replaces that once it has loaded."""

    def __init__(self, node: Node, resource: ModelServer) -> None:
        self._node = node
        self._identity = LocalIdentity(has_api_keys=node.options.substitutes.api_keys is not None)
        self._resource = self._identity.localize(resource)
        """The last version that has served or, if none has, the latest."""
        self.model = node.gateway.catalog.put(ModelFacts.of(self._resource.as_given()))
        self.id = self.model.facts.id
        self.edit_problem: str | None = None
        """Why the last edit was not applied."""
        self._stable: Revision | None = None
        self._candidate: Revision | None = None
        self._retired: list[Revision] = []
        self._policy = ScalingPolicy(0, time.monotonic())
        self._last_sampled_use_at = 0.0
        self._retry_at = 0.0
        self._retry_seconds = _FIRST_RETRY_SECONDS

    @property
    def state(self) -> State:
        if self.model.problem:
            return "failed"
        if self._stable is None:
            return "loading"
        if self.model.replicas:
            return "ok"
        if self._policy.replicas == 0:
            return "sleeping"
        return "waking" if can_sleep(self._resource.spec) else "restarting"

    @property
    def is_settled(self) -> bool:
        """Whether it has come as far as it will: it has failed, or sleeps, or all its replicas are ready."""
        if self.model.problem:
            return True
        has_all_replicas = len(self.model.replicas) >= self._policy.replicas
        return self._stable is not None and self._candidate is None and has_all_replicas

    @property
    def last_used_at(self) -> float:
        """When its last request ended, by the monotonic clock."""
        replicas = self._stable.replicas if self._stable else []
        return max([self._last_sampled_use_at, *(replica.usage.last_used_at for replica in replicas)])

    @property
    def rollout(self) -> Rollout:
        """The settings of the latest version."""
        return (self._candidate.resource if self._candidate else self._resource).spec.rollout

    def must_recreate(self, lacks_room: Callable[[], bool]) -> bool:
        """Tell whether the latest version's strategy has the old replicas stop before a new one starts."""
        strategy = self.rollout.strategy
        return strategy == "Recreate" or (strategy == "Auto" and lacks_room())

    def processes(self) -> list[tuple[LocalReplica, int]]:
        """Return each replica that takes memory, and how much."""
        revisions = filter(None, [self._stable, self._candidate, *self._retired])
        return [(replica, revision.memory) for revision in revisions for replica in revision.processes]

    def as_sleeper(self, now: float) -> Sleeper | None:
        """Describe the model if it is awake and may sleep."""
        if not (self._stable and self._stable.replicas and can_sleep(self._resource.spec)):
            return None
        replicas = self._stable.replicas
        return Sleeper(
            self.id,
            memory=self._stable.memory * len(replicas),
            is_busy=any(replica.usage.in_flight for replica in replicas),
            last_used_at=self.last_used_at,
            has_just_woken=any(replica.has_just_woken(now) for replica in replicas),
        )

    def apply(self, edited: ModelServer, may_fall_back: bool = False) -> None:
        """Begin to roll out an edit. With `may_fall_back`, the present version is known to load."""
        resource = self._identity.localize(edited)
        self.edit_problem = None
        if self._candidate and self._candidate.can_serve(resource):
            self._candidate.update(resource)
            return
        self._retire(self._candidate)
        self._candidate = None
        if self._stable and self._stable.can_serve(resource):
            self._stable.update(resource)
            self._set_resource(resource)
            return
        if self._stable is None and not may_fall_back:
            self._set_resource(resource)
        self.model.problem = None
        self._candidate = Revision(self._node, self.model, resource)

    def remove(self) -> None:
        self._node.gateway.catalog.remove(self.id)
        self._retire(self._stable)
        self._retire(self._candidate)
        self._stable = self._candidate = None

    def sleep(self, now: float) -> None:
        """Go to sleep as soon as the open answers are done. The next request wakes it again."""
        assert self._stable is not None
        self._policy = ScalingPolicy(0, now)
        self._last_sampled_use_at = self.last_used_at
        self._stable.scale_down(0)
        self._publish_replicas()

    def reconcile(self, now: float, find_room: FindRoom) -> None:
        """Take the next step towards the replicas that the manifest and the load call for."""
        wanted = self._decide_replicas(now)
        self._settle_revisions(wanted, now)
        if self._candidate and self._candidate.is_prepared:
            self._roll_out(self._candidate, wanted, find_room)
        elif self._stable:
            self._scale(self._stable, wanted, find_room)
        self._publish_replicas()

    def _decide_replicas(self, now: float) -> int:
        """Ask the operator's scaling policy. All requests pass through this gateway, so it knows the whole load."""
        spec = self._resource.spec
        replicas = self._stable.replicas if self._stable else []
        requests = sum(replica.usage.in_flight for replica in replicas)
        last_used_at = now if requests else self.last_used_at
        is_waiter_verified = self._node.gateway.wait_queue.report().models.get(self.id)
        sample = LoadSample(
            requests=requests,
            is_active=last_used_at > self._last_sampled_use_at or is_waiter_verified is True,
            has_waiting_request=is_waiter_verified is False,
            has_no_ready_pod=not self.model.replicas,
        )
        self._last_sampled_use_at = last_used_at

        count = replica_count(spec)
        limits = {"min_replicas": 0 if can_sleep(spec) else count, "max_replicas": count}
        rules = (spec.autoscaling or Autoscaling(maxReplicas=count)).model_copy(update=limits)
        before = self._policy.replicas
        wanted = self._policy.update(sample, rules, may_sleep=True, now=now)
        if self._stable and (before == 0) != (wanted == 0):
            log.info("%s %s", self.id, "wakes up" if wanted else "is idle, and goes to sleep")
        idle_seconds = now - last_used_at
        self.model.sleeps_at = time.time() + rules.idle_seconds - idle_seconds if can_sleep(spec) else None
        return wanted

    def _settle_revisions(self, wanted: int, now: float) -> None:
        """Promote a candidate that has loaded, drop a revision that has failed, and try a failed model again."""
        self._retired = [revision for revision in self._retired if revision.processes]
        if self._stable and (problem := self._stable.problem):
            self._retire(self._stable)
            self._stable = None
            self._fail(problem, now)

        candidate = self._candidate
        if candidate is None:
            if self._stable is None and now >= self._retry_at:
                self._candidate = Revision(self._node, self.model, self._resource)
        elif problem := candidate.problem:
            self._retire(candidate)
            self._candidate = None
            if self._is_edit(candidate):
                self.edit_problem = problem
                log.error("The edit of %s is not applied, and it serves as before. %s", self.id, problem)
            else:
                self._fail(problem, now)
        elif candidate.ready_replicas or (candidate.is_prepared and not self._is_edit(candidate) and wanted == 0):
            self._retire(self._stable)
            self._stable, self._candidate = candidate, None
            self._set_resource(candidate.resource)
            self.model.problem = None

    def _is_edit(self, candidate: Revision) -> bool:
        """An edit must load before it replaces what has served, even if the model sleeps."""
        return not candidate.can_serve(self._resource)

    def _roll_out(self, candidate: Revision, wanted: int, find_room: FindRoom) -> None:
        """Start the candidate, beside the stable replicas or once they have stopped."""
        stable = self._stable
        if stable is None:
            self._scale_up(candidate, max(wanted, 1) if self._is_edit(candidate) else wanted, find_room)
            return
        if not candidate.replicas:
            if stable.processes and self._must_stop_first(stable, candidate, find_room):
                stable.scale_down(0)
                return
            self._scale_up(candidate, 1, find_room)
        # Once the stable replicas have stopped, none starts again unless the candidate fails.
        if stable.replicas:
            self._scale(stable, wanted, find_room)

    def _must_stop_first(self, stable: Revision, candidate: Revision, find_room: FindRoom) -> bool:
        is_already_stopping = not stable.replicas
        # A sidecar's engine listens on a fixed port.
        if is_already_stopping or candidate.resource.spec.sidecar:
            return True
        return self.must_recreate(lacks_room=lambda: find_room(self, candidate.memory) is Room.LACKING)

    def _scale(self, revision: Revision, count: int, find_room: FindRoom) -> None:
        revision.scale_down(count)
        self._scale_up(revision, count, find_room)

    def _scale_up(self, revision: Revision, count: int, find_room: FindRoom) -> None:
        """Start replicas. If no memory can be freed they start anyway, since the estimate is an upper bound."""
        if revision.resource.spec.sidecar and self.processes():
            return
        while len(revision.replicas) < count and find_room(self, revision.memory) is not Room.COMING:
            revision.start_replica()

    def _publish_replicas(self) -> None:
        """Tell the gateway which replicas may get requests."""
        ready = self._stable.ready_replicas if self._stable else []
        # The catalog takes replicas by their pod's id. Here the URL serves as the id.
        urls = {replica.url: replica.url for replica in ready}
        if urls.keys() != self.model.replicas.keys():
            self.model.set_replicas(urls)
        for replica in ready:
            replica.usage = self.model.replicas[replica.url]
            self._retry_seconds = _FIRST_RETRY_SECONDS
        if self._stable:
            if ready:
                self._stable.description = ready[0].description
            self.model.description = self._stable.description

    def _set_resource(self, resource: ModelServer) -> None:
        self._resource = resource
        self._node.gateway.catalog.put(ModelFacts.of(resource.as_given()))

    def _retire(self, revision: Revision | None) -> None:
        if revision:
            revision.retire()
            self._retired.append(revision)

    def _fail(self, problem: str, now: float) -> None:
        if problem != self.model.problem:
            log.error("%s did not start. %s", self.id, problem)
        self.model.problem = problem
        self.model.notify_change()
        self._policy = ScalingPolicy(0, now)  # A model that may sleep is loaded again only for another request.
        self._retry_at = now + self._retry_seconds
        self._retry_seconds = min(2 * self._retry_seconds, _MAX_RETRY_SECONDS)
