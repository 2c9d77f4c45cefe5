"""The parts of an engine's start-up, one at a time."""

from outrider.config.options import EngineOptions
from outrider.core.batch import Capacity
from outrider.distributed.parallel import NO_PEERS, Peers
from outrider.engine import startup
from outrider.executor.cluster.machine import find_placements
from outrider.executor.plan import make_plan
from outrider.loading.repository import Repository
from outrider.ops import create_backend
from outrider.runner.source import open_model

BLOCK = 4


def plan_for(folder, **settings):
    options = EngineOptions(model=str(folder), **settings)
    return make_plan(open_model(Repository(options.model), options), options)


def place(folder, **settings):
    """The plan for this machine, and its ranks."""
    plan = plan_for(folder, nnodes=1, device="cpu", **settings)
    placements = find_placements(plan.options)
    plan = startup.fit_to_machines(plan, placements)
    return plan, startup.place_ranks(plan, placements)


def load_runner(plan, group=None, layers=None, device="cpu"):
    """Its windows keep every row, so that spans need only the one block table."""
    model = plan.source.declare(Peers.of(group, plan.options) if group else NO_PEERS)
    runner = plan.rank_model(model, layers or model.all_layers).target
    runner.bind(create_backend(plan.options.backend, device, 1))
    runner.load(lambda size: None)
    return runner


def open_runner(folder, device, group=None, tokens=24, **settings):
    runner = load_runner(plan_for(folder, block_size=BLOCK, **settings), group, device=device)
    runner.allocate(Capacity(tokens, 4, 4, 8, BLOCK, 32))
    return runner
