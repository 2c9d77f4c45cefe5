"""What users of cd7b67a rely on. Additions pass; a removal, a new name or a new default fails."""

import dataclasses
import gc
import importlib.metadata
import inspect
import json
import logging
import os
import re
import socket
import subprocess
import sys
import tarfile
from contextlib import contextmanager
from pathlib import Path

import httpx2
import pytest

import outrider
from outrider import LLM, SamplingParams
from outrider.cache.stores import Connector
from outrider.cli import main

NAMES = """LLM AsyncLLM SamplingParams StructuredOutputsParams RequestOutput CompletionOutput
    Logprob Stats StageError"""
CHAT = "tools=None, chat_template=None, chat_template_kwargs=None"
SAMPLING = """n=1, temperature=1.0, top_p=1.0, top_k=0, min_p=0.0, seed=None, max_tokens=16,
    min_tokens=0, stop=None, stop_token_ids=None, ignore_eos=False, presence_penalty=0.0,
    frequency_penalty=0.0, repetition_penalty=1.0, logit_bias=None, logprobs=None,
    prompt_logprobs=None, skip_special_tokens=True, structured_outputs=None"""
SIGNATURES = {
    "LLM": "model",
    "LLM.generate": "self, prompts, sampling_params=None, *, use_tqdm=True",
    "LLM.chat": f"self, messages, sampling_params=None, *, use_tqdm=True, {CHAT}",
    "AsyncLLM": "model",
    "AsyncLLM.generate": "self, prompt, sampling_params=None",
    "AsyncLLM.chat": f"self, messages, sampling_params=None, *, {CHAT}",
    "AsyncLLM.check_health": "self",
    **{
        f"{owner}.{method}": "self"
        for owner in ("LLM", "AsyncLLM")
        for method in ("get_default_sampling_params", "get_tokenizer", "stats", "close")
    },
    "SamplingParams": f"*, {SAMPLING}",
    "StructuredOutputsParams": """*, json=None, json_object=None, regex=None, choice=None,
        grammar=None""",
    "RequestOutput": "prompt, prompt_token_ids, prompt_logprobs, num_cached_tokens, outputs",
    "CompletionOutput": """index, text, token_ids, finish_reason, stop_reason, logprobs,
        cumulative_logprob""",
    "CompletionOutput.extend": "self, later",
    "Logprob": "logprob, rank, decoded_token=None",
    "Stats": """steps=0, prompt_tokens=0, cached_tokens=0, generated_tokens=0, preemptions=0,
        draft_rounds=0, draft_tokens=0, accepted_tokens=0, draft_tokens_by_position=<factory>,
        accepted_tokens_by_position=<factory>, stage_busy_seconds=<factory>,
        store_loaded_tokens=0, store_saved_tokens=0, store_errors=0""",
}

UNSET = """tokenizer revision hf_overrides max_model_len quantization num_threads block_size
    kv_cache_memory_bytes pipeline_parallel_size pipeline_layer_partition nnodes node_rank
    master_addr master_port speculative_config kv_transfer_config"""
OPTIONS = dict.fromkeys(UNSET.split()) | {
    "trust_remote_code": False,
    "skip_tokenizer_init": False,
    "load_format": "auto",
    "dtype": "auto",
    "kv_cache_dtype": "auto",
    "device": "auto",
    "backend": "auto",
    "enforce_eager": False,
    "max_num_seqs": 64,
    "max_num_batched_tokens": 512,
    "gpu_memory_utilization": 0.9,
    "enable_prefix_caching": True,
    "tensor_parallel_size": 1,
    "prefill_context_parallel_size": 1,
    "decode_context_parallel_size": 1,
    "cp_kv_cache_interleave_size": 1,
    "recovery_timeout": 120,
}
SPECULATIVE_KEYS = {
    "model": None,
    "revision": None,
    "num_speculative_tokens": 7,
    "adaptive": True,
    "run_ahead": True,
    "quantization": None,
    "prompt_lookup_min": None,
    "prompt_lookup_max": None,
    "eagle_aux_hidden_state_layer_ids": None,
}


