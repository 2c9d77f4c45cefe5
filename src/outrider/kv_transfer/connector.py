"""The interface to a store, and finding the class that a config names."""

import importlib
import inspect
from abc import ABC, abstractmethod
from typing import Any

from outrider.config.kv_transfer import KVTransferConfig

BUILT_IN = {"disk": "DiskConnector", "valkey": "ValkeyConnector"}


class Connector(ABC):
    """Bytes under keys of 64 hexadecimal digits. It may forget any of them at any time.

    The scheduler and every stage make their own, and call it from several background threads at
    once. A call may raise or hang: the engine then computes what it did not get.
    """

    max_bytes: float | None = None  # no prompt that needs more is saved

    def __init__(self, config: dict[str, Any]) -> None:
        """Takes `kv_connector_extra_config`. An error here stops start-up, so check the settings
        and leave connecting to the first call."""

    @abstractmethod
    def has(self, keys: list[str]) -> list[bool]:
        """Counts as a use of each entry, as it is asked only of those that a prompt needs."""

    @abstractmethod
    def get(self, keys: list[str]) -> list[bytes | None]: ...

    @abstractmethod
    def put(self, entries: dict[str, bytes]) -> None:
        """Each entry replaces any with its key, and appears whole or not at all."""

    @abstractmethod
    def delete(self, keys: list[str]) -> None:
        """For damaged entries, which may be gone already."""

    def close(self) -> None: ...


def open_connector(config: KVTransferConfig) -> Connector:
    name, path = config.kv_connector, config.kv_connector_module_path
    if path is None:
        if name not in BUILT_IN:
            raise ValueError(
                f"kv_connector: expected 'disk' or 'valkey' (given {name!r:.80}); "
                "a class of your own needs kv_connector_module_path"
            )
        module = importlib.import_module(f"{__package__}.{name}")
        return getattr(module, BUILT_IN[name])(config.kv_connector_extra_config)
    try:
        found = getattr(importlib.import_module(path), name, None)
    except (ImportError, TypeError, ValueError) as error:
        raise ValueError(
            f"kv_connector_module_path: cannot import {path!r}: {error}. "
            "It has to be installed, or in a folder on PYTHONPATH"
        ) from None
    if not (isinstance(found, type) and issubclass(found, Connector)):
        raise ValueError(
            f"kv_connector: {path} has no class {name!r} that extends "
            "outrider.cache.stores.Connector"
        )
    if inspect.isabstract(found):
        lacking = ", ".join(sorted(found.__abstractmethods__))
        raise ValueError(f"kv_connector: {name} has yet to define {lacking}")
    return found(config.kv_connector_extra_config)
