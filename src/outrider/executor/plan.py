"""What will run where. `outrider plan`, the partition, the fit check and every stage read it."""

from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple, Self

import msgspec
import torch
from msgspec.structs import replace

from outrider.cache.kinds import Footprint, choose_block_size
from outrider.config.options import EngineOptions
from outrider.distributed.group import Group
from outrider.distributed.parallel import Peers
from outrider.executor.partition import StageBudget, partition_layers
from outrider.layers.weights import bytes_read, routed, total_bytes
from outrider.loading.repository import Repository
from outrider.modeling.decoder import Decoder, Exports
from outrider.ops import rank_devices
from outrider.runner.runner import ModelRunner, Runner
from outrider.runner.source import ModelSource
from outrider.speculation.costs import DENSE, Workload
from outrider.speculation.draft_model import DraftModel
from outrider.speculation.method import DraftWorker, Target
from outrider.speculation.methods import AnyMethod, open_method

# Decoding reads the LM head at every step, and a prompt only once.
LM_HEAD_WEIGHT = 0.5


class RankModel(NamedTuple):
    """All that one rank holds."""

    target: ModelRunner
    drafter: DraftWorker | None

    @property
    def runners(self) -> list[Runner]:
        return [self.target, self.drafter.runner] if self.drafter else [self.target]

    @property
    def weight_bytes(self) -> int:
        return sum(runner.weight_bytes for runner in self.runners)

    @property
    def resident_bytes(self) -> int:
        return sum(runner.resident_bytes for runner in self.runners)

    @property
    def card_bytes(self) -> int:
        return self.weight_bytes - total_bytes(self.target.on_host, self.target.source.precision)

    @property
    def footprint(self) -> Footprint:
        return Footprint.total(runner.footprint for runner in self.runners)


