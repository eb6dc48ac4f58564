"""The gauges that an InferencePool's endpoint picker reads."""

from prometheus_client.parser import text_string_to_metric_families

from tests.support.machine import eventually
from tests.support.scripted_engine import SLOW
from tests.support.scripted_server import scripted
from tests.support.server import user

USAGE = "vllm:kv_cache_usage_perc"


def gauges(server):
    families = text_string_to_metric_families(server.http.get("/metrics").text)
    return {sample.name: sample.value for family in families for sample in family.samples}


def test_cache_usage_counts_running_requests_and_not_finished_conversations():
    with scripted(maxConcurrency=1) as server:
        options = {"model": "test", "messages": user(SLOW), "stream": True, "extra_body": {"ignore_eos": True}}
        with server.openai.chat.completions.create(**options), server.openai.chat.completions.create(**options):
            busy = eventually(lambda: (now := gauges(server))[USAGE] and now)
        assert 0 < busy[USAGE] == busy["modelserver_kv_cache_usage"] <= 1
        assert (busy["vllm:num_requests_running"], busy["vllm:num_requests_waiting"]) == (1, 1)

        idle = eventually(lambda: not (now := gauges(server))[USAGE] and now)
        assert idle["modelserver_cache_used_tokens"] > 0
        assert {"vllm:cache_config_info", "vllm:lora_requests_info"} <= idle.keys()
