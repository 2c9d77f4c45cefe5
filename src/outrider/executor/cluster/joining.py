"""How a node asks to join, and what must be the same on all of them.

A node leaves a signed `Hello` in node 0's store, and finds an `Answer` there. If that is a welcome,
the two connect under a key that takes the secret and a fresh nonce from each.
"""

import hashlib
import hmac
import importlib.metadata
import json
import os
import shlex
from typing import Any, Literal

import msgspec
import torch

from outrider.config.options import EngineOptions
from outrider.config.speculative import SpeculativeConfig
from outrider.distributed.rendezvous import is_loopback, resolve, sign
from outrider.executor.cluster.machine import Placement
from outrider.loading.origin import ADAPTER_CONFIG, MANIFEST, sampled_digest
from outrider.loading.repository import Repository
from outrider.speculation.methods import METHODS

SECRET_VARIABLE = "OUTRIDER_CLUSTER_SECRET"
HELLOS = "outrider/hellos"
MAX_HELLO_BYTES = 1 << 20
NONCE_BYTES, SIGNATURE_BYTES = 16, 32
NOTICE_SECONDS = 10  # between reminders of who is awaited
TELLING_SECONDS = 5  # that a node which cannot start spends on letting the others know
NO_LINK = "Node 0's store was reached, but %s. Nodes must reach each other on any TCP port"

# These describe a machine, so each node may have its own.
OWN_OPTIONS = (
    "model",
    "tokenizer",
    "lora",
    "revision",
    "seed",
    "generation_config",
    "override_generation_config",
    "stored_format",
    "device",
    "backend",
    "num_threads",
    "kv_cache_memory_bytes",
    "gpu_memory_utilization",
    "node_rank",
    "master_addr",
    "master_port",
    "distributed_timeout_seconds",
)


class Identity(msgspec.Struct):
    """Open-ended, so that any release can read another's and say how they differ."""

    versions: dict[str, str]
    options: dict[str, Any]
    files: dict[str, str]  # a digest of each of the model's files that the node has

    def difference(self, theirs: "Identity", node: int) -> str | None:
        for name, ours in self.versions.items():
            if (other := theirs.versions.get(name)) != ours:
                return f"node {node} has {name} version {other}, but node 0 has {ours}"
        for name, ours in self.options.items():
            if (other := theirs.options.get(name)) != ours:
                values = f"{other!r:.200}, but node 0 has {ours!r:.200}"
                shown = "set otherwise than node 0" if name == "kv_transfer_config" else values
                flag = "--" + name.replace("_", "-")
                if other is None and name != "kv_transfer_config":
                    value = ours if isinstance(ours, str) else json.dumps(ours)
                    return f"node {node} has no {name}; start it with {flag} {shlex.quote(value)}"
                return f"node {node} has {name} {shown}; give all nodes the same {flag}"
        for name, ours in self.files.items():
            if theirs.files.get(name, ours) != ours:
                return f"node {node} has another model than node 0: its {name} differs"
        return None


class Hello(msgspec.Struct):
    node: int
    address: str
    identity: Identity
    placements: msgspec.Raw  # read only once the versions are known to agree
    refusal: str = ""  # why the node will not start; it has no identity then

    def read_placements(self) -> list[Placement]:
        return msgspec.msgpack.decode(self.placements, type=list[Placement])


class Answer(msgspec.Struct):
    verdict: Literal["welcome", "taken", "refused"]
    reason: str = ""
    nonce: bytes = b""
    engine: bytes = b""  # tells a restarted node 0 from the one that was lost


def read_secret(options: EngineOptions) -> bytes:
    secret = os.environ.get(SECRET_VARIABLE, "").strip().encode()
    if options.num_nodes > 1 and not (secret or is_loopback(master_address(options))):
        raise ValueError(
            f"master_addr {options.master_addr} is beyond loopback, so a shared secret is "
            f"required; set {SECRET_VARIABLE} to the same long random text on every node"
        )
    return secret


def master_address(options: EngineOptions) -> str:
    assert options.master_addr
    try:
        return resolve(options.master_addr)
    except (OSError, UnicodeError) as error:
        raise ValueError(f"master_addr: cannot resolve {options.master_addr!r}: {error}") from None


def identify(options: EngineOptions) -> Identity:
    versions = {
        "Outrider": importlib.metadata.version("outrider"),
        "PyTorch": ".".join(torch.__version__.split(".")[:2]),  # gloo has no stable wire format
    }
    shared = {k: v for k, v in msgspec.to_builtins(options).items() if k not in OWN_OPTIONS}
    shared["pipeline_parallel_size"] = options.num_stages
    repository = Repository.of(options)
    files = _describe(repository, "")
    if adapter := repository.adapter:
        files |= _describe(adapter, "adapter's ")
    if (config := options.speculation()) and config.method == "auto":
        shared["speculative_config"] = None  # node 0 decides, and needs no other files for it
    elif config:
        # Each node has its own path to the drafter, and only draft heads run on other nodes.
        usual = msgspec.to_builtins(SpeculativeConfig(method="ngram"))
        own = {k: v for k, v in msgspec.to_builtins(config).items() if v != usual[k]}
        shared["speculative_config"] = (
            {"method": config.method} | own | ({"model": "PATH"} if config.model else {})
        )
        if METHODS[config.method].on_last_stage and config.model:
            files |= _describe(Repository(config.model, config.revision), "head's ")
    return Identity(versions, msgspec.json.decode(msgspec.json.encode(shared)), files)


def _describe(repository: Repository, prefix: str) -> dict[str, str]:
    config = msgspec.json.encode(
        repository.read_json(ADAPTER_CONFIG) or repository.read_json("config.json"), order="sorted"
    )
    found = {"config.json": hashlib.sha256(config).hexdigest()}
    if not repository.is_local:
        found["revision"] = repository.folder.name
    if parts := repository.local_gguf_parts():  # which may have other names on each node
        found["GGUF file"] = "".join(map(sampled_digest, parts))
    elif repository.gguf:
        found["choice of GGUF file"] = repository.gguf.files[0]
    else:
        for path in sorted(repository.folder.glob("*")):
            is_weights = path.suffix == ".safetensors" or path.match("pytorch_model*")
            is_weights |= path.name == MANIFEST  # it begins with a checksum of all checksums
            if is_weights and path.is_file() and not path.name.startswith("._"):  # macOS metadata
                found[path.name] = sampled_digest(path)
    return {prefix + name: digest for name, digest in found.items()}


def seal(secret: bytes, nonce: bytes, message: msgspec.Struct) -> bytes:
    body = nonce + msgspec.msgpack.encode(message)
    return body + sign(secret, body)


def unseal(secret: bytes, sealed: bytes) -> bytes | None:
    """The message, if it was sealed with this secret. Nothing is parsed before that is known."""
    body, signature = sealed[:-SIGNATURE_BYTES], sealed[-SIGNATURE_BYTES:]
    return body[NONCE_BYTES:] if hmac.compare_digest(signature, sign(secret, body)) else None


def answer_key(nonce: bytes) -> str:
    return f"outrider/answer/{nonce.hex()}"
