"""The step contract: what a host may do, and what must not happen to the context."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

from dflash_engine import Capacity, Speculation, UsageError, load_drafter, pool_bytes
from dflash_engine.attention.base import visible
from dflash_engine.ops.plain import PLAIN
from tests.support import error
from tests.support.drafters import CAPACITY, CONFIGS, DFLASH, Host, drafter_for, features, network, script, target_for

FAMILIES = pytest.mark.parametrize("config", CONFIGS.values(), ids=CONFIGS)


def probs(host, work, **options):
    """A proposal shows far more of the drafter's state than its argmax does."""
    return host.step(work, temperature=1.0, **options).proposal.probs


def afresh(config, context, anchor):
    return probs(Host(drafter_for(config)), [(0, context, len(context), anchor)])[0]


@FAMILIES
@pytest.mark.pitfall("rejected-rows", "graph-padding")
def test_in_a_changing_batch_each_request_drafts_as_if_built_afresh_from_its_kept_rows(config):
    host = Host(drafter_for(config))
    for turn in range(2):
        for work in script(config):
            for (slot, _, _, anchor), row in zip(work, probs(host, work), strict=True):
                if slot != host.drafter.scratch_slot:
                    assert error(row, afresh(config, host.context[slot], anchor)) < 1e-4
        host.reset(turn)


@pytest.mark.parametrize("chunk", [1, 7, 64])
@pytest.mark.pitfall("chunked-prefill")
def test_chunked_prefill(chunk):
    host, prompt = Host(drafter_for(DFLASH)), features(70)
    *chunks, last = prompt.split(chunk)
    for part in chunks:
        host.drafter.ingest(host.inputs([(2, part, len(part), 0)]))
    assert error(probs(host, [(2, last, len(last), 9)])[0], afresh(DFLASH, prompt, 9)) < 1e-4


@pytest.mark.parametrize("family", ["dflash", "dflash2", "laguna"])
def test_the_stateless_layer_drafts_what_the_step_does(family):
    config = CONFIGS[family]
    model, target, context = network(config), target_for(config), features(20)
    keys, values = model.context_kv(model.project(context), torch.arange(20))
    positions = torch.arange(20, 24)

    def attend(layer, q, k, v):
        k, v = torch.cat([keys[:, layer], k[0]]), torch.cat([values[:, layer], v[0]])
        mask = visible(config.masks[layer], torch.arange(24), positions[:, None], positions[:1])
        out = F.scaled_dot_product_attention(*(x.transpose(0, 1) for x in (q[0], k, v)), mask, enable_gqa=True)
        return out.transpose(0, 1)[None]

    hidden = model.block(target.embed[torch.tensor([[9, 5, 5, 5]])], positions[None], attend)
    candidates = PLAIN.top_candidates(target.head(hidden[:, 1:]), model.candidates)
    tokens = model.select(candidates, hidden, torch.tensor([9]), None).tokens
    assert torch.equal(tokens, Host(drafter_for(config)).step([(0, context, 20, 9)]).tokens)


@pytest.mark.parametrize("ops", [None, PLAIN], ids=["kernels", "plain"])
@pytest.mark.pitfall("prefix-hit", "shared-page")
def test_a_prefix_in_the_hosts_pages_is_reused_and_never_written(ops):
    host = Host(drafter_for(DFLASH, capacity=replace(CAPACITY, host_pages=True), ops=ops))
    prefix, suffix, pool = features(16), features(3), host.drafter.pool
    # The prompt ends on a page edge, and unreserved table entries name a page that is in use.
    tables = torch.tensor([[7, 2, 7, 7]], dtype=torch.int32)
    host.step([(0, prefix, 16, 1)], page_tables=tables, starts=[0])
    before = [layer.clone() for layer in pool.layers]
    work = [(3, suffix, 3, 9), (host.drafter.scratch_slot, features(4), 4, 0)]
    out = probs(host, work, page_tables=torch.tensor([[7, 2, 4, 7], [7] * 4], dtype=torch.int32), starts=[16, 0])
    assert error(out[0], afresh(DFLASH, torch.cat([prefix, suffix]), 9)) < 1e-4
    for old, new in zip(before, pool.layers, strict=True):
        assert (old != new)[: CAPACITY.pool_tokens].flatten(1).any(1).nonzero().flatten().tolist() == [32, 33, 34]


