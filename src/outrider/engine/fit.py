"""Whether a plan fits the memory of its devices, worked out before any weights are loaded."""

import json
import shlex
from collections import defaultdict
from dataclasses import dataclass

import torch
from msgspec.structs import replace

from outrider.cache.kinds import Footprint
from outrider.config.options import CPU_CACHE_SHARE, EngineOptions
from outrider.core.batch import max_outputs
from outrider.engine.capacity import cache_owner, least_cache_bytes, plan_capacity
from outrider.executor.cluster.machine import Memory, Placement
from outrider.executor.messages import Loaded, RankSpec
from outrider.executor.plan import Plan, RankModel
from outrider.layers.weights import routed, total_bytes

# These three are on the low side, so that what would have run is not refused.
PROCESS_BYTES = 150_000_000  # that a rank takes by importing PyTorch in a process of its own
ACTIVATION_ROWS = 12  # of the model's width, for each token: the stream, attention's and the MLP's
CPU_STEP_TOKENS = 512  # a CPU's buffers take memory only as far as steps have reached


@dataclass
class DeviceFit:
    """What all the ranks on one device need, and what it has."""

    node: int
    device: str
    resident_bytes: int  # of weights, with the drafter's
    mapped_bytes: int  # of a packed model's experts, which can stay in their files
    buffer_bytes: int
    least_cache_bytes: int
    free_bytes: int
    swap_bytes: int

    @property
    def needed_bytes(self) -> int:
        return self.resident_bytes + self.buffer_bytes + self.least_cache_bytes

    @property
    def spare_bytes(self) -> int:
        return self.free_bytes - self.needed_bytes

    @property
    def is_too_small(self) -> bool:
        return self.spare_bytes + self.swap_bytes < 0

    def __str__(self) -> str:
        swap = f" and {size(self.swap_bytes)} of swap" if self.swap_bytes else ""
        mapped = f" besides {size(self.mapped_bytes)} of experts that can stay on disk,"
        return (
            f"needs {size(self.needed_bytes)} (weights {size(self.resident_bytes)}, buffers "
            f"{size(self.buffer_bytes)}, cache at least {size(self.least_cache_bytes)})"
            f"{mapped if self.mapped_bytes else ''} and has {size(self.free_bytes)} free{swap}"
        )


@dataclass
class Fit:
    fits: bool
    max_model_len: int  # that the cache would hold; 0 if it does not fit
    refusal: str | None
    notes: list[str]
    devices: list[DeviceFit]

    @classmethod
    def refused(cls, reason: str, devices: list[DeviceFit] | None = None) -> "Fit":
        return cls(False, 0, reason, [], devices or [])


def assess(plan: Plan, specs: list[RankSpec], placements: list[Placement]) -> Fit:
    options = plan.options
    by_rank = [plan.rank_models(rank) for rank in range(options.ranks_per_stage)]
    sharing: dict[tuple[int, str], list[tuple[RankSpec, RankModel]]] = defaultdict(list)
    for spec in specs:
        sharing[spec.node, spec.device].append((spec, by_rank[spec.rank][spec.stage]))
    devices, reports = [], []
    for ranks in sharing.values():
        first, _ = ranks[0]
        memory = placements[first.stage].memory[first.rank]
        devices.append(device := _add_up(plan, ranks, memory))
        budget = memory.cache_bytes or _cache_budget(device)
        reports += [(cache_owner(x, options), Loaded(held.footprint, budget)) for x, held in ranks]
    _add_host_experts(devices, [each for ranks in sharing.values() for each in ranks], placements)

    def name(each: DeviceFit) -> str:
        return each.device + (f" on node {each.node}" if options.num_nodes > 1 else "")

    if short := [each for each in devices if each.is_too_small]:
        sizes = "; ".join(f"{name(each)} {each}" for each in short)
        ways = f"{ways_out(plan, short)}; or turn off check_memory to try anyway"
        return Fit.refused(f"the model does not fit: {sizes}. {ways}", devices)
    try:
        context = plan_capacity(plan.context, plan.window, reports, options).context
    except ValueError as error:
        return Fit.refused(str(error), devices)
    notes = []
    for each in devices:
        if each.spare_bytes < 0:
            notes.append(f"The model will be slow, as it fits only with swap: {name(each)} {each}")
        elif each.spare_bytes < each.mapped_bytes:
            notes.append(
                f"The experts are read from disk as needed: they take {size(each.mapped_bytes)}, "
                f"and {name(each)} has {size(each.spare_bytes)} left"
            )
    return Fit(True, context, None, notes, devices)


