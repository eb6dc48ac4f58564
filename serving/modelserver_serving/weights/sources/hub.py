"""Lists a Hugging Face repository at one commit.

The Hub's own client is not used, because it has no timeout on listings and cannot resume a download.
"""

import json
import os
import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import quote, urlsplit

from huggingface_hub import get_token, is_offline_mode

from modelserver_core.spec.reference import HubReference
from modelserver_core.spec.resource import Spec
from modelserver_core.spec.status import ModelServerError
from modelserver_serving.weights import http
from modelserver_serving.weights.download import RemoteFile
from modelserver_serving.weights.errors import IN_THE_SECRET, source_changed
from modelserver_serving.weights.sources.remote_files import RemoteFiles

_MAX_PAGES = 200


def open_source(spec: Spec, reference: HubReference, pin: str | None) -> RemoteFiles:
    """List the repository at the commit `pin` or, without a pin, at the reference's revision."""
    if is_offline_mode():
        raise ModelServerError(
            "Unreachable",
            f"{reference.repo} is not in the cache, and HF_HUB_OFFLINE is set: unset it, or fill the cache with "
            "`modelserver pull` where the Hub can be reached.",
        )
    repository = _Repository(reference.repo)
    try:
        commit = pin or repository.commit_of(reference.revision)
        if not re.fullmatch(r"[0-9a-f]{40}", commit):
            raise ValueError("not a commit")
        entries = [entry for entry in repository.list_tree(commit) if entry["type"] == "file"]
    except http.HttpStatusError as error:
        raise _explain(error, reference, pin, has_token=bool(repository.token)) from None
    files = {entry["path"]: repository.remote_file(commit, entry) for entry in entries}
    return RemoteFiles(spec, files, parent=f"hub/{reference.repo}", within=reference.path, pin=commit)


class _Repository:
    """The Hub's API for one repository."""

    def __init__(self, name: str) -> None:
        self.token = get_token()
        self._name = name
        self._endpoint = (os.environ.get("HF_ENDPOINT") or "https://huggingface.co").strip().rstrip("/")

    def commit_of(self, revision: str) -> Any:
        """Return what the Hub gives as the commit of a branch or tag, unchecked."""
        address = self._address(f"api/models/{self._name}/revision/{quote(revision, safe='')}")
        return json.loads(http.get_document(address).body)["sha"]

    def list_tree(self, commit: str) -> Iterator[dict[str, Any]]:
        """Yield an entry for every file and folder, from all pages of the listing."""
        query = "recursive=true"
        for _ in range(_MAX_PAGES):
            page = http.get_document(self._address(f"api/models/{self._name}/tree/{commit}?{query}"))
            yield from json.loads(page.body)
            # Only the link's query is used, since a mirror's link may point to the Hub behind the mirror.
            next_link = page.response.links.get("next", {}).get("url", "")
            query = urlsplit(next_link).query
            if not query:
                return
        raise ModelServerError("NotAModel", f"Repository {self._name} has too many files to list.")

    def remote_file(self, commit: str, entry: dict[str, Any]) -> RemoteFile:
        """Describe the download for an entry of the listing."""
        address = self._address(f"{self._name}/resolve/{commit}/{quote(entry['path'])}")
        size = int(entry["size"])
        if "lfs" not in entry:
            return RemoteFile(address, size, git_sha1=entry["oid"])
        sha256 = entry["lfs"]["oid"]
        if "*" in sha256:  # A gated repository masks its digests for those who may not download it.
            return RemoteFile(address, size)
        return RemoteFile(address, size, sha256=sha256)

    def _address(self, path: str) -> http.Address:
        hint = f"accept the licence of {self._name} if it is gated, and put a valid HF_TOKEN {IN_THE_SECRET}"
        rate_limit_hint = "the account has used up its requests for now"
        if not self.token:
            rate_limit_hint = f"all who share this address share one limit, so put an HF_TOKEN {IN_THE_SECRET}"
        return http.Address(f"{self._endpoint}/{path}", self._auth_headers, hint, rate_limit_hint)

    def _auth_headers(self) -> dict[str, str]:
        return {"Authorization": f"Bearer {self.token}"} if self.token else {}


def _explain(
    error: http.HttpStatusError, reference: HubReference, pin: str | None, has_token: bool
) -> ModelServerError:
    """Return the most specific error for a listing that the Hub rejected."""
    code = error.headers.get("X-Error-Code")
    if code == "RevisionNotFound":
        if pin:
            return source_changed(reference)
        return ModelServerError(
            "ModelNotFound", f"Repository {reference.repo} has no revision {reference.revision}: check spec.model."
        )
    # Without a token, a 401 says little: the Hub also gives it for a repository that does not exist.
    token_was_denied = has_token and error.problem.reason == "AccessDenied" and code != "RepoNotFound"
    if code == "GatedRepo" or token_was_denied:
        return error
    return ModelServerError(
        "ModelNotFound",
        f"Repository {reference.repo} was not found: check its spelling or, if it is private, "
        f"put HF_TOKEN {IN_THE_SECRET}.",
    )