class Plan(msgspec.Struct, frozen=True):
    options: EngineOptions  # with what was left to the model filled in
    source: ModelSource
    context: int  # that is wanted; the cache may turn out to hold less
    window: int = 0  # the longest of the layers that keep only theirs
    drafter: AnyMethod | None = None
    exports: Exports = Exports()
    layer_counts: tuple[int, ...] = ()
    host_layers: frozenset[int] = frozenset()  # whose routed experts stay in RAM, beside a card

    @property
    def stages(self) -> list[range]:
        return [range(*ends) for ends in pairwise(accumulate(self.layer_counts, initial=0))]

    def peers(self, rank: int, device: torch.device | str = "cpu") -> Peers:
        return Peers.of(Group(rank, self.options.ranks_per_stage, device), self.options)

    def declare(self, rank: int = 0, device: torch.device | str = "cpu") -> Decoder:
        """That rank's part of every layer."""
        model = self.source.declare(self.peers(rank, device), self.context)
        for index in self.host_layers:
            for experts in routed(model.scopes[index].weights):
                experts.is_on_host = True
        return model

    @property
    def drafts_apart(self) -> bool:
        """Whether the first stage has only a draft model."""
        return bool(self.drafter and (config := self.options.speculation()) and config.own_stage)

    @property
    def method(self) -> str | None:
        """What `speculative_config` has come to."""
        return str(self.drafter.__struct_config__.tag) if self.drafter else None

    def rank_model(self, model: Decoder, layers: range) -> RankModel:
        if self.drafter and self.drafter.on_last_stage:
            return self._holding(model, layers, model.is_last(layers))
        return self._holding(model, layers, not layers if self.drafts_apart else layers.start == 0)

    def whole(self, model: Decoder) -> RankModel:
        return self._holding(model, model.all_layers, True)

    def _holding(self, model: Decoder, layers: range, has_drafter: bool) -> RankModel:
        method = self.drafter if has_drafter and model.peers.stage.rank == 0 else None
        worker = method.declare(model, self.options) if method else None
        borrowed = worker.borrowed if worker else ()
        runner = ModelRunner(self.source, model, layers, self.options, self.exports, borrowed)
        return RankModel(runner, worker)

    def rank_models(self, rank: int = 0) -> list[RankModel]:
        """For each stage."""
        model = self.declare(rank)
        return [self.rank_model(model, layers) for layers in self.stages]

    def partitioned(self, budgets: Sequence[StageBudget] = ()) -> Self:
        """Without budgets, the stages are taken to be alike and large enough."""
        model, precision, costs, sizes = self.declare(), self.source.precision, [], []
        all_cards = all(each.is_card for each in budgets)
        for index, scope in enumerate(model.scopes):
            held = self.rank_model(model, range(index, index + 1))
            # A layer costs the bytes that a decode step reads of it.
            drafting = held.drafter.bytes_read if held.drafter else 0
            state = sum(cache.traffic for cache in scope.caches)
            costs.append(bytes_read(scope.weights, precision) + state + drafting)
            sizes.append(held.card_bytes if all_cards else held.resident_bytes)
        costs[-1] += int(LM_HEAD_WEIGHT * model.lm_head.shard.num_bytes(precision))
        budgets = budgets if all_cards else [self._allow_for_cards(x, model) for x in budgets]
        reads_from = held.drafter.reads_from if held.drafter else None
        last_cut = model.last_cut if reads_from is None else min(model.last_cut, reads_from)
        counts = partition_layers(costs, sizes, budgets, self.options, last_cut, self.drafts_apart)
        return replace(self, layer_counts=counts)

    def workload(self) -> Workload:
        model, precision = self.declare(), self.source.precision
        weights = [*(x for scope in model.scopes for x in scope.weights), model.lm_head.shard]
        some = [each for each in weights if 0 < each.fraction_used < 1 and not each.stays_on_disk]
        if not some:
            return DENSE
        # Beside experts in RAM, what a card reads takes next to no time.
        timed = [each for each in weights if each.is_on_host] or weights
        share = min(1, bytes_read(some, precision) / bytes_read(timed, precision))
        return Workload(share, some[0].fraction_used)

    def on_this_machine(self, options: EngineOptions, model: str) -> Self:
        """On another node than node 0, with that node's options and its path to the model."""
        drafter, config, source = self.drafter, options.speculation(), self.source
        if source.index and (adapter := source.index.adapter):
            model = Repository.of(here := options.replace(model=model)).location
            adapter = adapter.on_this_machine(here.lora or here.model)
            source = replace(source, index=replace(source.index, adapter=adapter))
        if drafter:
            drafter = drafter.on_this_machine((config.model if config else None) or model)
        return replace(self, options=options, source=source.on_this_machine(model), drafter=drafter)

    def _allow_for_cards(self, budget: StageBudget, model: Decoder) -> StageBudget:
        if not budget.is_card:
            return budget
        whole = self.whole(model)
        return budget._replace(memory=budget.memory * whole.resident_bytes // whole.card_bytes)


def name_layers(layers: range) -> str:
    return f"layers {layers[0]} to {layers[-1]}" if layers else "the draft model"


def plan_model(source: ModelSource, options: EngineOptions) -> Plan:
    """With no drafter and no partition yet. It refuses options that do not suit the model."""
    rope = source.declare().rope
    if (options.max_model_len or 0) > rope.max_context:
        raise ValueError(
            f"max_model_len is {options.max_model_len}, but the model has only "
            f"{rope.max_context} positions; lower it, or stretch RoPE with hf_overrides"
        )
    plan = Plan(options, source, options.max_model_len or rope.default_context)
    model = plan.declare()
    caches = model.caches(model.all_layers)
    options = options.replace(block_size=choose_block_size(caches, options))
    return replace(plan, options=options, window=max(cache.window for cache in caches))


def make_plan(
    source: ModelSource,
    options: EngineOptions,
    will_run: bool = True,
    check_tokenizer: Callable[[Repository], None] = lambda repository: None,
) -> Plan:
    if (config := options.speculation()) and config.cpu_only and not _is_all_cpu(options):
        options = options.replace(speculative_config=None)
    plan = plan_model(source, options)
    if config := options.speculation():
        target = Target(source, source.declare(), plan.options, will_run, check_tokenizer)
        drafter = open_method(config, target)
        if config.own_stage and not isinstance(drafter, DraftModel):
            raise ValueError("speculative_config: only a draft model can have its own_stage")
        plan = replace(plan, drafter=drafter, exports=drafter.exports)
    return plan.partitioned()


def _is_all_cpu(options: EngineOptions) -> bool:
    """As far as this node can tell."""
    devices = {each for ranks in rank_devices(options, range(options.num_stages)) for each in ranks}
    return devices == {"cpu"} and options.backend in ("auto", "cpu")
