"""Decides who a request comes from, which model it names, and whether it may go there.

A *gateway key* identifies a holder, and the gateway checks it. A *model key* opens a model with `spec.auth`, and only
that model's pods can check it.
"""

from collections.abc import Iterator, Mapping
from itertools import islice
from pathlib import Path

from modelserver_core.keys.store import KeyStore
from modelserver_core.protocol import response_ids
from modelserver_core.protocol.access import check_origin, offered_keys
from modelserver_core.protocol.errors import RequestError, missing_key
from modelserver_core.protocol.ollama import DEFAULT_TAG
from modelserver_gateway.auth.key_holders import KeyHolder, KeyHolders
from modelserver_gateway.routing.catalog import Catalog, Model

GATEWAY_KEY_HEADER = "x-gateway-key"
"""Carries the gateway key when the usual headers carry a model key."""
_MAX_WORDS_IN_A_KEY = 8
_MAX_NAMES_IN_AN_ERROR = 20


class Admission:
    """The checks on a request. Each raises RequestError if the request fails it."""

    def __init__(self, catalog: Catalog, keys_folder: str | None, is_local: bool, loopback_only: bool) -> None:
        self._catalog = catalog
        self._holders = KeyHolders(Path(keys_folder)) if keys_folder else None
        self._is_local = is_local
        self._loopback_only = loopback_only
        self.local_keys: KeyStore | None = None
        """The model keys of `modelserver run --api-keys`. On a cluster, only the pods have them."""

    def check_origin(self, headers: Mapping[str, str], waking_model: Model | None) -> None:
        """Reject an origin that no model allows. `authorize` checks it again, once the request's model is known."""
        allowed: list[str] = []
        if "origin" in headers:
            models = [waking_model] if waking_model else self._catalog.names.values()
            for model in models:
                allowed += model.facts.origins
        check_origin(headers, allowed, self._loopback_only)

    def authenticate(self, headers: Mapping[str, str]) -> KeyHolder | None:
        """Return the holder of the gateway key that the request carries, or None if the gateway needs no key."""
        if self._holders is None:
            return None
        keys = [headers[GATEWAY_KEY_HEADER]] if GATEWAY_KEY_HEADER in headers else offered_keys(headers)
        for key in keys:
            if holder := self._holders.find(key):
                return holder
        raise missing_key()

    def may_call(self, holder: KeyHolder | None, model: Model) -> bool:
        return holder is None or holder.entry.allows_model(model.facts.id, self._catalog.namespaces[0])

    def listed_models(self, holder: KeyHolder | None) -> Iterator[tuple[str, Model]]:
        """Yield the names that the key may call.

        `modelserver run` lists them as a pod would: without the namespace, and with `servedName` in place of the name.
        """
        for name, model in self._catalog.names.items():
            if not self.may_call(holder, model):
                continue
            if not self._is_local:
                yield name, model
            elif name != model.facts.id or model.facts.served_name in (None, model.facts.name):
                yield self._catalog.short_name(name), model

    def has_local_key(self, headers: Mapping[str, str]) -> bool:
        keys = self.local_keys
        return keys is not None and any(
            keys.find(key.encode(errors="surrogateescape")) for key in offered_keys(headers)
        )

    def may_see_details(self, model: Model, headers: Mapping[str, str]) -> bool:
        return not model.facts.is_protected or self.has_local_key(headers)

    def _choices(self, holder: KeyHolder | None) -> str:
        names = sorted(name for name, _ in islice(self.listed_models(holder), _MAX_NAMES_IN_AN_ERROR + 1))
        if not names:
            return "No model is offered to this caller."
        if len(names) > _MAX_NAMES_IN_AN_ERROR:
            return f"Choose one of {', '.join(names[:-1])}, or another from /v1/models."
        return f"Choose one of {', '.join(names)}."

    def find_model(self, name: str | None, holder: KeyHolder | None) -> Model:
        """Return the model of that name, if the key may call it."""
        # `modelserver run` with one model answers to any name, however many replicas that has.
        was_removed = (name or "").removesuffix(DEFAULT_TAG) in self._catalog.removed_names
        if self._is_local and len(self._catalog.models) == 1 and not was_removed:
            [only_model] = self._catalog.models.values()
            return only_model
        if not name:
            raise RequestError(f"`model` is needed. {self._choices(holder)}", param="model")
        model = self._catalog.find(name)
        if model is None:
            message = f"There is no model {name[:300]}. {self._choices(holder)}"
            raise RequestError(message, "model_not_found", 404, "model")
        if not self.may_call(holder, model):
            raise RequestError(f"This key may not call {model.facts.id}.", "model_not_allowed", 403, "model")
        return model

    def find_model_of_response(self, response_id: str, holder: KeyHolder | None) -> Model:
        """Return the model that made a response, if the key may call it."""
        for model in self._catalog.models.values():
            if response_id.endswith(response_ids.model_tag(model.facts.id)) and self.may_call(holder, model):
                return model
        raise RequestError(f"{response_id[:100]} is not found.", "response_not_found", 404)

    def authorize(self, model: Model, holder: KeyHolder | None, headers: Mapping[str, str]) -> list[str]:
        """Check a request against its model's origins and need for a key. Returns the model keys to forward."""
        check_origin(headers, model.facts.origins, loopback_only=False)
        if self.local_keys is not None and not self.has_local_key(headers):
            raise missing_key()  # Before it can wake a model, and put others to sleep.
        model_keys = self._model_keys(holder, headers)
        if model.facts.is_protected and not model_keys:
            if holder is None:
                raise missing_key()
            raise missing_key(
                f"`Authorization: Bearer KEY` for this model, with the gateway's in `{GATEWAY_KEY_HEADER}`"
            )
        return model_keys

    def key_names(self) -> set[str]:
        """Return the names of the gateway keys that exist now."""
        return self._holders.names() if self._holders else set()

    def _model_keys(self, holder: KeyHolder | None, headers: Mapping[str, str]) -> list[str]:
        """Return the request's keys, without any that is or contains a gateway key.

        They also go to a model without `spec.auth`, since during a rollout its old pods may still need one. On a wake
        port they all go, as they would through the model's own Service.
        """
        keys = offered_keys(headers)
        if self._holders is None or holder is None:
            # A gateway without keys cannot tell one, but the client has said which it is.
            return [key for key in keys if key != headers.get(GATEWAY_KEY_HEADER)]
        return [key for key in keys if not _holds_gateway_key(self._holders, key)]


def _holds_gateway_key(holders: KeyHolders, text: str) -> bool:
    """Tell whether `text` is a gateway key, or has one in it as `Bearer KEY` and `KEY, KEY` do."""
    words = text.replace(",", " ").split(maxsplit=_MAX_WORDS_IN_A_KEY)
    return any(holders.find(word) for word in (text, *words))
