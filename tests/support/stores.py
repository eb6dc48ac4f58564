"""Real stores: an S3 server (SeaweedFS), Azure's own emulator (Azurite), and a registry (Distribution)."""

import base64
import contextlib
import gzip
import hashlib
import io
import json
import socket
import subprocess
import tarfile
from pathlib import Path

import botocore.session
import httpx2
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from tests.support.machine import DEV_CACHE, eventually, tool, unavailable

ACCESS_KEY = "test-user"
SECRET_KEY = "test-secret-key"
_OCI_IMAGE = "application/vnd.oci.image"


def free_ports(host, count):
    with contextlib.ExitStack() as held:
        listeners = [held.enter_context(socket.create_server((host, 0))) for _ in range(count)]
        return [listener.getsockname()[1] for listener in listeners]


@contextlib.contextmanager
def running(program, arguments, folder, **options):
    """Run a program in `folder` for the duration of the block."""
    with (folder / "log").open("wb") as log:
        process = subprocess.Popen([program, *arguments], cwd=folder, stdout=log, stderr=log, **options)
    try:
        yield
    finally:
        process.kill()
        process.wait()


class S3:
    """A client for an S3 server with one bucket, `models`. `environment` holds the variables that reach it."""

    def __init__(self, url):
        self.environment = {
            "AWS_ENDPOINT_URL": url,
            "AWS_ACCESS_KEY_ID": ACCESS_KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        keys = {"aws_access_key_id": ACCESS_KEY, "aws_secret_access_key": SECRET_KEY}
        config = Config(retries={"max_attempts": 0}, request_checksum_calculation="when_required")
        self.client = botocore.session.get_session().create_client(
            "s3", "us-east-1", endpoint_url=url, config=config, **keys
        )

    def put(self, key, content):
        self.client.put_object(Bucket="models", Key=key, Body=content)

    def is_up(self):
        with contextlib.suppress(BotoCoreError, ClientError):
            self.client.create_bucket(Bucket="models")
        with contextlib.suppress(BotoCoreError, ClientError):
            self.put("is-up", b"yes")
            return True
        return False


@contextlib.contextmanager
def s3_server(folder, host="127.0.0.1", is_public=False):
    """Run SeaweedFS with its data in `folder`, and yield an `S3` for it."""
    user = {"name": "test", "credentials": [{"accessKey": ACCESS_KEY, "secretKey": SECRET_KEY}], "actions": ["Admin"]}
    anyone = [{"name": "anonymous", "actions": ["Read", "List"]}] if is_public else []
    (folder / "s3.json").write_text(json.dumps({"identities": [user, *anyone]}))
    port_flags = []
    for service in ("s3", "master", "volume", "filer"):
        port_flags += [f"-{service}.port", f"-{service}.port.grpc"]
    ports = dict(zip(port_flags, free_ports(host, len(port_flags)), strict=True))
    arguments = ["server", "-s3", "-s3.config=s3.json", "-dir=.", f"-ip={host}", f"-ip.bind={host}"]
    arguments += ["-master.telemetry=false", "-master.volumeSizeLimitMB=512", "-s3.port.iceberg=0"]
    arguments += [f"{flag}={port}" for flag, port in ports.items()]
    with running(tool("weed"), arguments, folder):
        server = S3(f"http://{host}:{ports['-s3.port']}")
        eventually(server.is_up, 120, 0.5)
        yield server


AZURE_ACCOUNT = "tests"
AZURE_KEY = base64.b64encode(b"not a real key").decode()


@contextlib.contextmanager
def azure_server(folder):
    """Run Azurite, and yield its connection string."""
    azurite = DEV_CACHE / "azurite/node_modules/.bin/azurite-blob"
    if not azurite.exists():
        unavailable("Azurite is not installed: run scripts/test-tools")
    [port] = free_ports("127.0.0.1", 1)
    arguments = [
        azurite,
        "--blobPort",
        str(port),
        "--inMemoryPersistence",
        "--disableTelemetry",
        "--skipApiVersionCheck",
    ]
    with running(
        DEV_CACHE / "agents/bin/node", arguments, folder, env={"AZURITE_ACCOUNTS": f"{AZURE_ACCOUNT}:{AZURE_KEY}"}
    ):
        eventually(lambda: "successfully listens" in (folder / "log").read_text(), 120)
        yield f"AccountName={AZURE_ACCOUNT};AccountKey={AZURE_KEY};BlobEndpoint=http://127.0.0.1:{port}/{AZURE_ACCOUNT}"


class Registry:
    """A client that pushes to a registry. `login` is a Docker config.json with which to pull from it."""

    def __init__(self, host):
        self.host = host
        self.login = json.dumps({"auths": {host: {"username": "me", "password": "hunter2"}}})
        self._http = httpx2.Client(base_url=f"http://{host}/v2/", headers={"Authorization": "Bearer any"}, timeout=120)

    def is_up(self):
        with contextlib.suppress(httpx2.RequestError):
            return self._http.get("").is_success
        return False

    def push(self, name, *layers):
        """Push layers from `file_layer` or `image_layer` as an image in an index, and return its reference."""
        image = {
            "mediaType": f"{_OCI_IMAGE}.manifest.v1+json",
            "config": self._push_blob(name, b"{}", f"{_OCI_IMAGE}.config.v1+json", {}),
            "layers": [self._push_blob(name, *layer) for layer in layers],
        }
        descriptor = self._push_manifest(name, None, image)
        descriptor["platform"] = {"os": "linux", "architecture": "amd64"}
        self._push_manifest(name, "v1", {"mediaType": f"{_OCI_IMAGE}.index.v1+json", "manifests": [descriptor]})
        return f"oci://{self.host}/{name}:v1"

    def _push_blob(self, name, content, media_type, annotations):
        descriptor = _descriptor(content, media_type) | {"annotations": annotations}
        upload = self._http.post(f"{name}/blobs/uploads/").headers["Location"]
        self._http.put(f"{upload}&digest={descriptor['digest']}", content=content).raise_for_status()
        return descriptor

    def _push_manifest(self, name, tag, manifest):
        content = json.dumps({"schemaVersion": 2, **manifest}).encode()
        descriptor = _descriptor(content, manifest["mediaType"])
        path = f"{name}/manifests/{tag or descriptor['digest']}"
        headers = {"Content-Type": manifest["mediaType"]}
        self._http.put(path, content=content, headers=headers).raise_for_status()
        return descriptor


def _descriptor(content, media_type):
    return {"mediaType": media_type, "size": len(content), "digest": f"sha256:{hashlib.sha256(content).hexdigest()}"}


def file_layer(name, content):
    """Return a layer that is a single file, as `oras push` makes it: its content, media type and annotations."""
    return content, "application/vnd.oci.image.layer.v1.tar", {"org.opencontainers.image.title": name}


def tar_of(files):
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w") as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return packed.getvalue()


def image_layer(files):
    """Return a container image's layer: a gzipped tar of `files`."""
    return gzip.compress(tar_of(files), compresslevel=0), "application/vnd.oci.image.layer.v1.tar+gzip", {}


@contextlib.contextmanager
def registry_server(folder: Path, hub):
    """Run Distribution, and yield a `Registry` for it. It accepts any token, and `hub` trades one for the login."""
    host = hub.server_address[0]
    hub.add("registry/login", {"token": b'{"token": "any"}'})
    hub.tokens["registry/login"] = "Basic " + base64.b64encode(b"me:hunter2").decode()
    registry = Registry(f"{host}:{free_ports(host, 1)[0]}")
    settings = {
        "version": "0.1",
        "storage": {"filesystem": {"rootdirectory": str(folder / "data")}},
        "http": {"addr": registry.host},
        "auth": {"silly": {"realm": f"{hub.url}/registry/login/resolve/main/token", "service": "test"}},
    }
    (folder / "config.yml").write_text(json.dumps(settings))
    with running(tool("docker-registry"), ["serve", "config.yml"], folder):
        eventually(registry.is_up)
        yield registry