@pytest.mark.pitfall("prefix-hit")
def test_nans_that_an_earlier_request_left_are_never_read():
    host, context = Host(drafter_for(DFLASH)), features(11)
    for layer in host.drafter.pool.layers:
        layer.fill_(torch.nan)
    out = probs(host, [(0, context, 11, 9), (1, features(30), 30, 2)])
    assert error(out[0], afresh(DFLASH, context, 9)) < 1e-4


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 30)), max_size=30))
def test_pages_are_never_shared_or_leaked_and_a_full_pool_gives_nothing(moves):
    drafter, lengths = drafter_for(DFLASH, capacity=replace(CAPACITY, pool_tokens=64)), [0] * 4
    for slot, rows in moves:
        used = drafter.used_pages
        if not rows:
            drafter.reset(slot)
            lengths[slot] = 0
        elif drafter.reserve(slot, lengths[slot], lengths[slot] + rows):
            lengths[slot] += rows
        else:
            assert drafter.used_pages <= used
        held = [group.tables[group.tables != group.scratch_page].tolist() for group in drafter.pool.groups]
        assert sum(map(len, held)) == sum(len(set(pages)) for pages in held) == drafter.used_pages
        assert len(held[0]) == sum(-(-min(length, 96) // 8) for length in lengths)


@pytest.mark.pitfall("kv-memory")
def test_memory_follows_live_tokens_and_is_known_beforehand():
    capacity = Capacity(max_requests=64, max_length=2**20, pool_tokens=4096, page_size=64, max_step_rows=256)
    host = Host(drafter_for(DFLASH, capacity=capacity))
    allocated = sum(group.kv.nbytes + group.tables.nbytes for group in host.drafter.pool.groups)
    assert allocated == pool_bytes(DFLASH, capacity, torch.float32, torch.device("cpu"), "published") < 2**24
    for _ in range(20):
        host.step([(5, features(64), 64, 1)])
    assert host.drafter.used_pages == 20 + 1  # The sliding layer holds one page.
    host.reset(5)
    assert host.drafter.used_pages == 0


@pytest.mark.parametrize("ops", [None, PLAIN], ids=["kernels", "plain"])
@pytest.mark.pitfall("buffer-size")
def test_a_full_batch_of_full_blocks_fits_a_small_budget_of_rows(ops):
    host = Host(drafter_for(DFLASH, capacity=replace(CAPACITY, max_step_rows=1), ops=ops))
    for _ in range(8):
        out = probs(host, [(slot, features(4), 4, 9) for slot in range(4)])
    assert error(out[3], afresh(DFLASH, host.context[3], 9)) < 1e-4


@pytest.mark.parametrize(("family", "sampled"), [("dflash", False), ("dflash2", True), ("dspark-rnn", True)])
@pytest.mark.pitfall("sampling-tau")
def test_by_default_only_a_family_whose_slots_agree_samples_its_chain(family, sampled):
    drafter = drafter_for(CONFIGS[family], speculation=Speculation(shape="chain", lookup=False, draft_tokens="block"))
    assert (Host(drafter).step([(0, features(6), 6, 9)], temperature=1.0).proposal is not None) == sampled


@pytest.mark.pitfall("context-limit")
def test_past_the_length_limit_drafting_goes_on_and_harms_no_neighbour():
    host, context = Host(drafter_for(DFLASH)), features(5)
    host.step([(0, features(94), 94, 1), (1, context, 5, 9)])
    out = probs(host, [(0, features(4), 4, 1), (1, features(1), 0, 9)])
    assert out.isfinite().all()
    assert error(out[1], afresh(DFLASH, context, 9)) < 1e-4


@pytest.mark.pitfall("block-layout")
def test_a_block_that_predicts_from_the_anchor_gives_one_more_draft():
    work = [(0, features(6), 6, 9)]
    shifted, usual = (Host(drafter_for(replace(DFLASH, shifted=flag))).step(work).tokens for flag in (True, False))
    assert torch.equal(shifted[:, 1:], usual)


@pytest.mark.pitfall("quantised-head", "shared-embedding")
def test_a_head_and_an_embedding_that_are_only_callable_and_scaled():
    dense, work = target_for(DFLASH), [(0, features(6), 6, 9)]
    padded = torch.cat([dense.head_weight, torch.full((8, 64), 9.0)])
    called = replace(
        dense,
        embed=lambda ids: dense.embed[ids] / 8,
        embedding_scale=8.0,
        head=lambda x: x @ padded.T,
        head_weight=None,
    )
    host = Host(load_drafter(network(DFLASH), called, CAPACITY, confidence=True))
    out = host.step(work)
    assert torch.equal(out.tokens, Host(drafter_for(DFLASH)).step(work).tokens)
    assert ((out.confidence > 0) & (out.confidence <= 1)).all()


@pytest.mark.pitfall("fp16-overflow")
def test_beside_a_float16_target_large_features_do_not_overflow():
    model = network(DFLASH)
    model.fc.weight.mul_(1000)
    host = Host(drafter_for(DFLASH, torch.float16, model=model))
    assert probs(host, [(0, features(6) * 1000, 6, 9)]).isfinite().all()


@pytest.mark.parametrize("quantize", ["int8", "fp8", "int4"])
@pytest.mark.pitfall("quantised-drafter", "kv-dtype")
def test_quantised_context_stays_near_the_exact_one(quantize):
    work, stored = [(0, features(16), 16, 9)], []
    for speculation in (Speculation(quantize=quantize), "published"):
        host = Host(drafter_for(DFLASH, speculation=speculation))
        host.step(work)
        stored.append(host.drafter.pool.layers[0][:16].float())
    assert 0 < error(*stored) < {"int8": 0.02, "fp8": 0.07, "int4": 0.15}[quantize]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"features": torch.zeros(3, 7)}, r"features must be \[rows, 128\]"),
        ({"slots": torch.arange(5)}, "1 to 4 requests"),
        ({"keep": torch.zeros(2)}, "keep has 2 entries"),
        ({"temperature": torch.ones(1)}, "together"),
        ({"starts": torch.zeros(1)}, "host_pages"),
    ],
)
def test_bad_inputs(changes, message):
    host = Host(drafter_for(DFLASH))
    with pytest.raises(UsageError, match=message):
        host.drafter.step(replace(host.inputs([(0, features(3), 3, 1)]), **changes))
