"""The parts of an engine's start-up, one at a time."""

from outrider.config.options import EngineOptions
from outrider.core.batch import Capacity
from outrider.engine import startup
from outrider.executor.cluster.machine import find_placements
from outrider.loading.repository import Repository
from outrider.ops import create_backend
from outrider.runner.runner import Runner
from outrider.runner.source import open_model

BLOCK = 4


def plan(folder, **settings):
    options = EngineOptions(model=str(folder), nnodes=1, device="cpu", **settings)
    source = open_model(Repository(options.model), options)
    draft = startup.open_drafter(source, options, None)
    return startup.plan_stages(source, draft, options, find_placements(options))


def open_runner(folder, device, group=None, tokens=24, **settings):
    options = EngineOptions(model=str(folder), block_size=BLOCK, **settings)
    ops = create_backend(options.backend, device, 1)
    runner = Runner(open_model(Repository(str(folder)), options), None, ops, options, group)
    runner.load(lambda size: None)
    runner.allocate(Capacity(tokens, 4, 4, 8, BLOCK, 32))
    return runner
