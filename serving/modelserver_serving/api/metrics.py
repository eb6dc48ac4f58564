"""A replica's Prometheus metrics. No label holds anything that a client has chosen."""

import time
from collections.abc import AsyncIterator, Callable, Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector, disable_created_metrics
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from modelserver_core.histogram_buckets import SECONDS, TOKEN_SECONDS
from modelserver_core.spec.adapters import MAX_ADAPTERS
from modelserver_serving.backends.base import Generation, ServedModel
from modelserver_serving.chat.reply import Update, Usage

# Our cache has no blocks. This is the step in which the picker then compares prompts.
_PICKER_BLOCK_TOKENS = 16


class Metrics:
    """The registry, and the metrics that requests update."""

    def __init__(self, model: ServedModel) -> None:
        disable_created_metrics()
        self._model_id = model.id
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        self.registry.register(_ModelCollector(model))

        self._requests = Counter(
            "modelserver_requests", "Requests that have ended.", ["model", "route", "outcome"], registry=self.registry
        )
        self._prompt_tokens = self._counter("modelserver_prompt_tokens", "Prompt tokens.")
        self._cached_tokens = self._counter("modelserver_cached_tokens", "Prompt tokens found in the prefix cache.")
        self._generated_tokens = self._counter("modelserver_generated_tokens", "Generated tokens.")
        self.time_to_first_token = self._histogram(
            "modelserver_time_to_first_token_seconds", "Time from a request's arrival to its first token.", SECONDS
        )
        self.time_per_token = self._histogram(
            "modelserver_time_per_token_seconds", "Each answer's mean time per token, after its first.", TOKEN_SECONDS
        )

    def count_request(self, route: str, outcome: str, usage: Usage) -> None:
        self._requests.labels(self._model_id, route, outcome).inc()
        self._prompt_tokens.inc(usage.prompt_tokens)
        self._cached_tokens.inc(max(0, usage.cached_tokens))
        self._generated_tokens.inc(usage.completion_tokens)

    def _counter(self, name: str, description: str) -> Counter:
        return Counter(name, description, ["model"], registry=self.registry).labels(self._model_id)

    def _histogram(self, name: str, description: str, buckets: tuple[float, ...]) -> Histogram:
        return Histogram(name, description, ["model"], registry=self.registry, buckets=buckets).labels(self._model_id)


class _ModelCollector(Collector):
    """The metrics that are read from the model at each scrape."""

    def __init__(self, model: ServedModel) -> None:
        self._model = model

    def collect(self) -> Iterator[Metric]:
        model = self._model
        details = model.details()
        running = details.get("slots", {}).get("busy", 0)
        yield self._gauge("modelserver_ready", "Whether the replica can serve.", model.state == "ok")
        yield self._gauge("modelserver_requests_running", "Generations that are being decoded.", running)
        yield self._gauge("modelserver_requests_waiting", "Generations in the queue.", model.open_requests - running)
        kv_cache_usage = details.get("cache_active_tokens", 0) / (details.get("cache_tokens") or 1)
        yield self._gauge(
            "modelserver_kv_cache_usage", "The share of the KV cache that running requests hold.", kv_cache_usage
        )
        yield from self._for_endpoint_picker(running, kv_cache_usage, details.get("cache_tokens", 0))

        # Only our own engine reports these.
        if (used := details.get("cache_used_tokens")) is not None:
            yield self._gauge("modelserver_cache_used_tokens", "Tokens in the KV cache, running and idle.", used)
        if (capacity := details.get("cache_tokens")) is not None:
            yield self._gauge("modelserver_cache_capacity_tokens", "Tokens that the KV cache can hold.", capacity)
        if (parked := details.get("parked_tokens")) is not None:
            yield self._gauge("modelserver_parked_tokens", "Tokens of idle conversations outside the KV cache.", parked)
        if (restored := details.get("restored_tokens")) is not None:
            yield self._counter("modelserver_restored_tokens", "Prompt tokens restored from parking.", restored)
        if (encoded := details.get("encoded_images")) is not None:
            yield self._counter("modelserver_encoded_images", "Images that the model has encoded.", encoded)
        if (restarts := details.get("restarts")) is not None:
            yield self._counter("modelserver_engine_restarts", "Restarts of the engine.", restarts)

        upstream_up = GaugeMetricFamily(
            "modelserver_upstream_up", "Whether an upstream is up, by its index.", labels=["model", "upstream"]
        )
        for index, upstream in enumerate(details.get("upstreams", ())):
            upstream_up.add_metric([model.id, str(index)], upstream["state"] in ("healthy", "resting"))
        yield upstream_up

    def _for_endpoint_picker(self, running: int, kv_cache_usage: float, cache_tokens: int) -> Iterator[Metric]:
        """Repeat some gauges under vLLM's names, which an InferencePool's endpoint picker reads by default."""
        model = self._model
        yield self._gauge("vllm:num_requests_running", "As modelserver_requests_running.", running)
        yield self._gauge(
            "vllm:num_requests_waiting", "As modelserver_requests_waiting.", model.open_requests - running
        )
        yield self._gauge("vllm:kv_cache_usage_perc", "As modelserver_kv_cache_usage.", kv_cache_usage)

        cache = GaugeMetricFamily(
            "vllm:cache_config_info", "The KV cache's size.", labels=["block_size", "num_gpu_blocks"]
        )
        cache.add_metric([str(_PICKER_BLOCK_TOKENS), str(cache_tokens // _PICKER_BLOCK_TOKENS)], 1)
        yield cache
        # The picker prefers a pod that lists an adapter as running, and takes the series with the latest time.
        labels = ["max_lora", "running_lora_adapters", "waiting_lora_adapters"]
        adapters = GaugeMetricFamily("vllm:lora_requests_info", "The loaded adapters.", labels=labels)
        loaded = model.names[1:] if model.spec.allows_adapters else []
        adapters.add_metric([str(MAX_ADAPTERS), ",".join(loaded), ""], time.time())
        yield adapters

    def _counter(self, name: str, description: str, value: float) -> Metric:
        counter = CounterMetricFamily(name, description, labels=["model"])
        counter.add_metric([self._model.id], value)
        return counter

    def _gauge(self, name: str, description: str, value: float) -> Metric:
        gauge = GaugeMetricFamily(name, description, labels=["model"])
        gauge.add_metric([self._model.id], value)
        return gauge


class TimedGeneration(Generation):
    """Wraps a generation to measure its time to first token and its time per token."""

    def __init__(self, generation: Generation, metrics: Metrics, on_first_token: Callable[[], None]) -> None:
        self.size = generation.size
        self.usage = generation.usage
        self._generation = generation
        self._metrics = metrics
        self._on_first_token = on_first_token

    async def updates(self) -> AsyncIterator[Update]:
        first_token_at = None
        async for update in self._generation.updates():
            if first_token_at is None:
                first_token_at = time.perf_counter()
                self._on_first_token()
            yield update
        if first_token_at is None:
            return
        tokens_per_choice = self.usage.completion_tokens / self.size
        if tokens_per_choice > 1:
            decode_seconds = time.perf_counter() - first_token_at
            self._metrics.time_per_token.observe(decode_seconds / (tokens_per_choice - 1))
