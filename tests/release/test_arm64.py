"""Serves from the arm64 image under qemu."""

import json
import tarfile

import pytest

from tests.support.machine import ROOT, tool
from tests.support.manifests import manifest
from tests.support.models import weights
from tests.support.server import Server

# In a user namespace, Linux 6.7 and later keep a binfmt_misc of its own, so the machine's is left as it is.
ENTER = r"""
root=$1 qemu=$2; shift 2
mount -t binfmt_misc none /proc/sys/fs/binfmt_misc
printf '%s' ":arm64:M:18:\xb7\x00::$qemu:F" >/proc/sys/fs/binfmt_misc/register
for folder in dev proc sys; do mkdir -p "$root/$folder" && mount --rbind /$folder "$root/$folder"; done
exec chroot "$root" "$@"
"""


@pytest.fixture(scope="module")
def root(registry, tmp_path_factory):
    """The image's files."""
    folder = tmp_path_factory.mktemp("arm64")
    with tarfile.open(ROOT / "dist/serving-arm64.tar") as image:
        [contents] = json.load(image.extractfile("manifest.json"))
        assert json.load(image.extractfile(contents["Config"]))["architecture"] == "arm64"
        for layer in contents["Layers"]:
            with tarfile.open(fileobj=image.extractfile(layer)) as files:
                files.extractall(folder, filter="fully_trusted")
    (folder / "model.gguf").write_bytes(weights(quantization="q8_0").path.read_bytes())
    (folder / "model.json").write_text(json.dumps(manifest(model="/model.gguf", contextLength=256, maxConcurrency=1)))
    return folder


def test_every_native_library_is_for_arm64(root):
    machines = set()
    for file in (root / "opt/venv").rglob("*.so*"):
        with file.open("rb") as library:
            header = library.read(20)
        if header.startswith(b"\x7fELF"):
            machines.add(header[18])
    assert machines == {0xB7}
    assert len(list(root.rglob("site-packages/bin/libggml-cpu-armv*.so"))) == 8


@pytest.mark.parametrize(("processor", "variant"), [("cortex-a72", "armv8.0_1"), ("neoverse-n1", "armv8.2_2")])
def test_real_model_answers_with_the_variant_for_its_processor(root, processor, variant):
    isolated = ["unshare", "--user", "--map-root-user", "--mount", "bash", "-ec", ENTER, "-", root]
    command = [*isolated, tool("qemu-aarch64-static"), "/opt/venv/bin/modelserver", "run", "/model.json", "--port", "0"]
    environment = {"QEMU_CPU": processor, "HOME": "/tmp", "MODELSERVER_CACHE": "/tmp/cache", "PYTHONPATH": ""}
    with Server(command=command, env=environment) as server:
        answer = server.chat("What is the capital of France?", temperature=0, max_tokens=10)
        assert "Paris" in answer.choices[0].message.content
        assert any(f"libggml-cpu-{variant}.so" in mapping.path for mapping in server.engine().memory_maps())
