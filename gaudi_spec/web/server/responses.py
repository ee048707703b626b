"""The responses that later requests may refer to. They are kept in memory only, and the oldest go first."""

from __future__ import annotations

import json
import threading
from collections import Counter, OrderedDict
from dataclasses import dataclass
from typing import NamedTuple

from gaudi_spec.apis.schema import Json
from gaudi_spec.decoding.request import owner_of

MAX_BYTES = 64 << 20
_OVERHEAD = 1024  # of an entry, beside its JSON


class _StoredResponse(NamedTuple):
    response: bytes
    items: bytes  # the conversation up to and with its output

    @property
    def size(self) -> int:
        return len(self.response) + len(self.items) + _OVERHEAD


class ResponseStore:
    """Room is taken from the API key that holds the most, so no client can push out another's share."""

    def __init__(self, max_bytes: int = MAX_BYTES) -> None:
        self._max_bytes = max_bytes
        self._entries: dict[
            str | None, OrderedDict[tuple[str | None, str], _StoredResponse]
        ] = {}  # by key, salt and id
        self._sizes: Counter[str | None] = Counter()
        self._lock = threading.Lock()

    def put(self, key: str | None, name: tuple[str | None, str], entry: _StoredResponse) -> None:
        with self._lock:
            self._entries.setdefault(key, OrderedDict())[name] = entry
            self._sizes[key] += entry.size
            while self._sizes.total() > self._max_bytes:
                ((largest, _),) = self._sizes.most_common(1)
                self._sizes[largest] -= self._entries[largest].popitem(last=False)[1].size

    def get(self, key: str | None, name: tuple[str | None, str], *, remove: bool = False) -> _StoredResponse | None:
        with self._lock:
            entries = self._entries.get(key, OrderedDict())
            if entry := entries.pop(name, None):
                if remove:
                    self._sizes[key] -= entry.size
                else:
                    entries[name] = entry
            return entry


@dataclass(frozen=True)
class OwnResponses:
    """One client's part of the store, as the `Memory` of `apis.responses`."""

    store: ResponseStore
    api_key: str | None
    cache_salt: str | None = None

    def keep(self, response: Json, items: list[Json]) -> None:
        entry = _StoredResponse(json.dumps(response).encode(), json.dumps(items).encode())
        self.store.put(self.api_key, self._name(response["id"]), entry)

    def response(self, name: str, *, remove: bool = False) -> Json | None:
        entry = self.store.get(self.api_key, self._name(name), remove=remove)
        return entry and json.loads(entry.response)

    def conversation(self, name: str) -> list[Json] | None:
        entry = self.store.get(self.api_key, self._name(name))
        return entry and json.loads(entry.items)

    def _name(self, name: str) -> tuple[str | None, str]:
        return self.cache_salt and owner_of(None, self.cache_salt), name  # a digest, as a salt may be long
