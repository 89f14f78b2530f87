"""Stand-ins for the attention libraries, written from their documented contracts, which they enforce.

Where the real function is installed, each call is also bound to its signature.
"""

import inspect
import math
import warnings
from functools import cache, partial
from importlib import import_module
from importlib.util import find_spec
from types import SimpleNamespace

import torch

from dflash_engine.attention import library, vanilla_backend

HALVES = (torch.bfloat16, torch.float16)


@cache
def real(module):
    """The installed library, or None."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return import_module(module) if find_spec(module.split(".")[0]) else None


def _bound(module, path, stand_in):
    def call(*arguments, **options):
        if function := real(module):
            for name in path.split("."):
                function = getattr(function, name)
            inspect.signature(function).bind(*arguments, **options)
        return stand_in(*arguments, **options)

    return call


def _causal(q, k, v, tables, lengths, scale, left):
    """Aligned at the bottom right, with an inclusive window. Gives out, and natural LSE [batch, heads, block]."""
    assert lengths.dtype == tables.dtype == torch.int32
    assert lengths.shape == tables.shape[:1] == q.shape[:1]
    assert q.stride(-1) == k.stride(-1) == v.stride(-1) == 1
    assert q.dtype == k.dtype == v.dtype
    outs, sums = [], []
    for rows, table, length in zip(q.double(), tables, lengths.tolist(), strict=True):
        assert len(rows) <= length <= len(table) * k.shape[1]
        keys, values = (
            x.double()[table].flatten(0, 1)[:length].repeat_interleave(q.shape[2] // k.shape[2], 1) for x in (k, v)
        )
        back = (torch.arange(length - len(rows), length)[:, None] - torch.arange(length)).to(q.device)
        scores = torch.einsum("qhd,khd->hqk", rows, keys) * scale
        scores = scores.masked_fill((back < 0) | ((back > left) & (left >= 0)), -math.inf)
        outs.append(torch.einsum("hqk,khd->qhd", scores.softmax(2), values))
        sums.append(scores.logsumexp(2))
    return torch.stack(outs).to(q.dtype if q.dtype in HALVES else torch.bfloat16), torch.stack(sums).float()


def _own_rows(k):
    return torch.arange(len(k), dtype=torch.int32, device=k.device)[:, None]


def flash_attn_with_kvcache(
    q, k_cache, v_cache, *, cache_seqlens, block_table=None, softmax_scale, causal, window_size, return_softmax_lse
):
    assert causal and return_softmax_lse and q.dtype in HALVES and window_size[1] in (0, -1)
    assert block_table is None or k_cache.shape[1] % 256 == 0
    tables = _own_rows(k_cache) if block_table is None else block_table
    return _causal(q, k_cache, v_cache, tables, cache_seqlens, softmax_scale, window_size[0])


def torch_flash(q, k, v, starts_q, starts_k, max_q, max_k, dropout, causal, debug, **options):
    assert causal and not dropout and not debug and q.dtype in HALVES
    assert starts_q.dtype == starts_k.dtype == torch.int32
    assert starts_q.tolist() == list(range(0, len(q) + 1, max_q)) and options["seqused_k"].max() <= max_k
    known = {argument.name for argument in torch.ops.aten._flash_attention_forward.default._schema.arguments}
    assert options.keys() <= known | {"block_table"}
    if (tables := options.get("block_table")) is None:
        assert starts_k.tolist() == list(range(0, len(k) + 1, max_k))
        k, v = (x.unflatten(0, (-1, max_k)) for x in (k, v))
        tables = _own_rows(k)
    else:
        assert k.shape[1] % 256 == 0
    rule = options["seqused_k"], options["scale"], options["window_size_left"]
    out, lse = _causal(q.unflatten(0, (-1, max_q)), k, v, tables, *rule)
    return out.flatten(0, 1), lse.transpose(0, 1).flatten(1), None, None, None


def _fa4(chip, q, k, v, *, seqused_k, page_table, softmax_scale, causal, window_size, num_splits, return_lse):
    assert causal and return_lse and window_size[1] in (0, None) and k.float().isfinite().all()
    assert chip == 100 or (num_splits == 1 and q.dtype in HALVES)
    return _causal(q, k, v, page_table, seqused_k, softmax_scale, -1 if window_size[0] is None else window_size[0])


def _counter_bytes(batch_size, num_qo_heads, sm_count):
    return 4 * max(batch_size * num_qo_heads, sm_count)


def _trtllm(
    block, longest, *, query, kv_cache, workspace_buffer, block_tables, seq_lens, bmm1_scale=1.0, bmm2_scale=1.0,
    window_left=-1, out, kv_layout="HND", lse, return_lse, multi_ctas_kv_counter_buffer,
):  # fmt: skip
    k, v = kv_cache if kv_layout == "NHD" else (x.transpose(1, 2) for x in kv_cache)
    (tokens, heads, size), batch = query.shape, len(seq_lens)
    assert tokens == batch * block and k.shape[1].bit_count() == 1 and seq_lens.max() <= longest
    assert all(x.is_contiguous() for x in (out, lse, block_tables, seq_lens)) and out.dtype in HALVES
    assert lse.shape == (tokens, heads) and lse.dtype == torch.float32
    assert workspace_buffer.nbytes >= 8 * heads * batch * 256 + 2**20 + 132 * 128 * (8 + 2 * size)
    assert multi_ctas_kv_counter_buffer.nbytes >= _counter_bytes(batch, heads, 132)
    assert not multi_ctas_kv_counter_buffer.any()
    result, natural = _causal(query.unflatten(0, (batch, block)), k, v, block_tables, seq_lens, bmm1_scale, window_left)
    out.copy_(result.flatten(0, 1) * bmm2_scale)
    lse.copy_(natural.transpose(1, 2).flatten(0, 1) / math.log(2))
    return (out, lse) if return_lse else out


def _decode(*, max_seq_len, q_len_per_req, backend, **options):
    assert backend == "trtllm-gen"
    return _trtllm(q_len_per_req, max_seq_len, **options)


def _context(*, max_q_len, max_kv_len, batch_size, cum_seq_lens_q, cum_seq_lens_kv, causal, **options):
    assert causal and cum_seq_lens_q.dtype == cum_seq_lens_kv.dtype == torch.int32
    assert cum_seq_lens_q.tolist() == list(range(0, (batch_size + 1) * max_q_len, max_q_len))
    assert cum_seq_lens_kv[0] == 0 and torch.equal(cum_seq_lens_kv.diff(), options["seq_lens"])
    return _trtllm(max_q_len, max_kv_len, **options)


def install(monkeypatch, chip=100, flash_attn=False, torch_pages=True):
    """Makes the library backends see this chip and these libraries."""
    flashinfer = SimpleNamespace()
    for path, stand_in in {
        "decode.trtllm_batch_decode_with_kv_cache": _decode,
        "prefill.trtllm_batch_context_with_kv_cache": _context,
        "utils.get_trtllm_gen_multi_ctas_kv_counter_bytes": _counter_bytes,
    }.items():
        module, name = path.split(".")
        setattr(flashinfer, module, SimpleNamespace(**{name: _bound("flashinfer", path, stand_in)}))
    fa4 = _bound("flash_attn.cute", "flash_attn_varlen_func", partial(_fa4, chip))
    modules = {"flashinfer": flashinfer, "flash_attn.cute": SimpleNamespace(flash_attn_varlen_func=fa4)}
    package = SimpleNamespace(**({"flash_attn_with_kvcache": flash_attn_with_kvcache} if flash_attn else {}))
    monkeypatch.setattr(library, "capability", lambda device: chip)
    monkeypatch.setattr(library, "import_module", modules.__getitem__)
    monkeypatch.setattr(vanilla_backend, "import_module", lambda name: package)
    monkeypatch.setattr(vanilla_backend, "_torch_flash", lambda: (torch_flash, torch_pages))
