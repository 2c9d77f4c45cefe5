"""A Valkey or Redis server. Its own `maxmemory` settings cap and evict."""

from typing import Any

from outrider.config.kv_transfer import StoreSettings
from outrider.kv_transfer.connector import Connector

PREFIX = "outrider:kv:"


class ValkeySettings(StoreSettings, kw_only=True):
    url: str = "valkey://127.0.0.1:6379"


class ValkeyConnector(Connector):
    def __init__(self, config: dict[str, Any]) -> None:
        try:
            import valkey
        except ImportError:
            raise ValueError("kv_connector: 'valkey' needs `pip install valkey`") from None
        if "max_bytes" in config:
            raise ValueError(
                "max_bytes: a Valkey server has its own cap; remove this, and start the server "
                "with --maxmemory SIZE --maxmemory-policy allkeys-lru"
            )
        settings = ValkeySettings.read(config)
        try:
            self._client: Any = valkey.Valkey.from_url(
                settings.url,
                socket_timeout=settings.timeout,
                socket_connect_timeout=settings.timeout,
            )
        except ValueError:  # its message may quote the password
            raise ValueError(
                "url: expected valkey://[USER:PASSWORD@]HOST:PORT[/DB], or the same with "
                "valkeys, redis or rediss, or unix:///PATH"
            ) from None

    def has(self, keys: list[str]) -> list[bool]:
        commands = self._client.pipeline(transaction=False)
        for key in keys:
            commands.touch(PREFIX + key)  # unlike EXISTS, it counts as a use
        return [bool(count) for count in commands.execute()]

    def get(self, keys: list[str]) -> list[bytes | None]:
        return self._client.mget([PREFIX + key for key in keys])

    def put(self, entries: dict[str, bytes]) -> None:
        self._client.mset({PREFIX + key: entry for key, entry in entries.items()})

    def delete(self, keys: list[str]) -> None:
        self._client.delete(*(PREFIX + key for key in keys))

    def close(self) -> None:
        self._client.close()
