"""Several machines. Most nodes here are threads, with real ranks behind them."""

import contextlib
import datetime
import logging
import shutil
import socket
import socketserver
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from multiprocessing import forkserver

import psutil
import pytest
from msgspec.msgpack import decode
from safetensors.torch import load_file, save_file

from network import ADDRESSES, Network
from outrider import SamplingParams, StageError
from outrider.config.options import EngineOptions
from outrider.distributed import link, rendezvous
from outrider.executor import messages
from outrider.executor.cluster import joining, machine
from outrider.executor.cluster.node import Node
from outrider.executor.messages import Assign, Start
from outrider.executor.partition import StageBudget, balance
from support import tiny_gguf, tiny_models
from support.helpers import NGRAM, complete, cpu_llm, edit_json, eventually, on_results

PROMPT = tiny_models.prompt(50)
PARAMS = SamplingParams(seed=2, max_tokens=60, logprobs=1, ignore_eos=True, logit_bias={4: 9})
OPTIONS = {"skip_tokenizer_init": True, "speculative_config": NGRAM, "num_threads": 1}


@pytest.fixture(scope="module")
def expected(llama):
    with cpu_llm(llama, **OPTIONS) as llm:
        return complete(llm, PROMPT, PARAMS)


@pytest.fixture(autouse=True)
def quick_probe(monkeypatch):
    monkeypatch.setattr(machine, "PROBE_SHAPE", (64, 64))
    monkeypatch.delenv(joining.SECRET_VARIABLE, raising=False)


@pytest.fixture
def network(monkeypatch):
    forkserver.ensure_running()  # in the namespace of the tests themselves
    try:
        made = Network()
    except (OSError, subprocess.CalledProcessError) as error:
        pytest.skip(f"making network namespaces takes root and iproute2: {error}")
    monkeypatch.setenv(joining.SECRET_VARIABLE, "correct horse")
    with contextlib.closing(made):
        yield made


