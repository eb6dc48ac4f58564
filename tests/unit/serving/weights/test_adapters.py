from modelserver_core.protocol.adapters import AdapterList, FetchedAdapters, WantedAdapter
from modelserver_core.spec.adapters import Adapter
from modelserver_serving.weights.adapter_holds import AdapterHolds
from modelserver_serving.weights.adapters import obtain_adapter
from modelserver_serving.weights.cache import Cache
from modelserver_serving.weights.resolve import resolve
from tests.support.hub import COMMIT
from tests.support.models import GGUF, spec_of


def wanted(source, pin=None):
    return WantedAdapter.of(Adapter(name="sql", model=source)).model_copy(update={"pin": pin})


def publish(hub, repo):
    hub.add(repo, {"adapter_config.json": b"{}", "adapter_model.safetensors": repo.encode(), "optimizer.pt": b"big"})


def test_pinned_adapter_comes_from_the_cache_while_its_source_is_down(hub, cache_folder):
    publish(hub, "org/sql")
    first = obtain_adapter(wanted("org/sql"), cache_folder, in_pod=True)
    assert (first.pin, len(hub.downloads())) == (COMMIT, 2)
    hub.is_down = True
    assert obtain_adapter(wanted("org/sql", COMMIT), cache_folder, in_pod=True) == first


def test_server_keeps_only_the_last_two_versions_from_being_pruned(hub, cache_folder):
    cache = Cache(cache_folder)
    holds = AdapterHolds(cache)

    def kept():
        cache.prune(idle_seconds=-1)
        return sorted(entry.folder.parent.name for entry in cache.entries())

    for repo in ("org/v1", "org/v2", "org/v3"):
        publish(hub, repo)
        fetched = obtain_adapter(wanted(repo), cache_folder, in_pod=True)
        holds.follow(AdapterList(adapters=[wanted(repo)]), FetchedAdapters(adapters=[fetched]))
    assert kept() == ["v2", "v3"]
    holds.follow(AdapterList(), FetchedAdapters())
    assert kept() == []


def test_model_beside_an_unreadable_projector_resolves_as_text_only(hub):
    hub.add("org/model", {"model.gguf": GGUF, "mmproj-f16.gguf": b"version https://git-lfs.github.com/spec/v1"})
    assert resolve(spec_of("org/model")).resolved.reads_images is None
