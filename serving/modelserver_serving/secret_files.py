"""Reads a key or a password from a Secret that is mounted as files."""

from pathlib import Path

from modelserver_core.spec.backends import KeyRef


class SecretError(Exception):
    """The Secret does not hold what it should. The message quotes none of it."""


def read_secret(secret: KeyRef | None, secrets: Path | None) -> str:
    """Return the entry from the `secrets` folder, or an empty string if none is needed.

    A Secret is a folder with a file for each entry, or a single file.
    """
    if secret is None or secrets is None:
        return ""
    try:
        key = _find_entry(secrets / secret.name, secret.key).read_text(encoding="utf-8-sig").strip()
    except (OSError, ValueError):
        entry = f"the entry {secret.key}" if secret.key else "exactly one entry"
        raise SecretError(f"the Secret {secret.name} must exist and hold {entry}") from None
    if not (key.isascii() and key.isprintable()):
        raise SecretError(f"the Secret {secret.name} holds something other than one key")
    return key


def _find_entry(secret_path: Path, entry_name: str | None) -> Path:
    """Return the file of the named entry or, without a name, of the only one. Raises ValueError if there is none."""
    if not secret_path.is_dir():
        return secret_path
    files = [file for file in secret_path.iterdir() if file.is_file()]
    if entry_name is not None:
        files = [file for file in files if file.name == entry_name]
    if len(files) != 1:
        raise ValueError("not exactly one entry")
    return files[0]
