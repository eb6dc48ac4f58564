"""A real S3 server (SeaweedFS) and a real registry (Distribution), each on an address of the test's choosing."""

import base64
import contextlib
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

from tests.support.machine import DEV_CACHE, eventually, unavailable

ACCESS_KEY, SECRET_KEY = "test-user", "test-secret-key"


def free_ports(host, count):
    with contextlib.ExitStack() as held:
        return [held.enter_context(socket.create_server((host, 0))).getsockname()[1] for _ in range(count)]


@contextlib.contextmanager
def _running(name, arguments, folder):
    program = DEV_CACHE / "tools/bin" / name
    if not program.exists():
        unavailable(f"{name} is not installed: `make test` installs it where it can.")
    with (folder / "log").open("wb") as log:
        process = subprocess.Popen([program, *arguments], cwd=folder, stdout=log, stderr=log)
    try:
        yield
    finally:
        process.kill()
        process.wait()


class S3:
    """Has one bucket, `models`."""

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
def s3_server(folder, host="127.0.0.1"):
    user = {"name": "test", "credentials": [{"accessKey": ACCESS_KEY, "secretKey": SECRET_KEY}], "actions": ["Admin"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [user]}))
    names = [f"{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
    ports = free_ports(host, len(names))
    arguments = ["server", "-s3", "-s3.config=s3.json", "-dir=.", f"-ip={host}", f"-ip.bind={host}"]
    arguments += ["-master.telemetry=false", "-master.volumeSizeLimitMB=512", "-s3.port.iceberg=0"]
    with _running("weed", [*arguments, *(f"-{name}={port}" for name, port in zip(names, ports, strict=True))], folder):
        server = S3(f"http://{host}:{ports[0]}")
        eventually(server.is_up, 120, 0.5)
        yield server


class Registry:
    """It admits any token, and has them handed out by the Hub mirror, which asks for a login."""

    def __init__(self, host):
        self.host = host
        self.login = json.dumps({"auths": {host: {"username": "me", "password": "hunter2"}}})
        self._http = httpx2.Client(base_url=f"http://{host}/v2/", headers={"Authorization": "Bearer any"}, timeout=120)

    def is_up(self):
        with contextlib.suppress(httpx2.RequestError):
            return self._http.get("").is_success
        return False

    def push(self, name, *layers):
        """Each layer is its content, its media type and its annotations. Returns the reference, by way of an index."""
        kind = "application/vnd.oci.image"
        config = self._blob(name, b"{}", f"{kind}.config.v1+json", {})
        image = {"mediaType": f"{kind}.manifest.v1+json", "config": config}
        descriptor = self._manifest(name, None, image | {"layers": [self._blob(name, *layer) for layer in layers]})
        platform = {"platform": {"os": "linux", "architecture": "amd64"}}
        self._manifest(name, "v1", {"mediaType": f"{kind}.index.v1+json", "manifests": [descriptor | platform]})
        return f"oci://{self.host}/{name}:v1"

    def _blob(self, name, content, kind, annotations):
        descriptor = _described(content, kind) | {"annotations": annotations}
        upload = self._http.post(f"{name}/blobs/uploads/").headers["Location"]
        self._http.put(f"{upload}&digest={descriptor['digest']}", content=content).raise_for_status()
        return descriptor

    def _manifest(self, name, tag, manifest):
        content = json.dumps({"schemaVersion": 2, **manifest}).encode()
        descriptor = _described(content, manifest["mediaType"])
        path, headers = f"{name}/manifests/{tag or descriptor['digest']}", {"Content-Type": manifest["mediaType"]}
        self._http.put(path, content=content, headers=headers).raise_for_status()
        return descriptor


def _described(content, kind):
    return {"mediaType": kind, "size": len(content), "digest": f"sha256:{hashlib.sha256(content).hexdigest()}"}


def file_layer(name, content):
    """As `oras push` makes it."""
    return content, "application/vnd.oci.image.layer.v1.tar", {"org.opencontainers.image.title": name}


def image_layer(files):
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz", compresslevel=0) as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return packed.getvalue(), "application/vnd.oci.image.layer.v1.tar+gzip", {}


@contextlib.contextmanager
def registry_server(folder: Path, hub):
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
    with _running("docker-registry", ["serve", "config.yml"], folder):
        eventually(registry.is_up)
        yield registry
