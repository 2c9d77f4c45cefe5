"""From a plan to running stages and a scheduler for them."""

import logging
from itertools import pairwise

from msgspec.structs import replace

from outrider.cache.kinds import Footprint
from outrider.config.nodes import node_of
from outrider.core.batch import Capacity
from outrider.distributed.device_link import can_link
from outrider.engine import offload
from outrider.engine.capacity import cache_owner, plan_capacity
from outrider.engine.fit import assess, ways_out
from outrider.engine.scheduler import Scheduler, Speculation
from outrider.executor.cluster.machine import Placement
from outrider.executor.local import Executor
from outrider.executor.messages import Loaded, RankSpec
from outrider.executor.partition import StageBudget
from outrider.executor.plan import Plan, name_layers
from outrider.kv_transfer.catalog import Catalog
from outrider.kv_transfer.identity import model_id
from outrider.kv_transfer.scheduler import OpenStore
from outrider.kv_transfer.setup import list_parts, open_store
from outrider.kv_transfer.worker import StoreKeys
from outrider.progress import progress_bar
from outrider.sampling.grammar import Grammars
from outrider.speculation.adaptive import AdaptiveSpeculator
from outrider.speculation.method import DraftWorker
from outrider.speculation.ngram import NgramDrafter
from outrider.speculation.speculator import FixedSpeculator
from outrider.speculation.suffix import Replies

logger = logging.getLogger("outrider")


def partition(plan: Plan, placements: list[Placement]) -> Plan:
    """By the machines' speed and memory, if those have been measured."""
    plan = replace(plan, host_layers=offload.asked_for(plan))
    if budgets := _budgets(placements):
        plan = _by_budgets(plan, budgets, offload.may_choose(plan, placements))
    return offload.place_experts(plan, place_ranks(plan, placements), placements)


def _by_budgets(plan: Plan, budgets: list[StageBudget], may_offload: bool) -> Plan:
    try:
        return plan.partitioned(budgets)
    except ValueError as error:
        if may_offload and (layers := offload.expert_layers(plan)):
            return _by_budgets(replace(plan, host_layers=layers), budgets, False)
        raise ValueError(f"{error}. {ways_out(plan)}; or set pipeline_layer_partition") from None


def _budgets(placements: list[Placement]) -> list[StageBudget]:
    """Like processors with as many threads count as equally fast, whatever disturbed a timing."""
    kinds = [
        (each.processor or index, each.arithmetic, each.threads)
        for index, each in enumerate(placements)
    ]
    timed = [(kind, each.budget) for kind, each in zip(kinds, placements) if each.budget]
    return [
        own._replace(speed=max(x.speed for other, x in timed if other == kind))
        for kind, own in timed
    ]


def fit_to_machines(plan: Plan, placements: list[Placement]) -> Plan:
    plan = partition(plan, placements)
    if budgets := _budgets(placements):
        shares = (
            f"{count} ({each.speed / 1e9:.1f} G weights/s, {each.memory / 1e9:.1f} GB free)"
            for count, each in zip(plan.layer_counts, budgets)
        )
        logger.info("Layers in each stage: %s", ", ".join(shares))
    kinds = sorted({each.arithmetic for each in placements})
    if len(kinds) > 1 and not plan.options.pipeline_layer_partition:
        logger.warning(
            "The stages round differently (%s), so a seed's text depends on the partition; "
            "set pipeline_layer_partition to %s to keep this one",
            ", ".join(kinds),
            list(plan.layer_counts),
        )
    return plan


def place_ranks(plan: Plan, placements: list[Placement]) -> list[RankSpec]:
    options, specs = plan.options, []
    for stage, (layers, placement) in enumerate(zip(plan.stages, placements)):
        node, name = node_of(options, stage), f"pipeline stage {stage}"
        name += f" ({name_layers(layers)})"
        name += f" on node {node}" if options.num_nodes > 1 else ""
        for rank, (device, threads) in enumerate(zip(placement.devices, placement.threads)):
            own = f"rank {rank} of {name}" if options.ranks_per_stage > 1 else name
            specs.append(
                RankSpec(stage, rank, node, device, threads, own, seat=placement.seats[rank])
            )
    for before, after in pairwise(specs[:: options.ranks_per_stage]):
        # Between machines the network sets the pace, and gloo knows which interface to use.
        if before.node == after.node and can_link(before.device, after.device):
            before.direct_links, after.direct_links = (before.direct_links[0], True), (True, False)
    return specs