def as_flags(name, default):
    flag = name.replace("_", "-")
    return f"--{flag},--no-{flag}" if default in ("True", "False") else f"--{flag}"


# Spellings of one flag are joined by commas, and any default follows an equals sign.
ENGINE_FLAGS = " ".join(
    as_flags(name, str(default)) + ("" if default is None else f"={default}")
    for name, default in OPTIONS.items()
)
ENGINE_FLAGS += """ --pipeline-parallel-size,-pp --tensor-parallel-size,-tp=1
    --speculative-config,-sc --prefill-context-parallel-size,-pcp=1
    --decode-context-parallel-size,-dcp=1"""
SAMPLING_FLAGS = " ".join(as_flags(*each.strip().split("=")) for each in SAMPLING.split(","))
LISTENING_FLAGS = """--host=127.0.0.1 --port=8000 --api-key --allowed-origins --shutdown-timeout=60
    --access-log,--no-access-log=access-log"""
COMMANDS = {
    "generate": f"{ENGINE_FLAGS} {SAMPLING_FLAGS} --file,--input,-f --raw --system --json",
    "chat": f"{ENGINE_FLAGS} {SAMPLING_FLAGS} --system",
    "serve": f"""{ENGINE_FLAGS} {LISTENING_FLAGS} --served-model-name --chat-template
        --tool-call-parser --reasoning-parser --max-waiting-requests=1024""",
    "route": f"{LISTENING_FLAGS} --prefill --decode --server-api-key",
    "plan": f"{ENGINE_FLAGS} --json",
    "bench": f"""{ENGINE_FLAGS} {SAMPLING_FLAGS} --file,-f --prefill-tokens=512 --concurrency=16
        --repeats=3 --json --plot""",
    "train-drafter": f"{ENGINE_FLAGS} --output --prompts --minutes=60 --max-disk-gb=16",
}
CHOICES = {
    "--load-format": "auto dummy",
    "--dtype": "auto float32 bfloat16 float16",
    "--quantization": "int8 int4",
    "--kv-cache-dtype": "auto float32 bfloat16 float16 int8",
    "--backend": "auto reference cpu cuda",
    "--tool-call-parser": "hermes llama3_json deepseek_v3 deepseek_v31",
    "--reasoning-parser": "deepseek_r1 qwen3 none",
}
PLAN_KEYS = "parameters active_parameters max_model_len stages ranks_per_stage"
STAGE_KEYS = "first_layer num_layers weight_bytes cache_bytes_per_token cache_bytes_per_request"

ROUTES = {
    "POST /v1/chat/completions": {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 4},
    "POST /v1/completions": {"prompt": "Hi", "max_tokens": 4},
    "POST /v1/responses": {"input": "Hi", "max_output_tokens": 16},
    "POST /tokenize": {"prompt": "Hi"},
    "POST /detokenize": {"tokens": [1, 2]},
    "GET /v1/models": None,
    "GET /v1/models/tiny/llama": None,
    "GET /tokenizer_info": None,
    "GET /health": None,
    "GET /metrics": None,
}
METRICS = {
    "vllm:{}": "num_requests_running num_requests_waiting kv_cache_usage_perc gpu_cache_usage_perc",
    "vllm:{}_total": """prompt_tokens generation_tokens prefix_cache_queries prefix_cache_hits
        num_preemptions request_success external_prefix_cache_hits spec_decode_num_drafts
        spec_decode_num_draft_tokens spec_decode_num_accepted_tokens
        spec_decode_num_accepted_tokens_per_pos""",
    "vllm:{}_seconds_bucket": """time_to_first_token inter_token_latency e2e_request_latency
        request_queue_time request_prefill_time request_decode_time request_inference_time
        request_time_per_output_token""",
    "vllm:{}_bucket": "request_prompt_tokens request_generation_tokens",
    "outrider:{}_total": "stage_busy_seconds kv_store_saved_tokens kv_store_errors",
}
EXTRA_LABELS = {
    "vllm:request_success_total": "finished_reason",
    "vllm:spec_decode_num_accepted_tokens_per_pos_total": "position",
    "outrider:stage_busy_seconds_total": "stage",
}

