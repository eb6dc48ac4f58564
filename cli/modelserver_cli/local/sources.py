"""The models that the arguments of `run` stand for, read again whenever a manifest is saved."""

import logging
import os
import time
from collections.abc import Iterator, Mapping, Sequence

from modelserver_cli.local.substitutes import ClusterSubstitutes, id_of
from modelserver_cli.manifests import is_manifest_file, load_for_this_machine
from modelserver_core.spec.resource import ModelServer
from modelserver_core.spec.status import ModelServerError

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.25


class Sources:
    """Loads the arguments when it is made. Raises ModelServerError if one of them is wrong."""

    def __init__(
        self,
        arguments: Sequence[str],
        spec_fields: Mapping[str, object],
        cors_origins: Sequence[str],
        substitutes: ClusterSubstitutes,
    ) -> None:
        self._arguments = arguments
        self._cors_origins = cors_origins
        self._substitutes = substitutes
        self._files = [argument for argument in arguments if is_manifest_file(argument)]
        self._versions = self._file_versions()
        self._by_argument = {argument: load_for_this_machine(argument, spec_fields) for argument in arguments}
        self.first = self._checked_resources()
        """The models as they were at the start."""

    def edits(self) -> Iterator[list[ModelServer]]:
        """Yield all models after each save. This blocks, and ends only if no argument is a file."""
        while self._files:
            self._wait_for_save()
            try:
                self._by_argument |= {file: load_for_this_machine(file) for file in self._files}
                resources = self._checked_resources()
            except ModelServerError as error:
                log.error("The edit is not applied, and the models serve as before. %s", error)
            else:
                yield resources

    def _wait_for_save(self) -> None:
        """Return when the files have changed and then rested: half a manifest could be valid, and lack a model."""
        previous = self._versions
        while True:
            time.sleep(_POLL_SECONDS)
            current = self._file_versions()
            if current == previous and current != self._versions:
                self._versions = current
                return
            previous = current

    def _file_versions(self) -> list[tuple[int, int, int] | None]:
        return [_version_of(file) for file in self._files]

    def _checked_resources(self) -> list[ModelServer]:
        resources: dict[str, ModelServer] = {}
        for argument in self._arguments:
            for resource in self._by_argument[argument]:
                if id_of(resource) in resources:
                    raise ModelServerError("InvalidSpec", f"Two ModelServers are named {resource.metadata.name}.")
                self._substitutes.check_covers(resource)
                resources[id_of(resource)] = self._with_origins(resource)
        return list(resources.values())

    def _with_origins(self, resource: ModelServer) -> ModelServer:
        if not self._cors_origins:
            return resource
        spec = resource.spec.model_copy(update={"cors_origins": [*resource.spec.cors_origins, *self._cors_origins]})
        return resource.model_copy(update={"spec": spec})


def _version_of(file: str) -> tuple[int, int, int] | None:
    try:
        details = os.stat(file)
    except OSError:  # Some editors move the old file away before they write the new one.
        return None
    return details.st_ino, details.st_mtime_ns, details.st_size
