"""Lets vLLM's CUDA wheel run on a CPU, with torch in place of its native code. It proves behaviour, never speed."""

import torch
from torch.nn import functional as F
from vllm import _cpu_ops
from vllm.triton_utils import tl, tldevice
from vllm.v1.worker.cpu_worker import CPUWorker


def _store(key, value, key_cache, value_cache, slots, *others, **options):
    real = slots[: len(key)] >= 0
    slots, size = slots[: len(key)][real], key_cache.shape[2]
    for cache, rows in ((key_cache, key), (value_cache, value)):
        cache[slots // size, :, slots % size] = rows[: len(real)][real]


def _attend(*, query, key_cache, value_cache, output, query_start_loc, seq_lens, scale, causal, block_table, **options):
    for request, length in enumerate(seq_lens.tolist()):
        first, last = query_start_loc[request : request + 2].tolist()
        blocks = block_table[request, : -(-length // key_cache.shape[2])].long()
        k, v = (cache[blocks].transpose(0, 1).flatten(1, 2)[:, :length] for cache in (key_cache, value_cache))
        mask = torch.ones(last - first, length, dtype=torch.bool).tril(length - last + first) if causal else None
        q = query[first:last].transpose(0, 1)
        output[first:last] = F.scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=True).transpose(0, 1)


def _rms_norm(out, x, weight, eps):
    weight = weight if weight is None or weight.dim() == 1 else weight.view(len(weight), *[1] * (x.dim() - 2), -1)
    out.copy_(F.rms_norm(x, x.shape[-1:], eps=eps) * (1 if weight is None else weight))


def _rotate(positions, query, key, size, table, is_neox, *others):
    cos, sin = table[positions.flatten(), None].chunk(2, -1)
    for x in (query, key):
        if x is not None:
            low, high = (heads := x.view(len(cos), -1, size)).chunk(2, -1)
            heads.copy_(torch.cat([low * cos - high * sin, high * cos + low * sin], -1))


_LIBRARY = torch.library.Library("_C", "FRAGMENT")
for _schema, _function in {
    "init_cpu_memory_env(int[] nodes) -> ()": lambda nodes: None,
    "rms_norm(Tensor! out, Tensor x, Tensor? weight, float eps) -> ()": _rms_norm,
    "rotary_embedding(Tensor at, Tensor! q, Tensor!? k, int size, Tensor table, bool neox) -> ()": _rotate,
}.items():
    _LIBRARY.impl(_LIBRARY.define(_schema), _function, "CompositeExplicitAutograd")
# Triton's interpreter has no libdevice.
tldevice.log1p = lambda x: tl.log(1 + x.to(tl.float64)).to(x.dtype)
_cpu_ops.cpu_attn_get_scheduler_metadata = lambda **options: None
_cpu_ops.cpu_attn_reshape_and_cache, _cpu_ops.cpu_attention_with_kv_cache = _store, _attend


class Worker(CPUWorker):
    """Naming it makes each worker import this module."""