SMALL = {"device": "cpu", "num_threads": 1, "kv_cache_memory_bytes": 8 << 20}
SMALL_FLAGS = [f"--{name.replace('_', '-')}={value}" for name, value in SMALL.items()]
PROMPT = {"prompt_token_ids": list(range(40))}
GREEDY = SamplingParams(temperature=0, ignore_eos=True)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    with tarfile.open(Path(__file__).with_name("head.tar.xz")) as archive:
        archive.extractall(folder, filter="data")
    return str(folder / "target")


@pytest.fixture(autouse=True)
def cache_home(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return tmp_path


@pytest.fixture
def command(monkeypatch, capsys, caplog):
    """Runs the entry point in this process, without its lasting effects, and gives its stdout."""
    monkeypatch.setenv("COLUMNS", "400")
    monkeypatch.setattr(gc, "set_threshold", lambda *_: None)
    monkeypatch.setattr(logging, "basicConfig", lambda **_: None)
    caplog.set_level(logging.INFO, "outrider")

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["outrider", *arguments])
        with pytest.raises(SystemExit) as stop:
            main()
        assert not stop.value.code
        return re.sub(r"\x1b\[[\d;]*m", "", capsys.readouterr().out)

    return run


@contextmanager
def process(*arguments, **variables):
    inherited = {name: value for name, value in os.environ.items() if "API_KEY" not in name}
    line = [sys.executable, "-m", "outrider", *arguments]
    with subprocess.Popen(line, env=inherited | variables, stderr=subprocess.PIPE, text=True) as it:
        try:
            yield it
        finally:
            it.kill()


@contextmanager
def listening(*arguments, **variables):
    with process(*arguments, "--port=0", "--no-access-log", **variables) as server:
        said = ""
        while not (url := re.search(r"http://127\.0\.0\.1:\d+$", said)):
            said += (line := server.stderr.readline())
            assert line, said
        with httpx2.Client(base_url=url[0], trust_env=False, timeout=60) as client:
            yield client


def generate(model, **options):
    with LLM(model, **SMALL | options) as llm:
        [result] = llm.generate(PROMPT, GREEDY, use_tqdm=False)
    return result, llm.stats()


def test_names():
    assert set(NAMES.split()) <= set(outrider.__all__)
    assert all(inspect.isclass(getattr(outrider, name)) for name in NAMES.split())
    assert issubclass(outrider.StageError, RuntimeError)
    assert hasattr(outrider.AsyncLLM, "__aenter__") and hasattr(outrider.AsyncLLM, "__aexit__")
    for name in ("RequestOutput", "CompletionOutput", "Logprob", "Stats"):
        assert dataclasses.is_dataclass(getattr(outrider, name))
    [script] = importlib.metadata.entry_points(group="console_scripts", name="outrider")
    assert script.load() is main


@pytest.mark.parametrize("name", SIGNATURES)
def test_signatures(name):
    owner, _, method = name.partition(".")
    found = getattr(outrider, owner)
    now = inspect.signature(getattr(found, method) if method else found).parameters
    by_position, _, by_keyword = (
        dict(re.findall(r"(\w+)(?:=([^,]+))?", part)) for part in SIGNATURES[name].partition("*")
    )
    positional = [key for key, each in now.items() if each.kind == each.POSITIONAL_OR_KEYWORD]
    assert positional[: len(by_position)] == list(by_position)
    released = by_position | by_keyword
    for key, default in released.items():
        assert now[key].kind != now[key].POSITIONAL_ONLY
        assert not default or repr(now[key].default) == default, key
    for key in now.keys() - released.keys():
        is_variadic = now[key].kind in (now[key].VAR_POSITIONAL, now[key].VAR_KEYWORD)
        assert is_variadic or now[key].default is not now[key].empty, f"{key} is now required"


