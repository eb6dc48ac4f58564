"""Lists a Hugging Face repository at one commit."""

import re
from pathlib import PurePosixPath

import httpx2
from huggingface_hub import HfApi, RepoFile, errors, hf_hub_url
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

from modelserver_core.reference import HubReference, UrlReference
from modelserver_core.status import Failure
from modelserver_serving.weights.download import STALL_SECONDS, RemoteFile

_TOKEN_HINT = "put HF_TOKEN in the Secret named by spec.download.secretRef (for `run`, in the environment)"


def list_repository(reference: HubReference, endpoint: str) -> tuple[str, dict[str, RemoteFile]]:
    """Return the commit that the reference points to, and its files by path."""
    api, repo, hub = HfApi(endpoint=endpoint), reference.repo, UrlReference(endpoint)
    try:
        commit = api.model_info(repo, revision=reference.revision, timeout=STALL_SECONDS).sha or ""
        entries = list(api.list_repo_tree(repo, revision=commit, recursive=True))
    except errors.GatedRepoError:
        raise Failure("AccessDenied", f"Gated repository {repo}: accept its licence, then {_TOKEN_HINT}.") from None
    except errors.RevisionNotFoundError:
        raise Failure("ModelNotFound", f"Repository {repo} has no revision {reference.revision}.") from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise _not_found(repo) from None
    except errors.HfHubHTTPError as error:
        status = error.response.status_code
        if status in (401, 403, 404):
            raise _not_found(repo) from None
        raise Failure("Unreachable", f"The Hub at {hub} answered {status} for {repo}.") from None
    except httpx2.RequestError as error:
        raise Failure("Unreachable", f"Cannot reach the Hub at {hub}: {error or type(error).__name__}.") from None

    files = [entry for entry in entries if isinstance(entry, RepoFile)]
    if not re.fullmatch(r"[0-9a-f]{40}", commit) or not all(_stays_inside(file.path) for file in files):
        raise Failure("NotAModel", f"The Hub at {hub} gave an unsafe commit or file name for {repo}.")
    headers = build_hf_headers()
    return commit, {
        file.path: RemoteFile(
            hf_hub_url(repo, file.path, revision=commit, endpoint=endpoint),
            size=file.size,
            sha256=file.lfs.sha256 if file.lfs else None,
            git_sha1=None if file.lfs else file.blob_id,
            headers=headers,
        )
        for file in files
    }


def _not_found(repo: str) -> Failure:
    return Failure(
        "ModelNotFound",
        f"Repository {repo} was not found: check its spelling or, if it is private, {_TOKEN_HINT}.",
    )


def _stays_inside(path: str) -> bool:
    return not path.startswith("/") and ".." not in PurePosixPath(path).parts
