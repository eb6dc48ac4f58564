"""Parses `spec.model` into a reference, which says where the weights are."""

import re
from dataclasses import dataclass
from urllib.parse import unquote, urlsplit

_REPO = r"[A-Za-z0-9][A-Za-z0-9_.-]*/[A-Za-z0-9_][A-Za-z0-9_.-]*"
# A quantization or, as Ollama allows, a GGUF file's name.
_TAG = r"[A-Za-z0-9_][A-Za-z0-9_.-]*"
_HUB = rf"hf://({_REPO})(?:@([^/:\s]+))?(?::({_TAG})|/([^\r\n]*))?"
_HUB_SHORTHAND = rf"({_REPO})(?::({_TAG}))?/?"
_HUB_WITHOUT_SCHEME = r"(?:hf|huggingface)[.]co/[^/\s]+/[^\r\n]+"
_HOST = r"(?:[A-Za-z0-9_.-]+|\[[0-9A-Fa-f:]+\])(?::[0-9]{1,5})?"
_URL = rf"https?://(?:[^/@?#\s\[\]]+@)?{_HOST}/[^\r\n]+"
_PATH = r"(?:/|\./|\.\./|~/)[^\r\n]*"
_BUCKET = r"(s3|gs|az)://([A-Za-z0-9][A-Za-z0-9_.-]*)(?:/([^\r\n]*))?"
_CLAIM = r"pvc://([a-z0-9](?:[a-z0-9.-]*[a-z0-9])?)(?:/([^\r\n]*))?"
_IMAGE = (
    rf"oci://(?:({_HOST})/)?([a-z0-9][a-z0-9_./-]*)(?::([A-Za-z0-9_][A-Za-z0-9_.-]*))?(?:@(sha256:[0-9a-f]{{64}}))?/?"
)
_HUB_HOSTS = ("huggingface.co", "www.huggingface.co", "hf.co")
_HUB_PAGE_PATH = re.compile(rf"/({_REPO})(?::({_TAG})|/(?:tree|blob|resolve)/([^/]+)(?:/(.*))?)?")

# The CRD uses this pattern too, so it keeps to the syntax that Go and Python share, and its groups have no names.
_ANY_FORM = "|".join([_HUB, _HUB_SHORTHAND, _HUB_WITHOUT_SCHEME, _URL, _BUCKET, _CLAIM, _IMAGE, _PATH])
REFERENCE_PATTERN = rf"^[ \t\r\n]*(?:{_ANY_FORM})[ \t\r\n]*$"


@dataclass(frozen=True)
class HubReference:
    """A Hugging Face repository, or a file or folder in it."""

    repo: str
    revision: str = "main"
    path: str = ""
    quantization: str | None = None

    def __str__(self) -> str:
        return f"hf://{self.repo}@{self.revision}/{self.path}".rstrip("/")


@dataclass(frozen=True)
class UrlReference:
    """The http(s) URL of a GGUF file."""

    url: str

    @property
    def path(self) -> str:
        return unquote(urlsplit(self.url).path)

    def __str__(self) -> str:
        """Return the URL without its user, password and query, any of which may be a credential."""
        parts = urlsplit(self.url)
        host = parts.netloc.rpartition("@")[2]
        return f"{parts.scheme}://{host}{parts.path}"


@dataclass(frozen=True)
class PathReference:
    """A local file or folder."""

    path: str

    def __str__(self) -> str:
        return self.path


@dataclass(frozen=True)
class S3Reference:
    """An object or a prefix in an S3 bucket."""

    bucket: str
    path: str = ""

    def __str__(self) -> str:
        return f"s3://{self.bucket}/{self.path}"


@dataclass(frozen=True)
class GcsReference:
    """An object or a prefix in a bucket of Google Cloud Storage."""

    bucket: str
    path: str = ""

    def __str__(self) -> str:
        return f"gs://{self.bucket}/{self.path}"


@dataclass(frozen=True)
class AzureReference:
    """A blob or a prefix in a container of Azure Blob Storage. The environment names the account."""

    container: str
    path: str = ""

    def __str__(self) -> str:
        return f"az://{self.container}/{self.path}"


