"""From options to a running pipeline and a scheduler for it."""

import logging
from itertools import pairwise

from outrider.config.options import EngineOptions
from outrider.core.batch import Capacity
from outrider.distributed.device_link import can_link
from outrider.distributed.parallel import settle, shard_name
from outrider.engine import stores
from outrider.engine.capacity import plan_capacity, wanted_context
from outrider.engine.partition import partition_layers
from outrider.engine.scheduler import Speculation
from outrider.engine.tokenizer import Tokenizer, has_tokenizer
from outrider.executor.cluster.machine import Placement
from outrider.executor.cluster.node import Node
from outrider.executor.messages import Loaded, RankSpec
from outrider.executor.pipeline import Pipeline
from outrider.kv_transfer.scheduler import Storing
from outrider.loading.repository import Repository
from outrider.progress import progress_bar
from outrider.runner.runner import Runner
from outrider.runner.source import ModelSource, describe_model, open_model
from outrider.sampling.grammar import Grammars
from outrider.speculation.adaptive import AdaptiveSpeculator
from outrider.speculation.draft_model import ModelDrafter
from outrider.speculation.drafter import Drafter
from outrider.speculation.eagle3 import open_eagle3
from outrider.speculation.mtp import HeadSource, open_mtp
from outrider.speculation.ngram import NgramDrafter
from outrider.speculation.remote import RemoteDrafter
from outrider.speculation.speculator import FixedSpeculator

logger = logging.getLogger("outrider")

Draft = ModelSource | HeadSource | None


def serve_as_node(options: EngineOptions) -> None:
    """What node 0 refuses before it listens is refused here too, or this would wait for ever."""
    settle_options(describe_model(Repository(options.model, options.revision), options), options)
    Node(options).serve()


def open_tokenizer(repository: Repository, options: EngineOptions) -> Tokenizer | None:
    if options.skip_tokenizer_init:
        return None
    source = Repository(options.tokenizer) if options.tokenizer else repository
    return Tokenizer(source, options.trust_remote_code)


def open_drafter(target: ModelSource, options: EngineOptions, tokenizer: Tokenizer | None) -> Draft:
    config = options.speculation()
    if config and config.method == "mtp":
        return open_mtp(config, target)
    if config is None or config.model is None:
        return None
    if config.method == "eagle3":
        return open_eagle3(config, target, options)
    repository = Repository(config.model, config.revision)
    if tokenizer and has_tokenizer(repository):
        tokenizer.check_same_ids(repository, options.trust_remote_code)
    quantization = config.quantization or options.quantization
    return open_model(repository, options.replace(hf_overrides=None, quantization=quantization))


def settle_options(source: ModelSource, options: EngineOptions) -> EngineOptions:
    """Fills in what was left to the model."""
    model = source.declare()
    wanted_context(model.rope, options)  # refused now, and not after the load
    if options.kv_cache_dtype == "int8" and source.config["model_type"] == "qwen2":
        logger.warning(
            "Qwen2's keys have a bias, and a large one costs an int8 cache much of its precision; "
            "compare the answers with kv_cache_dtype 'auto'"
        )
    return settle(model, options)


def plan_stages(
    source: ModelSource, draft: Draft, options: EngineOptions, placements: list[Placement]
) -> list[RankSpec]:
    """One for each rank."""
    budgets = [each.room for each in placements if each.room]
    cuts = partition_layers(source, draft, options, budgets)
    specs = [
        RankSpec(rank, layers.start, len(layers), device, threads, source, options, member=member)
        for rank, (layers, placement) in enumerate(zip(cuts, placements))
        for member, (device, threads) in enumerate(zip(placement.devices, placement.threads))
    ]
    last = specs[-options.ranks_per_stage]
    last.head = draft if isinstance(draft, HeadSource) else None
    for before, after in pairwise(specs[:: options.ranks_per_stage]):
        # Between machines the network sets the pace, and gloo knows which interface to use.
        if before.node == after.node and can_link(before.device, after.device):
            before.direct_links, after.direct_links = (before.direct_links[0], True), (True, False)
    if budgets:
        shares = (
            f"{len(layers)} ({room.speed / 1e9:.1f} G weights/s, {room.memory / 1e9:.1f} GB free)"
            for layers, room in zip(cuts, budgets)
        )
        logger.info("Layers in each stage: %s", ", ".join(shares))
    kinds = sorted({placement.arithmetic for placement in placements})
    if len(kinds) > 1 and not options.pipeline_layer_partition:
        logger.warning(
            "The stages round differently (%s), so a seed's text depends on the partition; "
            "set pipeline_layer_partition to %s to keep this one",
            ", ".join(kinds),
            [len(layers) for layers in cuts],
        )
    return specs


def start(
    pipeline: Pipeline,
    specs: list[RankSpec],
    draft: Draft,
    options: EngineOptions,
    grammars: Grammars | None,
) -> tuple[Capacity, Speculation | None, Storing | None]:
    """Loads all weights, and gives the caches the memory that is left."""
    model = pipeline.first.runner.model
    total, drafting = sum(spec.weight_bytes for spec in specs), None
    if isinstance(draft, ModelSource):
        total += draft.weight_bytes()
        drafting = Runner(draft, None, pipeline.first.ops, options)
    with progress_bar("Loading", total) as advance:
        pipeline.load(advance)
        if drafting:
            drafting.load(advance)
        reports = pipeline.memory_reports()
    if drafting:
        reports[0].cache_bytes_per_token += drafting.cache_bytes_per_token
        reports[0].cache_bytes_per_slot += drafting.cache_bytes_per_slot
    # A size that was given is each member's own. Free memory has to be shared.
    own = options.kv_cache_memory_bytes is not None
    stages = [
        (f"{spec.node}/{spec.device}/{spec.member if own else 0}", report)
        for spec, report in zip(specs, reports)
    ]
    capacity = plan_capacity(wanted_context(model.rope, options), stages, options)
    storing = _start_stages(pipeline, specs, reports, capacity, grammars)
    config = options.speculation()
    if config is None:
        return capacity, None, storing
    most = config.num_speculative_tokens
    drafters: list[Drafter] = [NgramDrafter(config.lookup_sizes)]
    if drafting:
        assert isinstance(draft, ModelSource)
        storing = storing and stores.add_draft_model(storing, draft, drafting, capacity)
        kept = storing.draft if storing else None
        drafters.insert(0, ModelDrafter(drafting, capacity, model.vocab_size, grammars, kept))
    elif draft:
        drafters.insert(0, RemoteDrafter(first_order=1 if config.adaptive else most))
    lookahead = int(isinstance(draft, HeadSource))
    fixed = FixedSpeculator(drafters[0], ahead=drafters[-1] if lookahead else None)
    speculator = AdaptiveSpeculator(drafters) if config.adaptive else fixed
    return capacity, Speculation(speculator, most, config.run_ahead, lookahead), storing


def _start_stages(
    pipeline: Pipeline,
    specs: list[RankSpec],
    reports: list[Loaded],
    capacity: Capacity,
    grammars: Grammars | None,
) -> Storing | None:
    if (config := specs[0].options.kv_transfer()) is None:
        pipeline.start(capacity, grammars)
        return None
    catalogs, keys = stores.plan_catalogs(specs, reports, capacity)
    pipeline.start(capacity, grammars, keys)
    shards = {  # several ranks may hold the same one
        (spec.rank, shard_name(spec.member, spec.options)): report
        for spec, report in zip(specs, reports)
    }
    return stores.open_store(config, catalogs, list(shards.values()))
