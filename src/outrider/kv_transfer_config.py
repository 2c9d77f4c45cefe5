"""The keys of the `kv_transfer_config` option."""

from typing import Any, Literal

from outrider.validation import Settings


class KVTransferConfig(Settings, kw_only=True):
    kv_connector: str
    kv_role: Literal["kv_producer", "kv_consumer", "kv_both"] = "kv_both"
    kv_connector_extra_config: dict[str, Any] = {}  # noqa: RUF012 (msgspec copies it)
    kv_connector_module_path: str | None = None
