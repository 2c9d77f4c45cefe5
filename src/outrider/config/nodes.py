"""Which machine this is, and which stages it runs."""

import os

from outrider.config.options import EngineOptions

DEFAULT_MASTER_ADDR, DEFAULT_MASTER_PORT = "127.0.0.1", 29501


def settle_nodes(options: EngineOptions, from_shell: bool = False) -> EngineOptions:
    """Fills in what was left to torchrun or to the defaults. Each of torchrun's processes is a
    node, except in a script whose engines have too few stages to be one."""
    launched = int(os.environ["WORLD_SIZE"]) if _under_torchrun() else 1
    if options.nnodes is None and (from_shell or options.num_stages >= launched):
        options = options.replace(nnodes=launched)
    if options.num_nodes == launched > 1:
        on_one_machine = int(os.environ["LOCAL_WORLD_SIZE"]) == launched
        options = _fill(
            options,
            node_rank=int(os.environ["RANK"]),
            master_addr=DEFAULT_MASTER_ADDR if on_one_machine else os.environ["MASTER_ADDR"],
            master_port=int(os.environ["MASTER_PORT"]),
        )
    options = _fill(options, nnodes=1, node_rank=0)
    options = _fill(options, master_addr=DEFAULT_MASTER_ADDR, master_port=DEFAULT_MASTER_PORT)
    if (options.node_rank or 0) >= options.num_nodes:
        raise ValueError(
            f"node_rank is {options.node_rank}, but nnodes is {options.nnodes}; "
            "give the number of machines, and count their ranks from 0"
        )
    if options.num_stages < options.num_nodes:
        raise ValueError(
            f"nnodes is {options.nnodes}, but pipeline_parallel_size is {options.num_stages}; "
            "a stage runs on one machine, so there must be at least one for each"
        )
    return options


def stages_on(options: EngineOptions, node: int) -> range:
    stages, nodes = options.num_stages, options.num_nodes
    return range(node * stages // nodes, (node + 1) * stages // nodes)


def node_of(options: EngineOptions, stage: int) -> int:
    return next(node for node in range(options.num_nodes) if stage in stages_on(options, node))


def housemates(options: EngineOptions) -> range:
    """The nodes that torchrun has started on this machine, this one included."""
    node = options.node_rank or 0
    if not (_under_torchrun() and int(os.environ["WORLD_SIZE"]) == options.num_nodes):
        return range(node, node + 1)
    first = node - int(os.environ["LOCAL_RANK"])
    return range(first, first + int(os.environ["LOCAL_WORLD_SIZE"]))


def store_is_torchruns(options: EngineOptions) -> bool:
    """Its agent is then listening on the master's port already."""
    shared = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    return shared and os.environ["MASTER_PORT"] == str(options.master_port)


def _under_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ


def _fill(options: EngineOptions, **defaults: object) -> EngineOptions:
    unset = {name: value for name, value in defaults.items() if getattr(options, name) is None}
    return options.replace(**unset)