def test_every_option_is_a_keyword(model):
    """Only the help shows their defaults, so test_flags checks those."""
    generate(model, **OPTIONS | SMALL)
    outrider.AsyncLLM(model=model, **OPTIONS | SMALL).close()


def test_speculative_config(model):
    generate(model, speculative_config={"method": "ngram"} | SPECULATIVE_KEYS)
    # A model implies the method draft_model.
    _, stats = generate(model, speculative_config={"model": model, "adaptive": False})
    assert len(stats.draft_tokens_by_position) == SPECULATIVE_KEYS["num_speculative_tokens"]


def test_a_store_by_default_saves_and_loads_under_xdg_cache_home(model, cache_home):
    runs = [generate(model, kv_transfer_config={"kv_connector": "disk"}) for _ in range(2)]
    assert [result.num_cached_tokens for result, _ in runs] == [0, 32]
    assert any(cache_home.glob("outrider/kv/*.kv")) and any(cache_home.glob("outrider/digests/*"))


def test_kv_transfer_config(model, tmp_path):
    extra = {"path": str(tmp_path / "store"), "max_bytes": 10 << 30, "timeout": 5}
    disk = {"kv_connector": "disk", "kv_connector_extra_config": extra}
    disk |= {"kv_connector_module_path": None}
    roles = [("kv_consumer", 0), ("kv_producer", 0), ("kv_producer", 0), ("kv_consumer", 32)]
    for role, cached in [*roles, ("kv_both", 32)]:
        result, _ = generate(model, kv_transfer_config=disk | {"kv_role": role})
        assert result.num_cached_tokens == cached


def test_the_valkey_connectors_keys(model, tmp_path):
    pytest.importorskip("valkey")
    extra = {"url": f"unix://{tmp_path}/absent", "timeout": 5}
    config = {"kv_connector": "valkey", "kv_connector_extra_config": extra}
    LLM(model, kv_transfer_config=config, **SMALL).close()


class Folder(Connector):
    """As docs/kv-stores.md has a user write one."""

    def __init__(self, config):
        self.folder = Path(config["folder"])

    def has(self, keys):
        return [(self.folder / key).exists() for key in keys]

    def get(self, keys):
        paths = [self.folder / key for key in keys]
        return [path.read_bytes() if path.exists() else None for path in paths]

    def put(self, entries):
        for key, entry in entries.items():
            (self.folder / key).write_bytes(entry)

    def delete(self, keys):
        for key in keys:
            (self.folder / key).unlink(missing_ok=True)