@dataclass(frozen=True)
class ClaimReference:
    """A file or folder on a PersistentVolumeClaim."""

    claim: str
    path: str = ""

    def __str__(self) -> str:
        return f"pvc://{self.claim}/{self.path}"


@dataclass(frozen=True)
class ImageReference:
    """An image or an artifact in an OCI registry."""

    registry: str
    repository: str
    version: str
    """A tag or a digest."""
    path: str = ""

    def __str__(self) -> str:
        is_digest = ":" in self.version
        separator = "@" if is_digest else ":"
        return f"oci://{self.registry}/{self.repository}{separator}{self.version}"


@dataclass(frozen=True)
class ProviderReference:
    """A model that a provider runs. It has no files."""

    path: str = ""


BucketReference = S3Reference | GcsReference | AzureReference
_BUCKET_TYPES: dict[str, type[BucketReference]] = {"s3": S3Reference, "gs": GcsReference, "az": AzureReference}
Reference = (
    ProviderReference | HubReference | UrlReference | BucketReference | ClaimReference | ImageReference | PathReference
)


REFERENCE_FORMS = (
    "must be hf://org/repo[@revision][/file.gguf], [hf.co/]org/repo[:quantization], "
    "the http(s) address of a GGUF file, s3://bucket/path, gs://bucket/path, az://container/path, "
    "pvc://claim/path, oci://image, or a path that starts with /, ./, ../ or ~/"
)


def parse_reference(text: str) -> Reference:
    """Parse the value of `spec.model`. Raises ValueError if it has none of the known forms."""
    if not re.fullmatch(REFERENCE_PATTERN, text, re.ASCII):
        raise ValueError(REFERENCE_FORMS)
    text = text.strip(" \t\r\n")
    if match := re.fullmatch(_HUB, text, re.ASCII):
        repo, revision, tag, path = match.groups(default="")
        return _hub_reference(repo, tag, revision, path.removesuffix("?download=true").rstrip("/"))
    if match := re.fullmatch(_HUB_SHORTHAND, text):
        repo, tag = match.groups(default="")
        return _hub_reference(repo, tag)
    if re.fullmatch(_HUB_WITHOUT_SCHEME, text):
        return _http_reference(f"https://{text}")
    if match := re.fullmatch(_BUCKET, text):
        scheme, bucket, path = match.groups(default="")
        return _BUCKET_TYPES[scheme](bucket, path.strip("/"))
    if match := re.fullmatch(_CLAIM, text):
        claim, path = match.groups(default="")
        return ClaimReference(claim, path.strip("/"))
    if match := re.fullmatch(_IMAGE, text):
        first_component, rest, tag, digest = match.groups()
        return _image_reference(first_component, rest.rstrip("/"), digest or tag or "latest")
    if text.startswith("http"):
        return _http_reference(text)
    return PathReference(text)


def _http_reference(url: str) -> HubReference | UrlReference:
    """Parse an http(s) URL. One that was copied from a page of huggingface.co stands for the repository."""
    parts = urlsplit(url)
    hub_page = _HUB_PAGE_PATH.fullmatch(parts.path.rstrip("/"))
    if parts.hostname in _HUB_HOSTS and hub_page:
        repo, tag, revision, path = hub_page.groups(default="")
        return _hub_reference(repo, tag, revision, unquote(path))
    return UrlReference(url)


def _hub_reference(repo: str, tag: str, revision: str = "", path: str = "") -> HubReference:
    revision = unquote(revision or "main")
    if tag.lower().endswith(".gguf"):
        return HubReference(repo, revision, path=tag)
    # `ollama list` shows a model that was pulled without a tag as `latest`.
    if tag in ("", "latest"):
        return HubReference(repo, revision, path)
    return HubReference(repo, revision, quantization=tag)


def _image_reference(first_component: str | None, rest: str, version: str) -> ImageReference:
    """Complete an image name as Docker does: the first component is a registry only if it looks like a host."""
    if first_component and _looks_like_host(first_component):
        registry = first_component
        repository = rest
    else:
        registry = "docker.io"
        repository = f"{first_component}/{rest}" if first_component else rest
    if registry == "docker.io" and "/" not in repository:
        repository = f"library/{repository}"
    return ImageReference(registry, repository, version)


def _looks_like_host(text: str) -> bool:
    return text == "localhost" or "." in text or ":" in text
