"""`modelserver cache`."""

import json
import os

import yaml

from modelserver_serving.weights.cache import Cache
from modelserver_serving.weights.obtain import obtain
from tests.support.models import no_progress, spec_of


def test_cache_lists_by_name_and_prunes_what_is_old_and_not_in_use(modelserver, hub, tmp_path):
    cache_folder = tmp_path / "cache"

    def download(repo, in_use=False):
        hub.add(repo, {"model.gguf": b"GGUF" + bytes(9000)})
        obtain(spec_of(repo), cache_folder, no_progress, holds=in_use)

    download("org/old")
    download("org/held", in_use=True)
    # Both were last used in 1970.
    for path in Cache(cache_folder).root.rglob("*"):
        os.utime(path, (1, 1))
    download("org/new")

    pruned = json.loads(modelserver("cache", "prune", "-o", "json"))
    assert [entry["model"] for entry in pruned] == ["hf://org/old@main"]
    _header, *rows, _total = modelserver("cache").splitlines()
    assert [row.split()[0] for row in rows] == ["hf://org/held@main", "hf://org/new@main"]
    assert yaml.safe_load(modelserver("cache", "-o", "yaml")) == json.loads(modelserver("cache", "-o", "json"))


def test_remove_takes_one_model_and_leaves_what_others_need_or_use(modelserver, hub, tmp_path):
    def listed():
        return sorted(entry["model"] for entry in json.loads(modelserver("cache", "-o", "json")))

    hub.add("org/a", {"m-Q4_0.gguf": b"GGUF4", "m-Q8_0.gguf": b"GGUF8"})
    hub.add("org/a-held", {"m.gguf": b"GGUF"})
    own_file = tmp_path / "own/m.gguf"
    own_file.parent.mkdir()
    own_file.write_bytes(b"GGUF")
    for model in ("org/a:Q4_0", "org/a:Q8_0", "org/a-held", own_file):
        obtain(spec_of(model), tmp_path / "cache", no_progress, holds=model == "org/a-held")

    assert "is not in the cache" in modelserver("cache", "remove", "", exit_code=1)
    modelserver("cache", "remove", "hf.co/org/a:q4_0")
    assert listed() == ["hf://org/a-held@main", "hf://org/a@main Q8_0"]
    modelserver("cache", "remove", "org/a")
    assert "is not in the cache" in modelserver("cache", "remove", "org/a", exit_code=1)
    assert "is in use" in modelserver("cache", "remove", "org/a-held", exit_code=1)
    assert "is not in the cache" in modelserver("cache", "remove", own_file, exit_code=1)
    assert own_file.exists()
    assert listed() == ["hf://org/a-held@main"]