def test_a_users_connector_saves_and_hits(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("entries")
    config = {"kv_connector": "Folder", "kv_connector_module_path": __name__}
    config |= {"kv_connector_extra_config": {"folder": str(folder)}}
    (cold, _), (hit, stats) = (generate(model, kv_transfer_config=config) for _ in range(2))
    assert (cold.num_cached_tokens, hit.num_cached_tokens, stats.store_errors) == (0, 32, 0)
    assert hit.outputs[0].token_ids == cold.outputs[0].token_ids
    assert all(re.fullmatch("[0-9a-f]{64}", path.name) for path in folder.iterdir())
    assert Connector.max_bytes is None and callable(Connector.close)


def flag_rows(help_text):
    """Each spelling of each flag, with the flag's whole row."""
    rows = re.split(r"\n\W[ *]{1,5}(?=--\w)", help_text)[1:]
    rows = [" ".join(re.sub(r"[^ -~]", " ", row).split()) for row in rows]
    names = [re.match(r"(-[\w-]+[ ,]*)+", row)[0] for row in rows]
    return {flag: row for row, some in zip(rows, names) for flag in re.findall(r"[\w-]+", some)}


@pytest.mark.parametrize("name", COMMANDS)
def test_flags(name, command):
    rows = flag_rows(command(name, "--help"))
    for released in COMMANDS[name].split():
        flags, _, default = released.partition("=")
        [row] = {rows[flag] for flag in flags.split(",")}
        shown = re.search(r"\[default: \(?(.*?)\)?\]", row)
        assert (shown[1] if shown else "") == default, flags
        assert set(CHOICES.get(flags, "").split()) <= set(re.findall(r"\w+", row)), flags
    required = {flag for flag, row in rows.items() if "[required]" in row}
    assert required <= {"--prefill", "--decode", "--output"}


def test_serve_takes_vllms_hidden_flag(command):
    command("serve", "--enable-auto-tool-choice", "--help")


def test_plans_json(model, command):
    plan = json.loads(command("plan", model, "--json"))
    assert set(PLAN_KEYS.split()) <= plan.keys()
    assert set(STAGE_KEYS.split()) <= plan["stages"][0].keys()


def test_generates_json(model, command):
    lines = command("generate", model, "A", "B", "--json", "--max-tokens=2", *SMALL_FLAGS)
    results = [json.loads(line) for line in lines.splitlines()]
    assert len(results) == 2
    for found, name in [
        (results[0], "RequestOutput"),
        (results[0]["outputs"][0], "CompletionOutput"),
    ]:
        assert set(re.findall(r"\w+", SIGNATURES[name])) <= found.keys()


def check_routes(client, key):
    """Returns the labels of each metric."""
    for route, body in ROUTES.items():
        method, path = route.split()
        reply = client.request(method, path, json=body, headers={"Authorization": f"Bearer {key}"})
        assert reply.status_code == 200, (route, reply.text)
        keyless = 200 if path in ("/health", "/metrics") else 401
        assert client.request(method, path, json=body).status_code == keyless, route
    samples = re.findall(r"^([\w:]+)\{(.*)\}", client.get("/metrics").text, re.MULTILINE)
    return {name: set(re.findall(r'(\w+)="', labels)) for name, labels in samples}


def test_routes_metrics_and_the_variables_for_keys(model):
    drafter = json.dumps({"model": model, "adaptive": False})
    serve = ["serve", model, "--served-model-name=tiny/llama", "-sc", drafter, *SMALL_FLAGS]
    with listening(*serve, OUTRIDER_API_KEY="inner") as server:
        metrics = check_routes(server, "inner")
        for form, names in METRICS.items():
            for name in map(form.format, names.split()):
                assert {"model_name", "engine", EXTRA_LABELS.get(name, "engine")} <= metrics[name]
        route = ["route", f"--prefill={server.base_url}", f"--decode={server.base_url}"]
        with listening(*route, VLLM_API_KEY="outer", OUTRIDER_SERVER_API_KEY="inner") as router:
            assert "outcome" in check_routes(router, "outer")["outrider:router_prefills_total"]


def test_the_variable_for_the_instruction_set(model, monkeypatch):
    monkeypatch.setenv("OUTRIDER_INSTRUCTION_SET", "none")
    with pytest.raises(ValueError, match="OUTRIDER_INSTRUCTION_SET"):
        generate(model)


def test_the_variable_for_the_clusters_secret(model):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    line = ["generate", model, "Hi", "--nnodes=2", "--master-addr=127.0.0.1", *SMALL_FLAGS]
    line += [f"--master-port={port}"]
    with (
        process(*line, "--node-rank=0", OUTRIDER_CLUSTER_SECRET="one"),
        process(*line, "--node-rank=1", OUTRIDER_CLUSTER_SECRET="another") as stranger,
    ):
        assert "OUTRIDER_CLUSTER_SECRET" in stranger.communicate(timeout=60)[1]
        assert stranger.returncode
