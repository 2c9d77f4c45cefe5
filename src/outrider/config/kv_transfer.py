"""The keys of the `kv_transfer_config` option."""

from typing import Annotated, Any, Literal, Self

from msgspec import Meta

from outrider.validation import Settings

Salt = Annotated[str, Meta(min_length=1)]  # a request's `cache_salt`


class StoreSettings(Settings, kw_only=True):
    """The keys of `kv_connector_extra_config` that hold for every connector."""

    timeout: Annotated[float, Meta(gt=0, le=3600)] = 5.0

    @classmethod
    def read(cls, config: dict[str, Any]) -> Self:
        return cls.from_keywords(config, "kv_connector_extra_config key")


class KVTransferConfig(Settings, kw_only=True):
    kv_connector: str
    kv_role: Literal["kv_producer", "kv_consumer", "kv_both"] = "kv_both"
    kv_connector_extra_config: dict[str, Any] = {}  # noqa: RUF012 (msgspec copies it)
    kv_connector_module_path: str | None = None

    @property
    def timeout(self) -> float:
        given = self.kv_connector_extra_config
        return StoreSettings.read({k: v for k, v in given.items() if k == "timeout"}).timeout

    @property
    def loads(self) -> bool:
        return self.kv_role != "kv_producer"

    @property
    def saves(self) -> bool:
        return self.kv_role != "kv_consumer"
