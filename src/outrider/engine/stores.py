"""Opening and closing the store, and naming the loaded model's entries in it."""

from collections.abc import Mapping
from contextlib import suppress

from outrider.cache.kinds import AnyCache, Paged, Ring
from outrider.config.kv_transfer import KVTransferConfig
from outrider.core.batch import Capacity
from outrider.core.spans import HEAD, TARGET
from outrider.distributed.parallel import shard_names
from outrider.engine.cache_manager import SNAPSHOT_INTERVAL
from outrider.errors import StageError
from outrider.executor.messages import Loaded, RankSpec, StoreKeys
from outrider.executor.pipeline import Pipeline
from outrider.kv_transfer.catalog import ENTRY_OVERHEAD, Catalog
from outrider.kv_transfer.connector import open_connector
from outrider.kv_transfer.draft_store import DraftStore
from outrider.kv_transfer.entries import digest
from outrider.kv_transfer.identity import layer_fingerprints, model_id
from outrider.kv_transfer.mover import HEAD_LAYER, Mover, part_name
from outrider.kv_transfer.scheduler import Storing, Transfers
from outrider.kv_transfer.store import Store
from outrider.kv_transfer.worker import caches_by_layer
from outrider.runner.runner import Runner
from outrider.runner.source import ModelSource


def check(config: KVTransferConfig | None) -> None:
    """Refuses bad settings before any weights are read."""
    if config:
        Store(open_connector(config), config.timeout).close()


def plan_catalogs(
    specs: list[RankSpec], reports: list[Loaded], capacity: Capacity
) -> tuple[list[Catalog], StoreKeys]:
    """Of the target, and of its head. A layer's rows depend on all before it, wherever they run."""
    source, size, shards = specs[0].source, capacity.block_size, shard_names(specs[0].options)
    fingerprints = {name: each for report in reports for name, each in report.fingerprints.items()}
    model = source.declare()
    target = model_id(source, model, fingerprints, capacity, shards)
    catalogs = [_catalog(TARGET, target, size, caches_by_layer(model, model.all_layers), shards)]
    for spec, report in zip(specs, reports):
        if spec.head:
            caches = {HEAD_LAYER: spec.head.declare(source, model).scope.caches}
            head = digest(target, report.head_fingerprint, source.taps)
            catalogs.append(_catalog(HEAD, head, size, caches, [""], lookahead=1))
    return catalogs, StoreKeys([each.model for each in catalogs], fingerprints)


def open_store(config: KVTransferConfig, catalogs: list[Catalog], shards: list[Loaded]) -> Storing:
    store = Store(open_connector(config), config.timeout)
    rows = sum(each.cache_bytes_per_token for each in shards)
    snapshot = sum(each.cache_bytes_per_slot for each in shards)
    snapshot += ENTRY_OVERHEAD * sum(len(each.ring_parts) for each in catalogs)
    return Storing(
        store,
        config,
        catalogs,
        prompt_bytes=snapshot + sum(each.overhead_per_run for each in catalogs),
        token_bytes=rows
        + snapshot / SNAPSHOT_INTERVAL
        + sum(each.overhead_per_token for each in catalogs),
    )


def add_draft_model(
    storing: Storing, source: ModelSource, runner: Runner, capacity: Capacity
) -> Storing:
    """It takes no snapshots, so one with rings could not resume from its pages."""
    if runner.cache_bytes_per_slot:
        return storing
    model = model_id(source, runner.model, layer_fingerprints(source, runner), capacity, [""])
    model = digest(model, "draft")  # it sees no embeddings, so no target may take its rows
    layers = caches_by_layer(runner.model, runner.layers)
    catalog = _catalog(len(storing.catalogs), model, capacity.block_size, layers, [""])
    mover = Mover(storing.store, model, layers, runner.storage, announces=True)
    return storing._replace(
        draft=DraftStore(catalog, mover, storing.config),
        prompt_bytes=storing.prompt_bytes + catalog.overhead_per_run,
        token_bytes=storing.token_bytes + runner.cache_bytes_per_token + catalog.overhead_per_token,
    )


def close(pipeline: Pipeline, transfers: Transfers, is_idle: bool) -> None:
    """Lets queued saves finish, before the stages are stopped. Only an idle engine can ask them."""
    errors: list[str] = []
    with suppress(StageError):
        errors = pipeline.flush_stores() if is_idle else []
    if pipeline.first.transfers:
        pipeline.first.transfers.store.close()
    transfers.close(errors)


def _catalog(
    number: int,
    model: bytes,
    block_size: int,
    layers: Mapping[int, list[AnyCache]],
    shards: list[str],
    lookahead: int = 0,
) -> Catalog:
    def parts(kind: type) -> list[str]:
        having = [index for index in layers if any(isinstance(c, kind) for c in layers[index])]
        return [part_name(index, shard) for index in having for shard in shards]

    return Catalog(number, model, block_size, parts(Paged), parts(Ring), lookahead)
