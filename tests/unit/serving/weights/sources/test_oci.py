"""The OCI source, against a real registry."""

import subprocess

import pytest

from modelserver_serving.weights.resolve import resolve
from tests.support.hub import Hub
from tests.support.machine import tool
from tests.support.models import GGUF, failure, spec_of
from tests.support.repositories import NEEDED_FILES, REPOSITORY, SAFETENSORS, files_in
from tests.support.stores import file_layer, image_layer, registry_server, tar_of

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def running_registry(tmp_path_factory):
    folder = tmp_path_factory.mktemp("registry")
    with Hub(folder / "hub") as token_server, registry_server(folder, token_server) as registry:
        yield registry


@pytest.fixture
def registry(running_registry, hub, monkeypatch):
    """The registry, with its login in the environment."""
    monkeypatch.setenv(".dockerconfigjson", running_registry.login)
    return running_registry


def test_artifact_gives_only_the_chosen_file(registry, get, small_ranges):
    model = registry.push("artifact", file_layer("a-Q4_0.gguf", GGUF + b"4"), file_layer("a-Q8_0.gguf", GGUF))
    assert files_in(get(model, quantization="q4_0").path.parent) == {"a-Q4_0.gguf": GGUF + b"4"}
    assert files_in(get(model).path.parent) == {"a-Q8_0.gguf": GGUF}
    assert "a-Q4_0.gguf, a-Q8_0.gguf" in failure(get, model, quantization="q6_k").message


def test_container_image_gives_the_model_as_its_last_layer_leaves_it(registry, get, tmp_path):
    base_files = {"etc/config.json": b"not JSON", "models/old.safetensors": SAFETENSORS, "../../evil.json": b"{}"}
    whiteout = {"models/.wh.old.safetensors": b""}
    model_files = {f"./models/{name}": content for name, content in REPOSITORY.items()}
    model = registry.push("team/image", image_layer(base_files), image_layer(whiteout | model_files))
    resolution = resolve(spec_of(model))
    assert resolution.parameters == 12

    registry.push("team/image", image_layer(base_files))  # The tag moves, and the pin does not.
    assert files_in(get(model, resolution.resolved.pin).path) == NEEDED_FILES
    assert not list(tmp_path.rglob("evil.json"))
    assert not list(tmp_path.rglob(".layers"))


def test_each_failure_has_its_reason(registry, get, monkeypatch):
    model = registry.push("empty", image_layer({"a.txt": b""}))
    assert failure(get, model).reason == "NotAModel"
    assert failure(get, model + "0").reason == "ModelNotFound"
    monkeypatch.setenv(".dockerconfigjson", registry.login.replace("hunter2", "hunter3"))
    assert failure(get, model).reason == "AccessDenied"


def test_zstd_layer_opens_and_a_damaged_one_is_no_model(registry, get):
    packed = subprocess.run([tool("zstd")], input=tar_of({"m/a.gguf": GGUF}), capture_output=True, check=True).stdout
    media_type = "application/vnd.oci.image.layer.v1.tar+zstd"
    model = registry.push("zstd", (packed, media_type, {}))
    assert get(model, resolve(spec_of(model)).resolved.pin).path.read_bytes() == GGUF
    assert failure(get, registry.push("damaged", (packed[:9] + bytes(600), media_type, {}))).reason == "NotAModel"


def docker_layer(kind, content):
    return content, f"application/vnd.docker.ai.{kind}", {}


def test_docker_model_has_its_configs_in_an_archive(registry, get):
    configs = {name: content for name, content in NEEDED_FILES.items() if not name.endswith(".safetensors")}
    shards = [docker_layer("safetensors", SAFETENSORS)] * 2
    others = [docker_layer("license", b"Free."), docker_layer("chat.template.jinja", b"{{ a }}")]
    model = registry.push("docker/st", *shards, docker_layer("vllm.config.tar", tar_of(configs)), *others)
    resolution = resolve(spec_of(model))
    assert resolution.parameters == 12
    assert files_in(get(model, resolution.resolved.pin).path) == NEEDED_FILES | {"chat_template.jinja": b"{{ a }}"}


def test_docker_model_keeps_its_parts_in_order_with_its_projector_and_template(registry, get):
    parts = [docker_layer("gguf.v3", GGUF + number) for number in (b"1", b"2")]
    others = [docker_layer("mmproj", GGUF + b"p"), docker_layer("chat.template.jinja", b"{{ a }}")]
    weights = get(registry.push("docker/gguf", *parts, *others))
    assert (weights.path.name, weights.projector.name) == ("model-00001-of-00002.gguf", "mmproj.gguf")
    assert files_in(weights.path.parent) == {
        "model-00001-of-00002.gguf": GGUF + b"1",
        "model-00001-of-00002.gguf.jinja": b"{{ a }}",
        "model-00002-of-00002.gguf": GGUF + b"2",
        "mmproj.gguf": GGUF + b"p",
    }
