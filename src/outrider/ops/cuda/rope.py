"""Head norms, RoPE and the cache write, in one pass over the fused projection."""

# ruff: noqa: ANN001, ANN202
# mypy: disable-error-code="import, no-untyped-def, untyped-decorator"

import torch
import triton
import triton.language as tl
from torch import Tensor

from outrider.core.batch import Batch
from outrider.ops.base import Norm
from outrider.ops.cuda.launch import launch
from outrider.ops.cuda.lookup import describe_shard, held_before, holds
from outrider.ops.cuda.rows import inverse_rms, operand_dtype, saturate, to_int8
from outrider.ops.shard import Shard


def rotate_and_store(
    qkv: Tensor,
    rotations: Tensor,
    cache: tuple[Tensor, Tensor | None],
    batch: Batch,
    query_norm: Norm | None,
    key_norm: Norm | None,
    shard: Shard,
) -> Tensor:
    """Returns the queries in attention's type. A token with a negative KV slot is not stored."""
    _, _, kv_heads, size = cache[0].shape
    heads = qkv.shape[1] // size - 2 * kv_heads
    queries = qkv.new_empty(len(qkv), heads * size, dtype=operand_dtype(cache[0]))
    launch(
        _rotate_and_store,
        (len(qkv), 2),
        *(qkv, rotations, batch.positions, batch.kv_slots, queries, *cache, describe_shard(shard)),
        *(query_norm or (None, 0.0)),
        *(key_norm or (None, 0.0)),
        HEADS=heads,
        KV_HEADS=kv_heads,
        SIZE=size,
        PAIRS=rotations.shape[1] // 2,
        LIMIT=torch.finfo(queries.dtype).max,
        num_warps=8,
    )
    return queries


@triton.jit
def _rotate_and_store(
    qkv, rotations, positions, kv_slots, queries, cache, scales, share,
    query_gains, query_epsilon, key_gains, key_epsilon,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, SIZE: tl.constexpr, PAIRS: tl.constexpr,
    LIMIT: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    QUERIES: tl.constexpr = HEADS * SIZE
    KEYS: tl.constexpr = KV_HEADS * SIZE
    source = qkv + token * (QUERIES + 2 * KEYS)
    rotation = rotations + tl.load(positions + token).to(tl.int64) * (2 * PAIRS)
    kv_slot = tl.load(kv_slots + token).to(tl.int64)
    if tl.program_id(1) == 0:
        turned = _turn_heads(source, rotation, query_gains, query_epsilon, HEADS, SIZE, PAIRS)
        _store_heads(turned, queries, None, token, HEADS, SIZE, LIMIT)
    elif holds(share, kv_slot):
        row = 2 * held_before(share, kv_slot)
        keys = _turn_heads(
            source + QUERIES, rotation, key_gains, key_epsilon, KV_HEADS, SIZE, PAIRS
        )
        _store_heads(keys, cache, scales, row, KV_HEADS, SIZE, LIMIT)
        values = _turn_heads(source + QUERIES + KEYS, rotation, None, 0.0, KV_HEADS, SIZE, 0)
        _store_heads(values, cache, scales, row + 1, KV_HEADS, SIZE, LIMIT)


@triton.jit
def _store_heads(x, out, scales, row, HEADS: tl.constexpr, SIZE: tl.constexpr, LIMIT: tl.constexpr):
    heads, dims = tl.arange(0, x.shape[0])[:, None], tl.arange(0, x.shape[1])[None, :]
    x = saturate(x, LIMIT)
    if scales is not None:
        x, steps = to_int8(x)
        tl.store(scales + row * HEADS + heads, steps, heads < HEADS)
    tl.store(out + row * (HEADS * SIZE) + heads * SIZE + dims, x, (heads < HEADS) & (dims < SIZE))


@triton.jit
def _turn_heads(
    source, rotation, gains, epsilon, HEADS: tl.constexpr, SIZE: tl.constexpr, PAIRS: tl.constexpr,
):  # fmt: skip
    """Dimension i turns with dimension i + PAIRS. Those past 2 * PAIRS stay as they are."""
    heads = tl.arange(0, triton.next_power_of_2(HEADS))[:, None]
    dims = tl.arange(0, triton.next_power_of_2(SIZE))[None, :]
    inside = (heads < HEADS) & (dims < SIZE)
    x = tl.load(source + heads * SIZE + dims, inside, 0.0).to(tl.float32)
    if gains is not None:
        shrink = inverse_rms(x, epsilon, SIZE)
        x = x * shrink * tl.load(gains + dims, dims < SIZE, 0.0)
    if PAIRS > 0:
        turns, partners = dims < 2 * PAIRS, (dims + PAIRS) % (2 * PAIRS)
        partner = tl.load(source + heads * SIZE + partners, inside, 0.0).to(tl.float32)
        if gains is not None:
            partner = partner * shrink * tl.load(gains + partners)
        cos = tl.load(rotation + dims % PAIRS, turns, 1.0)
        sin = tl.load(rotation + PAIRS + dims % PAIRS, turns, 0.0)
        x = x * cos + partner * tl.where(dims < PAIRS, -sin, sin)
    return x
