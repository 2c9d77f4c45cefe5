"""From options to a running pipeline and a scheduler for it."""

from outrider import resources
from outrider.backends import stage_devices
from outrider.batch import Capacity
from outrider.checkpoint.repository import Repository
from outrider.engine.capacity import plan_capacity, wanted_context
from outrider.engine.scheduler import Speculation
from outrider.engine.tokenizer import Tokenizer, has_tokenizer
from outrider.models.eagle3_source import HeadSource, open_head
from outrider.models.runner import Runner
from outrider.models.source import ModelSource, open_model
from outrider.options import EngineOptions
from outrider.pipeline.messages import StageSpec
from outrider.pipeline.partition import partition_layers, share_threads
from outrider.pipeline.pipeline import Pipeline
from outrider.progress import progress_bar
from outrider.sampling.grammar import Grammars
from outrider.speculation.adaptive import AdaptiveSpeculator
from outrider.speculation.draft_model import ModelDrafter
from outrider.speculation.drafter import Drafter
from outrider.speculation.ngram import NgramDrafter
from outrider.speculation.remote import RemoteDrafter
from outrider.speculation.speculator import FixedSpeculator

Draft = ModelSource | HeadSource | None


def open_tokenizer(repository: Repository, options: EngineOptions) -> Tokenizer | None:
    if options.skip_tokenizer_init:
        return None
    source = Repository(options.tokenizer) if options.tokenizer else repository
    return Tokenizer(source, options.trust_remote_code)


def open_drafter(target: ModelSource, options: EngineOptions, tokenizer: Tokenizer | None) -> Draft:
    config = options.speculation()
    if config is None or config.model is None:
        return None
    if config.method == "eagle3":
        head = open_head(config, target, options)
        target.taps, target.lends_embedding = head.config.taps, not head.config.has_embedding
        return head
    repository = Repository(config.model, config.revision)
    if tokenizer and has_tokenizer(repository):
        tokenizer.check_same_ids(Tokenizer(repository, options.trust_remote_code))
    quantization = config.quantization or options.quantization
    return open_model(repository, options.replace(hf_overrides=None, quantization=quantization))


def plan_stages(source: ModelSource, draft: Draft, options: EngineOptions) -> list[StageSpec]:
    wanted_context(source.declare().rope, options)  # refused now, and not after the load
    layers = partition_layers(source, draft, options)
    threads = share_threads(options.num_threads or resources.usable_cores(), options.num_stages)
    specs = [
        StageSpec(
            rank, layers[rank].start, len(layers[rank]), device, threads[rank], source, options
        )
        for rank, device in enumerate(stage_devices(options))
    ]
    specs[-1].head = draft if isinstance(draft, HeadSource) else None
    return specs


def start(
    pipeline: Pipeline,
    specs: list[StageSpec],
    draft: Draft,
    options: EngineOptions,
    grammars: Grammars | None,
) -> tuple[Capacity, Speculation | None]:
    """Loads all weights, and gives the caches the memory that is left."""
    model = pipeline.first.runner.model
    total, drafting = sum(spec.weight_bytes for spec in specs), None
    if isinstance(draft, ModelSource):
        total, drafting = (
            total + draft.weight_bytes(),
            Runner(draft, None, pipeline.first.ops, options),
        )
    with progress_bar("Loading", total) as advance:
        pipeline.load(advance)
        if drafting:
            drafting.load(advance)
        reports = pipeline.memory_reports()
    if drafting:
        reports[0].cache_bytes_per_token += drafting.cache_bytes_per_token
    stages = [(spec.device, report) for spec, report in zip(specs, reports)]
    capacity = plan_capacity(wanted_context(model.rope, options), stages, options)
    pipeline.start(capacity, grammars)
    config = options.speculation()
    if config is None:
        return capacity, None
    drafters: list[Drafter] = [NgramDrafter(config.lookup_sizes)]
    if drafting:
        drafters.insert(0, ModelDrafter(drafting, capacity, model.vocab_size, grammars))
    elif draft:
        most = config.num_speculative_tokens
        drafters.insert(0, RemoteDrafter(first_order=1 if config.adaptive else most))
    speculator = AdaptiveSpeculator(drafters) if config.adaptive else FixedSpeculator(drafters[0])
    lookahead = int(isinstance(draft, HeadSource))
    return capacity, Speculation(
        speculator, config.num_speculative_tokens, config.run_ahead, lookahead
    )