def start(
    executor: Executor,
    plan: Plan,
    specs: list[RankSpec],
    placements: list[Placement],
    grammars: Grammars | None,
) -> Scheduler:
    """Loads all weights, and gives the caches the memory that is left."""
    options, fit = plan.options, assess(plan, specs, placements)
    if fit.refusal and options.check_memory:
        raise ValueError(fit.refusal)
    for note in fit.notes:
        logger.warning("%s", note)
    total = sum(each.resident_bytes + each.mapped_bytes for each in fit.devices)
    with progress_bar("Loading", total) as advance:
        reports = executor.load(plan, specs, advance)
    owners = [cache_owner(spec, options) for spec in specs]
    capacity = plan_capacity(plan.context, plan.window, list(zip(owners, reports)), options)
    if capacity.context < plan.context:
        logger.warning(
            "max_model_len is %d, not the model's %d, because the cache holds no more; "
            "kv_cache_memory_bytes sets its size",
            capacity.context,
            plan.context,
        )
    worker = None if plan.drafter and plan.drafter.on_last_stage else executor.first.drafter
    store = None
    if config := options.kv_transfer():
        catalogs, keys = _name_entries(plan, reports, capacity)
        executor.start(capacity, grammars, keys)
        # Prefill-context ranks hold the same caches, and only the first saves them.
        saving = [x for spec, x in zip(specs, reports) if plan.peers(spec.rank).prefill.rank == 0]
        lagging = worker.runner if worker and len(catalogs) > 1 else None
        store = open_store(config, catalogs, Footprint.total(x.footprint for x in saving), lagging)
    else:
        executor.start(capacity, grammars, None)
    return Scheduler(
        capacity,
        options.num_stages,
        options.enable_prefix_caching,
        _speculation(plan, worker, store),
        store=store,
        is_asynchronous=executor.first.is_asynchronous,
    )


def _name_entries(
    plan: Plan, reports: list[Loaded], capacity: Capacity
) -> tuple[list[Catalog], StoreKeys]:
    """A layer's rows depend on all layers before it, wherever they run."""
    model, ranks = plan.declare(), range(plan.options.ranks_per_stage)
    target, worker = plan.whole(model)
    shards = [*dict.fromkeys(plan.peers(rank).cache_shard for rank in ranks)]
    fingerprints = {name: x for report in reports for name, x in report.fingerprints.items()}
    target_id = model_id(plan.source, model, fingerprints, capacity, shards)
    catalogs = [Catalog(0, target_id, capacity, list_parts(target, shards))]
    if (method := plan.drafter) and worker:
        [own] = [report.draft_fingerprints for report in reports if report.draft_fingerprints]
        if draft_id := method.store_id(target_id, own, capacity):
            parts = list_parts(worker.runner, [""])
            catalogs.append(Catalog(1, draft_id, capacity, parts, method.lookahead))
    return catalogs, StoreKeys([each.model for each in catalogs], fingerprints)


def _speculation(
    plan: Plan, worker: DraftWorker | None, store: OpenStore | None
) -> Speculation | None:
    if not ((method := plan.drafter) and (config := plan.options.speculation())):
        return None
    own = method.drafter(config, worker, store.draft if store else None)
    remembers = config.method in ("suffix", "auto")
    drafters = [
        *filter(None, [own]),
        NgramDrafter(config.lookup_sizes, Replies() if remembers else None),
    ]
    fixed = FixedSpeculator(drafters[0], ahead=drafters[-1] if method.on_last_stage else None)
    depth = plan.options.num_stages if config.run_ahead else 1
    speculator = AdaptiveSpeculator(drafters, plan.workload(), depth) if config.adaptive else fixed
    most = config.num_speculative_tokens
    return Speculation(speculator, most, config.run_ahead, method.lookahead, method.block_rows)