def ways_out(plan: Plan, short: list[DeviceFit] | None = None) -> str:
    """With sizes for the whole model. `short` are the devices that it is too large for."""
    source, model = plan.source, plan.source.declare()
    weights, short = model.weights(model.all_layers), short or []
    whole = plan.rank_model(model, model.all_layers).target
    now = whole.resident_bytes

    def outcome(then: int) -> str:
        saved = 1 - then / now
        is_enough = all(x.spare_bytes + x.swap_bytes + x.resident_bytes * saved >= 0 for x in short)
        return size(then) + ("" if is_enough else ", still too much")

    ways = []
    if any(each.least_cache_bytes > -each.spare_bytes - each.swap_bytes for each in short):
        ways.append("a smaller cache (max_model_len, kv_cache_memory_bytes)")
    for scheme in ("int8", "int4"):
        then = total_bytes(weights, replace(source.precision, quantization=scheme))
        if then < 0.95 * now:
            ways.append(f"quantization {scheme} (weights {outcome(then)})")
    experts = routed(weights)
    if experts and not plan.options.cpu_moe and any(each.device != "cpu" for each in short):
        ways.append("the experts in RAM (cpu_moe)")
    if experts and now == whole.weight_bytes:
        rest = now - total_bytes(experts, source.precision)
        on_cpu = "" if all(each.device == "cpu" for each in short) else " on a CPU"
        ways.append(
            f"`{_pack_command(plan.options)}`, after which the experts need not fit{on_cpu} "
            f"(the rest is {size(rest)})"
        )
    ways.append("a smaller GGUF file")
    if plan.drafter and any(held.drafter for held in plan.rank_models()):
        ways.append("no drafter")
    if any(each.device != "cpu" for each in short):
        ways.append("a higher gpu_memory_utilization")
        ways.append("more cards (pipeline_parallel_size, tensor_parallel_size), or device cuda,cpu")
    ways.append("more machines (nnodes)")
    return f"Ways out: {'; '.join(ways)}"


def _pack_command(options: EngineOptions) -> str:
    flags = {
        "--quantization": options.quantization,
        "--dtype": options.dtype != "auto" and options.dtype,
        "--revision": options.revision,
        "--hf-overrides": options.hf_overrides and json.dumps(options.hf_overrides),
    }
    given = [word for flag, value in flags.items() if value for word in (flag, str(value))]
    return shlex.join(["outrider", "pack", options.model, "--output", "DIR", *given])


def size(count: float) -> str:
    if count >= 1e9:
        return f"{count / 1e9:,.2f} GB"
    return f"{count / 1e6:.0f} MB" if count >= 1e7 else f"{count / 1e6:.2f} MB"


def _add_up(plan: Plan, ranks: list[tuple[RankSpec, RankModel]], memory: Memory) -> DeviceFit:
    options, (first, _) = plan.options, ranks[0]
    footprints = defaultdict(list)
    for spec, held in ranks:
        footprints[cache_owner(spec, options)].append(held.footprint)
    totals = map(Footprint.total, footprints.values())
    cache = sum(least_cache_bytes(each, plan.window, options) for each in totals)
    weights = sum(held.card_bytes for _, held in ranks)  # on a CPU too: all but those kept apart
    if first.device == "cpu":
        maps = options.backend in ("auto", "cpu")
        resident = sum(held.resident_bytes for _, held in ranks) if maps else weights
        mapped, tokens = weights - resident, min(options.max_num_batched_tokens, CPU_STEP_TOKENS)
        buffers = PROCESS_BYTES * sum(spec.id != (0, 0) for spec, _ in ranks)
    else:  # a card maps nothing, and gives a cache all its memory at once
        resident, mapped = weights, 0
        tokens, buffers = options.max_num_batched_tokens, 0
        cache = memory.cache_bytes * len(footprints) if memory.cache_bytes else cache
    for _, held in ranks:
        model = held.target.model
        outputs = max_outputs(tokens, options.max_num_seqs, options)
        logits = outputs * model.vocab_size if model.is_last(held.target.layers) else 0
        buffers += (tokens * ACTIVATION_ROWS * model.width + logits) * torch.float32.itemsize
        buffers += tokens * sum(runner.scratch_bytes for runner in held.runners)
    return DeviceFit(
        first.node, first.device, resident, mapped, buffers, cache, memory.free, memory.swap
    )


def _add_host_experts(
    devices: list[DeviceFit], ranks: list[tuple[RankSpec, RankModel]], placements: list[Placement]
) -> None:
    for spec, held in ranks:
        if not (held.target.on_host and (memory := placements[spec.stage].host_memory)):
            continue
        host = next((x for x in devices if (x.node, x.device) == (spec.node, "cpu")), None)
        if host is None:
            devices.append(
                host := DeviceFit(spec.node, "cpu", 0, 0, 0, 0, memory.free, memory.swap)
            )
        precision = held.target.source.precision
        for weight in held.target.on_host:
            if weight.is_paged(precision):
                host.mapped_bytes += weight.num_bytes(precision)
            else:
                host.resident_bytes += weight.num_bytes(precision)


def _cache_budget(device: DeviceFit) -> int:
    """What `Ops.cache_budget` will find, once the weights are there."""
    if device.device != "cpu":
        return max(0, device.spare_bytes + device.least_cache_bytes)
    if device.spare_bytes < 0:  # how much goes to swap is the system's choice
        return device.least_cache_bytes
    return int((device.free_bytes - device.resident_bytes) * CPU_CACHE_SHARE)
