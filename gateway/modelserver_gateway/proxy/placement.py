"""Chooses the replica for each attempt at a request, by its side of a canary's split and by how it has fared so far."""

from modelserver_core.protocol.routes import PREFIX_ROUTED_PATHS, Route
from modelserver_gateway.proxy.messages import ProxyRequest
from modelserver_gateway.proxy.replica_monitor import ReplicaMonitor
from modelserver_gateway.proxy.suspicion import Suspicion
from modelserver_gateway.routing.load_balancer import Replica, pick_replica
from modelserver_gateway.routing.traffic_split import on_preferred_side

# Other requests take no turn in the split. Otherwise a client that counts tokens before each message could have all of
# its messages land on one side.
_SPLIT_PATHS = (
    *PREFIX_ROUTED_PATHS,
    Route.EMBEDDINGS.path,
    Route.RERANK.path,
    Route.OLLAMA_EMBED.path,
    Route.OLLAMA_EMBEDDINGS.path,
)


class Placement:
    """What one request has learnt about the replicas, and so which of them may get it next."""

    def __init__(self, request: ProxyRequest) -> None:
        self._request = request
        self._model = request.model
        self.prefers_canary = False
        self.suspicion = Suspicion()
        self.full: set[Replica] = set()
        """The replicas that have had no room for it since its last wait."""
        self.gave_up: set[Replica] = set()
        """The replicas that have abandoned it. They get it again only if no other can."""
        self.lack_response: set[Replica] = set()
        """The replicas that have not stored a response which it refers to."""
        self.refusals: dict[Replica, str] = {}
        """The replicas that will never resume its stream, each with the reason."""

    async def choose_side(self, monitor: ReplicaMonitor) -> None:
        """Decide between the model's own pods and its canary's, before the first attempt."""
        request = self._request
        model = self._model
        if request.path not in _SPLIT_PATHS or not model.has_serving_canary:
            return

        conversation = request.conversation
        is_on_canary = model.split.follow(conversation, model.facts.canary)
        if is_on_canary is None and conversation and conversation.earlier_keys:
            # Its last turn may have gone through another gateway a moment ago.
            await monitor.poll(model)
            is_on_canary = model.split.follow(conversation, model.facts.canary)
        if is_on_canary is None:
            is_on_canary = model.split.deal(model.facts.canary)
            model.split_counts["canary" if is_on_canary else "stable"] += 1
        self.prefers_canary = is_on_canary

    def candidates(self) -> list[Replica]:
        """Return the replicas that may get the request now."""
        if self.suspicion.must_take_turns and self._model.is_trying_suspect:
            return []
        spared = self._spared_replica()
        replicas = [replica for replica in self._eligible() if not replica.is_ejected and replica is not spared]
        replicas = [replica for replica in replicas if replica not in self.lack_response] or replicas
        replicas = [replica for replica in replicas if replica not in self.gave_up] or replicas
        return [replica for replica in on_preferred_side(replicas, self.prefers_canary) if replica not in self.full]

    def pick(self) -> Replica:
        """Pick one of the candidates, and note that it has the request's prompt and conversation."""
        request = self._request
        model = self._model
        replica = pick_replica(self.candidates(), request.block_hashes, model.facts.target_concurrency)
        replica.prefix_index.add(request.block_hashes)
        if request.conversation:
            model.split.remember(request.conversation.key, replica, model.facts.canary)
        return replica

    def is_refused_by_all(self) -> bool:
        """Tell whether the running replicas have all refused the stream, and no other is to be expected."""
        model = self._model
        # While a canary has traffic, lost pods are replaced on both sides.
        expects_replica = model.has_unready_pods or model.facts.canary.weight > 0
        has_refusal = any(replica in self.refusals for replica in model.replicas.values())
        return has_refusal and not self._eligible() and not expects_replica

    def may_find_response_elsewhere(self) -> bool:
        return any(replica not in self.lack_response and not replica.is_ejected for replica in self._eligible())

    def _eligible(self) -> list[Replica]:
        """Return the replicas that could take the request if they were healthy and had room."""
        # A canary without weight gets nothing but the rest of its own streams, which no other revision can finish.
        is_canarys_stream = self.prefers_canary and self._request.resume_log.has_frames
        allows_canary = self._model.facts.canary.weight > 0 or is_canarys_stream
        return [
            replica
            for replica in self._model.replicas.values()
            if replica not in self.refusals and (allows_canary or not replica.is_canary)
        ]

    def _spared_replica(self) -> Replica | None:
        """Return the healthy replica that a suspect must stay off. All suspects, at all gateways, spare the same."""
        if not self.suspicion.must_spare_a_replica:
            return None
        own_replicas = self._model.own_replicas
        if max(self._model.facts.wanted_replicas, len(own_replicas)) <= 1:
            return None
        healthy = [replica for replica in own_replicas if not replica.is_ejected]
        # One that has refused the request is safe from it anyway.
        return max(healthy, key=lambda replica: (replica in self.refusals, replica.url), default=None)
