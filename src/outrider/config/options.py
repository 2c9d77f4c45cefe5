"""The engine's options. Each is defined here once, as a Python keyword and as a flag."""

import re
from typing import Annotated, Any, Literal

from msgspec import Meta

from outrider.config.kv_transfer import KVTransferConfig
from outrider.config.pasted import STORED_FORMATS
from outrider.config.speculative import Quantization, SpeculativeConfig
from outrider.validation import Count, Positive, Settings, doc

FloatType = Literal["auto", "float32", "bfloat16", "float16"]
DEVICE = re.compile(r"auto|cpu|(cuda|npu)(:[0-9]+)?")

# The share of free memory, after the weights are loaded, that the cache may grow into on a CPU.
CPU_CACHE_SHARE = 0.5


class EngineOptions(Settings, kw_only=True):
    model: Annotated[str, doc("A Hugging Face model name, a folder, a .gguf file, or NAME:Q4_K_M.")]
    tokenizer: Annotated[str | None, doc("Take the tokenizer from this model instead.")] = None
    revision: Annotated[str | None, doc("A branch, tag or commit on the hub.")] = None
    trust_remote_code: Annotated[bool, doc("Run a tokenizer's own code.")] = False
    skip_tokenizer_init: Annotated[bool, doc("Work on token ids alone.")] = False
    hf_overrides: Annotated[dict[str, Any] | None, doc("Replaces values in config.json.")] = None
    max_model_len: Annotated[
        Positive | None, doc("Longest prompt plus completion. Unset: the model's, if it fits.")
    ] = None
    lora: Annotated[
        str | None, doc("A PEFT LoRA adapter to merge at load: a folder or a hub name.")
    ] = None
    seed: Annotated[int | None, doc("From which requests that have no seed draw theirs.")] = None
    generation_config: Annotated[
        Literal["auto", "vllm"], doc("vllm: ignore the model's sampling defaults.")
    ] = "auto"
    override_generation_config: Annotated[
        dict[str, Any] | None, doc('Sampling defaults, such as {"temperature": 0.6}.')
    ] = None
    load_format: Annotated[Literal["auto", "dummy"], doc("dummy: random weights.")] = "auto"

    dtype: Annotated[FloatType, doc("Of unquantised weights. auto keeps the checkpoint's.")] = (
        "auto"
    )
    quantization: Annotated[Quantization | None, doc("Quantise the weights at load.")] = None
    stored_format: Annotated[
        str | None, doc("Refuse a checkpoint that is not stored so, as in awq.")
    ] = None
    kv_cache_dtype: Annotated[
        Literal[FloatType, "int8"], doc("auto: 16 bits, unless dtype is float32.")
    ] = "auto"

    device: Annotated[
        list[str] | str,
        doc("auto, cpu, cuda, cuda:N, npu or npu:N; or one for each stage, as in cuda,cpu."),
    ] = "auto"
    backend: Annotated[
        Literal["auto", "reference", "cpu", "cuda", "npu"],
        doc("cpu: native kernels. cuda and npu: Triton kernels. reference: plain PyTorch."),
    ] = "auto"
    num_threads: Annotated[
        Annotated[int, Meta(ge=1, le=1024)] | None,
        doc("For this machine, shared among its ranks. Unset: one for each usable core."),
    ] = None
    enforce_eager: Annotated[bool, doc("Run ops one by one instead of replaying them.")] = False

    max_num_seqs: Annotated[Positive, doc("The most requests that run at once.")] = 64
    max_num_batched_tokens: Annotated[Positive, doc("The most tokens in one step.")] = 512
    block_size: Annotated[
        Positive | None,
        doc("Tokens in a cache block. Unset: 16 (V4: 128) per decode-context rank."),
    ] = None
    kv_cache_memory_bytes: Annotated[
        Positive | None,
        doc("Cache size for each device and rank. Unset on a CPU: half the free memory."),
    ] = None
    gpu_memory_utilization: Annotated[
        float, Meta(gt=0, le=1), doc("The share of a GPU's memory that may be filled.")
    ] = 0.9
    cpu_moe: Annotated[bool, doc("On a card, keep all routed experts in RAM.")] = False
    n_cpu_moe: Annotated[
        Count | None, doc("The same for the first N layers. Unset: as many as it takes to fit.")
    ] = None
    check_memory: Annotated[bool, doc("Refuse a model that would not fit, before loading.")] = True
    enable_prefix_caching: Annotated[bool, doc("Reuse the cache of shared prefixes.")] = True

    pipeline_parallel_size: Annotated[
        Positive | None, doc("Pipeline stages. Unset: one for each node.")
    ] = None
    pipeline_layer_partition: Annotated[
        list[int] | None, doc("Layers in each stage. Unset: balanced by cost.")
    ] = None
    tensor_parallel_size: Annotated[Positive, doc("Ranks that share each layer's weights.")] = 1
    enable_expert_parallel: Annotated[
        bool, doc("Tensor ranks each hold whole experts, not a shard of every one.")
    ] = False
    prefill_context_parallel_size: Annotated[
        Positive, doc("Ranks that share a prompt's tokens.")
    ] = 1
    decode_context_parallel_size: Annotated[Positive, doc("Ranks that share the cache.")] = 1
    cp_kv_cache_interleave_size: Annotated[
        Positive, doc("Tokens in a row that go to one decode-context rank.")
    ] = 1

    nnodes: Annotated[Positive | None, doc("Machines. Unset: what torchrun says, or one.")] = None
    node_rank: Annotated[Count | None, doc("This machine's number. Node 0 takes the requests.")] = (
        None
    )
    master_addr: Annotated[str | None, doc("Node 0's address. Unset: 127.0.0.1.")] = None
    master_port: Annotated[
        Annotated[int, Meta(ge=1, le=65535)] | None, doc("Where node 0 listens. Unset: 29501.")
    ] = None
    distributed_timeout_seconds: Annotated[
        float, Meta(gt=0, le=1e9), doc("How long nodes wait for each other to start.")
    ] = 1800
    recovery_timeout: Annotated[
        float,
        Meta(ge=0, le=1e9),
        doc("Seconds that requests wait for a lost stage. 0: they fail at once."),
    ] = 120

    speculative_config: Annotated[
        dict[str, Any] | None,
        doc('The drafter, such as {"method": "auto"}, or none.'),
    ] = None
    kv_transfer_config: Annotated[
        dict[str, Any] | None,
        doc('A store for computed prompts, such as {"kv_connector": "disk"}.'),
    ] = None

    def __post_init__(self) -> None:
        if stored := STORED_FORMATS.fullmatch(str(self.quantization)):
            self.quantization, self.stored_format = None, stored[1]
        self.dtype = _dtype_name(self.dtype)
        if str(self.speculative_config).lower() == "none":
            self.speculative_config = None
        self.kv_cache_dtype = _dtype_name(self.kv_cache_dtype)
        super().__post_init__()
        self.device = _device_names(self.device)
        for name, entries in self._per_stage().items():
            if len(entries) != self.num_stages:
                raise ValueError(
                    f"{name} has {len(entries)} entries, but "
                    f"pipeline_parallel_size is {self.num_stages}; give one entry for each stage"
                )
        self.speculation()  # a bad config is refused now, not after a download
        self.kv_transfer()

    @property
    def tokens_per_block(self) -> int:
        """Start-up fills in the model's choice."""
        return self.block_size or 16

    @property
    def num_nodes(self) -> int:
        return self.nnodes or 1

    @property
    def num_stages(self) -> int:
        return self.pipeline_parallel_size or max(
            [self.num_nodes, *map(len, self._per_stage().values())]
        )

    @property
    def ranks_per_stage(self) -> int:
        contexts = self.prefill_context_parallel_size * self.decode_context_parallel_size
        return self.tensor_parallel_size * contexts

    def kv_transfer(self) -> KVTransferConfig | None:
        if self.kv_transfer_config is None:
            return None
        return KVTransferConfig.from_keywords(self.kv_transfer_config, "kv_transfer_config key")

    def speculation(self) -> SpeculativeConfig | None:
        if self.speculative_config is None:
            return None
        implied = {"method": "draft_model"} if "model" in self.speculative_config else {}
        keys = implied | self.speculative_config
        return SpeculativeConfig.from_keywords(keys, "speculative_config key")

    def _per_stage(self) -> dict[str, list[Any]]:
        given = {"pipeline_layer_partition": self.pipeline_layer_partition, "device": self.device}
        return {name: value for name, value in given.items() if isinstance(value, list)}


def _device_names(device: list[str] | str) -> list[str] | str:
    """One name for all stages, or a list with one for each."""
    names = [name.strip() for name in (device.split(",") if isinstance(device, str) else device)]
    if not (names and all(map(DEVICE.fullmatch, names))):
        raise ValueError(
            "device: expected one of 'auto', 'cpu', 'cuda', 'cuda:N', 'npu', 'npu:N', "
            f"or one of them for each stage (given {device!r:.80})"
        )
    return names if len(names) > 1 else names[0]


def _dtype_name(dtype: Any) -> Any:
    """Takes `torch.float16` and vLLM's "half" and "float" too."""
    name = str(dtype).removeprefix("torch.")
    return {"half": "float16", "float": "float32"}.get(name, name)
