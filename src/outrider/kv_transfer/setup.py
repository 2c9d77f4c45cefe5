"""Opening the store for the scheduler."""

from outrider.cache.kinds import Footprint
from outrider.config.kv_transfer import KVTransferConfig
from outrider.core.spans import CacheGroup
from outrider.kv_transfer.catalog import Catalog
from outrider.kv_transfer.connector import open_connector
from outrider.kv_transfer.draft_store import DraftStore
from outrider.kv_transfer.mover import Mover, part_name
from outrider.kv_transfer.scheduler import OpenStore
from outrider.kv_transfer.store import Store
from outrider.runner.runner import Runner


def check_store(config: KVTransferConfig | None) -> None:
    """Refuses bad settings before any weights are read."""
    if config:
        Store(open_connector(config), config.timeout).close()


def list_parts(runner: Runner, shards: list[str]) -> dict[CacheGroup, list[str]]:
    parts: dict[CacheGroup, list[str]] = {}
    for layer, caches in runner.caches_by_layer.items():
        for group in {cache.group for cache in caches}:
            parts.setdefault(group, []).extend(part_name(layer, shard) for shard in shards)
    return parts


def open_store(
    config: KVTransferConfig, catalogs: list[Catalog], stored: Footprint, lagging: Runner | None
) -> OpenStore:
    """`lagging` is a drafter that moves its own rows. Its catalog is the last."""
    store = Store(open_connector(config), config.timeout)
    snapshot = stored.per_slot + sum(each.overhead("state") for each in catalogs)
    per_prompt = snapshot + sum(each.overhead("paged", "window") for each in catalogs)
    per_token = stored.per_token + stored.per_window_token
    per_token += snapshot / catalogs[0].capacity.snapshot_interval
    per_token += sum(each.overhead_per_token for each in catalogs)
    draft = None
    if lagging:
        *catalogs, own = catalogs
        mover = Mover(store, own.model, lagging.caches_by_layer, lagging.format, "", True)
        draft = DraftStore(own, mover, config)
    return OpenStore(store, config, catalogs, draft, per_prompt, per_token, snapshot)