@pytest.fixture
def start(llama, ranks):
    """Starts a node on a thread. Its future holds node 0's engine, or how another node ended."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]

    def node(rank, model=llama, network=None, **changes):
        options = OPTIONS | {"nnodes": 2, "node_rank": rank, "master_port": port}
        options |= {"master_addr": ADDRESSES[0]} if network else {}
        with network.on(rank) if network else contextlib.nullcontext():
            return cpu_llm(model, **options | changes)

    pool = ThreadPoolExecutor(8)
    yield lambda *arguments, **changes: pool.submit(node, *arguments, **changes)
    pool.shutdown(wait=False)


def ending(node):
    return node.exception(timeout=60)


@pytest.mark.usefixtures("quick_heartbeats")
def test_a_cut_cable_and_a_killed_rank_change_no_text(
    start, network, ranks, expected, monkeypatch, caplog
):
    def cut_until_noticed():
        network.cut()
        eventually(lambda: "node 1 at 10.77.0.2 (pipeline stage 1, stage 2) has st" in caplog.text)
        eventually(lambda: "Node 0 has stopped responding" in caplog.text)
        network.mend()

    other = start(1, network=network, pipeline_parallel_size=3)
    eventually(lambda: "Waiting for node 0 at 10.77.0.1" in caplog.text)
    with start(0, network=network, pipeline_parallel_size=3).result(60) as llm:
        addresses = {each.laddr.ip for rank in ranks for each in rank.net_connections("tcp4")}
        assert addresses <= {"127.0.0.1", ADDRESSES[1]}
        on_results(monkeypatch, {4: cut_until_noticed, 14: ranks[1].kill})
        assert complete(llm, PROMPT, PARAMS) == expected
        assert len(ranks) == 3  # the cut cost no weights
        assert llm.stats().accepted_tokens > 0
    assert "on node 1 was killed by SIGKILL" in caplog.text
    assert ending(other).code is None


@pytest.mark.usefixtures("quick_heartbeats")
def test_neither_idleness_nor_a_long_step_is_a_loss(start, expected, monkeypatch, caplog):
    first = start(0, nnodes=3)
    others = [start(2, nnodes=3)]
    eventually(
        lambda: "Waiting for node 1 to join" in caplog.text or "node 1, node 2" in caplog.text
    )
    others.append(start(1, nnodes=3))
    with first.result(60) as llm:
        silence = (link.MISSED_HEARTBEATS + 2) * link.HEARTBEAT_SECONDS
        on_results(monkeypatch, {2: lambda: time.sleep(silence)})
        assert complete(llm, PROMPT, PARAMS) == expected
    assert "requests wait" not in caplog.text
    assert all(isinstance(ending(each), SystemExit) for each in others)


def other_weights(folder):
    tensors = load_file(folder / "model.safetensors")
    tensors["model.norm.weight"] += 1
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


@pytest.mark.parametrize(
    ("spoil", "changes", "message"),
    [
        (None, {"quantization": "int8"}, "node 1 has quantization 'int8', but node 0 has None"),
        (None, {"nnodes": 3}, "node 1 has .* 3, but node 0 has 2"),
        (other_weights, {}, "node 1 has another model .* model.safetensors differs"),
        (lambda at: edit_json(at / "config.json", rms_norm_eps=0.5), {}, "node 1 .* config.json"),
    ],
)
def test_both_nodes_say_which_differs(start, llama, tmp_path, spoil, changes, message):
    copy = shutil.copytree(llama, tmp_path / "copy")
    if spoil:
        spoil(copy)
    for node in [start(0), start(1, copy, **changes)]:
        with pytest.raises(ValueError, match=message):
            node.result(60)


def test_a_node_must_rejoin_as_it_was(start, monkeypatch, caplog):
    def crash(self, event):
        if isinstance(event, Start):
            monkeypatch.setattr(Node, "_handle", handle)
            handle(self, event)
            eventually(first.done)
            raise KeyboardInterrupt
        handle(self, event)

    handle = Node._handle
    monkeypatch.setattr(Node, "_handle", crash)
    first = start(0)
    assert isinstance(ending(start(1)), KeyboardInterrupt)
    with first.result(60):
        assert "device, backend and threads it had" in str(ending(start(1, backend="reference")))
        start(1)
        eventually(lambda: "All stages are back" in caplog.text)


@pytest.mark.parametrize("refusing", [0, 1])
def test_a_node_that_refuses_to_start_tells_the_other(start, refusing, tmp_path, caplog):
    other = start(1 - refusing)
    eventually(lambda: "Waiting for node" in caplog.text)
    assert "config.json" in str(ending(start(refusing, tmp_path)))
    assert f"node {refusing} could not start" in str(ending(other))


@pytest.mark.parametrize("rank", [0, 1])
def test_no_node_waits_without_end(start, rank):
    error = ending(start(rank, distributed_timeout_seconds=0.1))
    assert "distributed_timeout_seconds" in str(error)


def test_a_missing_flag_is_spelt_out(llama):
    ours, theirs = (
        joining.identify(EngineOptions(model=str(llama), speculative_config=each))
        for each in ({"method": "ngram"}, None)
    )
    assert ours.difference(theirs, 1).endswith("""--speculative-config '{"method": "ngram"}'""")


def test_a_size_that_node_0_refuses_keeps_no_node_waiting(start, monkeypatch):
    monkeypatch.setattr(joining, "TELLING_SECONDS", 0.2)
    assert "tensor_parallel_size" in str(ending(start(1, tensor_parallel_size=3)))


def test_node_0_hears_why_a_node_cannot_take_its_stage(start, monkeypatch):
    def refuse(self, spec):
        raise ValueError("there is no folder 'a/model'")

    monkeypatch.setattr(Node, "_localise", refuse)
    first, second = start(0), start(1)
    assert "on node 1 failed: there is no folder" in str(ending(first))
    assert "there is no folder" in str(ending(second))


def test_a_web_server_is_not_taken_for_node_0(start, monkeypatch):
    class Refusing(socketserver.BaseRequestHandler):
        def handle(self):
            while self.request.recv(100):
                self.request.sendall(b"HTTP/1.1 400 Bad Request\r\n\r\n")

    monkeypatch.setattr(rendezvous, "STORE_TIMEOUT", datetime.timedelta(seconds=0.2))
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Refusing) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, daemon=True).start()
        error = ending(start(1, master_port=server.server_address[1]))
        server.shutdown()
    assert "is not node 0's store" in str(error)


def test_what_lies_beside_the_weights_is_not_compared(llama, tmp_path):
    copy = shutil.copytree(llama, tmp_path / "copy")
    (copy / "pytorch_model_fsdp_0").mkdir()
    (copy / "._model.safetensors").touch()
    first, second = (joining.identify(EngineOptions(model=str(each))) for each in (llama, copy))
    assert first == second


def test_a_gguf_may_have_another_name_on_each_node(start, llama, tmp_path):
    for name in ("a", "b"):
        (tmp_path / name).mkdir()
        tiny_gguf.convert(llama, tmp_path / name / f"{name}.gguf", split_max_tensors=30)
    with cpu_llm(tmp_path / "a", **OPTIONS) as llm:
        expected = complete(llm, PROMPT, PARAMS)
    other = start(1, tmp_path / "b")
    with start(0, tmp_path / "a").result(60) as llm:
        assert complete(llm, PROMPT, PARAMS) == expected
    assert ending(other).code is None


@pytest.mark.parametrize("given", ["b", "b:b", "b/b-00001-of-00002.gguf"])
def test_a_gguf_is_compared_in_every_part_however_it_is_named(llama, tmp_path, given):
    copy = shutil.copytree(llama, tmp_path / "copy")
    other_weights(copy)
    for name, source in {"a": llama, "b": copy}.items():
        (tmp_path / name).mkdir()
        tiny_gguf.convert(source, tmp_path / name / f"{name}.gguf", split_max_tensors=30)
    ours, theirs = (
        joining.identify(EngineOptions(model=f"{tmp_path}/{each}"))
        for each in ("a/a-00001-of-00002.gguf", given)
    )
    assert ours.difference(theirs, 1).endswith("its GGUF file differs")


def test_an_order_names_each_tensor_once(llama):
    with cpu_llm(llama, **OPTIONS) as llm:
        plan, specs = llm._engine.plan, llm._engine.ranks * 8
    sent = messages.encode(Assign(plan, specs))
    assert sent.count(b"lm_head.weight") == messages.encode(plan).count(b"lm_head.weight") > 0
    assert decode(sent, type=Assign).plan.source.index == plan.source.index


def test_another_version_is_named():
    ours, theirs = (joining.Identity({"Outrider": each}, {}, {}) for each in ("1.0", "1.1"))
    assert ours.difference(theirs, 2) == "node 2 has Outrider version 1.1, but node 0 has 1.0"


def test_a_wrong_secret_is_turned_away_and_the_wait_goes_on(start, expected, monkeypatch, caplog):
    monkeypatch.setenv(joining.SECRET_VARIABLE, "right")
    first = start(0)
    eventually(lambda: "Waiting for node 1" in caplog.text)
    monkeypatch.setenv(joining.SECRET_VARIABLE, "wrong")
    assert "different secrets" in str(ending(start(1)))
    monkeypatch.setenv(joining.SECRET_VARIABLE, "right\n")
    start(1)
    with first.result(60) as llm:
        assert complete(llm, PROMPT, PARAMS) == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"nnodes": 2, "master_addr": ADDRESSES[0]}, "OUTRIDER_CLUSTER_SECRET"),
        ({"nnodes": 2, "node_rank": 1, "master_addr": ADDRESSES[0]}, "OUTRIDER_CLUSTER_SECRET"),
        ({"nnodes": 2, "node_rank": 2}, "node_rank is 2, but nnodes is 2"),
        ({"nnodes": 3, "pipeline_parallel_size": 2}, "at least one for each"),
    ],
)
def test_refusals(llama, options, message):
    with pytest.raises(ValueError, match=message):
        cpu_llm(llama, **OPTIONS | options)


def test_each_node_needs_only_its_own_shards(start, llama, tmp_path, expected):
    tensors = load_file(llama / "model.safetensors")
    late = ("model.layers.4", "model.layers.5", "model.norm", "lm_head")
    homes = {name: int(name.startswith(late)) for name in tensors}
    listing = {name: f"part{home}.safetensors" for name, home in homes.items()}
    for node in range(2):
        (folder := tmp_path / str(node)).mkdir()
        shutil.copy(llama / "config.json", folder)
        edit_json(folder / "model.safetensors.index.json", weight_map=listing)
        own = {name: tensors[name] for name in tensors if homes[name] == node}
        save_file(own, folder / f"part{node}.safetensors")
    nodes = [start(n, tmp_path / str(n), pipeline_layer_partition=[4, 2]) for n in range(2)]
    with nodes[0].result(60) as llm:
        assert complete(llm, PROMPT, PARAMS) == expected
    nodes = [start(n, tmp_path / str(n), pipeline_layer_partition=[3, 3]) for n in range(2)]
    for node in nodes:
        with pytest.raises((ValueError, StageError), match=r"node 1 .*part0\.safetensors"):
            node.result(60)


def test_the_default_partition_follows_speed_and_memory(start, monkeypatch):
    monkeypatch.setattr(machine, "_speed", lambda backend, device, threads: threads)
    start(1, num_threads=2)
    with start(0).result(60) as llm:
        assert llm._engine.plan.layer_counts == (2, 4)
    costs = [10] * 12
    assert balance(costs, costs, [StageBudget(1), StageBudget(3)]) == [3, 9]
    assert balance(costs, costs, [StageBudget(1), StageBudget(3, memory=60)]) == [7, 5]
    with pytest.raises(ValueError, match="no room"):
        balance(costs, costs, [StageBudget(1, 60), StageBudget(3, 60)])


def test_a_killed_node_rejoins_from_the_command_line(llama, network, expected, monkeypatch, caplog):
    caplog.set_level(logging.INFO)
    flags = f"--nnodes 2 --node-rank 1 --master-addr {ADDRESSES[0]} --skip-tokenizer-init"
    command = [sys.executable, "-m", "outrider", "serve", llama, *flags.split(), "--device", "cpu"]

    def launch():
        with network.on(1):
            return subprocess.Popen(command)

    def kill_and_restart():
        orphans.extend(psutil.Process(nodes[0].pid).children())
        nodes[0].kill()
        nodes.append(launch())

    nodes, orphans = [launch()], []
    with network.on(0):
        llm = cpu_llm(llama, nnodes=2, master_addr=ADDRESSES[0], skip_tokenizer_init=True)
    with llm:
        on_results(monkeypatch, {20: kill_and_restart})
        assert complete(llm, PROMPT, PARAMS) == expected
    assert "node 1 at 10.77.0.2 (pipeline stage 1) has disconnected" in caplog.text
    assert [node.wait(60) for node in nodes] == [-9, 0]
    assert orphans and not any(map(is_alive, orphans))


def is_alive(process):
    return process.is_running() and process.status() != psutil.STATUS_ZOMBIE


def test_torchrun(llama, expected, tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "from outrider import LLM, SamplingParams\n"
        f"llm = LLM({str(llama)!r}, device='cpu', pipeline_parallel_size=2, "
        "skip_tokenizer_init=True)\n"
        "params = SamplingParams(seed=2, max_tokens=60, ignore_eos=True, logit_bias={4: 9})\n"
        f"print(llm.generate({{'prompt_token_ids': {PROMPT}}}, params)[0].outputs[0].token_ids)\n"
        "print([rank.node for rank in llm._engine.ranks])"
    )
    launcher = "-m torch.distributed.run --nproc-per-node 2 --local-addr 127.0.0.1 --standalone"
    done = subprocess.run(
        [sys.executable, *launcher.split(), script], capture_output=True, text=True, timeout=200
    )
    assert (done.returncode, done.stdout) == (0, f"{expected.token_ids}\n[0, 1]\n"), done.stderr


def test_node_0_alone_decides_on_the_default_drafter(start, tmp_path):
    """A hybrid's rings need room for its drafts, on every node."""
    model, auto = tiny_models.make("qwen3_next", tmp_path), {"method": "auto", "adaptive": False}
    params = PARAMS.replace(temperature=3, logit_bias=dict.fromkeys((1, 3, 5), 30))
    other = start(1, model, speculative_config=None)
    with start(0, model, speculative_config=auto).result(60) as llm:
        found = complete(llm, PROMPT, params)
        assert 0 < llm.stats().accepted_tokens < llm.stats().draft_tokens
        llm._engine.scheduler.stop_drafting()
        assert complete(llm, PROMPT, params) == found
    with cpu_llm(model, skip_tokenizer_init=True) as llm:
        assert complete(llm, PROMPT, params) == found and ending(other).code is None
