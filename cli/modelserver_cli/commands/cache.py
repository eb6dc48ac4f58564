"""`modelserver cache`: lists the weights cache on this machine, or removes models from it."""

import contextlib
from collections.abc import Callable
from datetime import UTC, datetime

from modelserver_cli.terminal.output import format_bytes, print_data, print_table
from modelserver_cli.terminal.output_format import OutputFormat
from modelserver_core.spec.reference import HubReference, parse_reference
from modelserver_core.spec.status import ModelServerError
from modelserver_serving.weights.cache import Cache, Entry, default_cache_folder
from modelserver_serving.weights.errors import explaining_storage

_SECONDS_PER_DAY = 86400


def list_cache(output: OutputFormat) -> None:
    folder = default_cache_folder()
    with explaining_storage(folder):
        entries = Cache(folder).entries()
    _print_entries(entries, output, total_label=f"in {folder}")


def prune_cache(days: float, output: OutputFormat) -> None:
    """Remove the entries that have not been used for `days`, and print them."""
    folder = default_cache_folder()
    with explaining_storage(folder):
        cache = Cache(folder)
        entries_before = cache.entries()
        cache.prune(days * _SECONDS_PER_DAY)
    removed = [entry for entry in entries_before if not entry.folder.exists()]
    _print_entries(removed, output, total_label="removed")


def remove_from_cache(model: str, output: OutputFormat) -> None:
    """Remove one model, and print its entries. Raises ModelServerError if there is none, or if it is in use."""
    folder = default_cache_folder()
    is_chosen = _matcher(model.strip())
    with explaining_storage(folder):
        cache = Cache(folder)
        entries_before = cache.entries()
        held = cache.remove(is_chosen)
    removed = [entry for entry in entries_before if not entry.folder.exists()]
    if not (removed or held or any(is_chosen(entry.model) for entry in entries_before)):
        raise ModelServerError("NotFound", f"{model} is not in the cache: `modelserver cache` lists what is.")
    _print_entries(removed, output, total_label="removed")
    if held:
        raise ModelServerError("InUse", f"{held[0]} is in use, and stays: stop the `run` or the `pull` that has it.")


def _matcher(model: str) -> Callable[[str], bool]:
    """Return a test for the names in the list. A reference without a quantization matches all of them."""
    source, quantization = model, None
    with contextlib.suppress(ValueError):
        reference = parse_reference(model)
        source = str(reference)
        quantization = reference.quantization if isinstance(reference, HubReference) else None

    def is_chosen(listed: str) -> bool:
        if quantization:
            return listed == f"{source} {quantization.upper()}"
        return listed in (model, source) or listed.rsplit(" ", 1)[0] == source

    return is_chosen


def _print_entries(entries: list[Entry], output: OutputFormat, total_label: str) -> None:
    if output != OutputFormat.text:
        print_data([_json_object(entry) for entry in entries], output)
        return
    if entries:
        header = ("MODEL", "KIND", "SIZE", "LAST USED")
        print_table([header, *map(_table_row, entries)])
    total_bytes = sum(entry.size for entry in entries)
    print(f"{format_bytes(total_bytes)} {total_label}")


def _json_object(entry: Entry) -> dict[str, object]:
    return {
        "model": entry.model,
        "kind": entry.kind,
        "folder": str(entry.folder),
        "bytes": entry.size,
        "usedAt": _last_used(entry).isoformat(),
    }


def _table_row(entry: Entry) -> tuple[str, ...]:
    local_time = _last_used(entry).astimezone()
    return entry.model, entry.kind, format_bytes(entry.size), f"{local_time:%Y-%m-%d %H:%M}"


def _last_used(entry: Entry) -> datetime:
    return datetime.fromtimestamp(entry.used_at, UTC)
