"""The training pass against the serving path, and its gradient against the plain one."""

import json
from dataclasses import replace

import pytest
import torch
from torch.nn import functional as F

from dflash_engine import load_drafter, read_config
from dflash_engine.training import objective
from dflash_engine.training.attention import block_mask, flexible_attention, plain_attention
from dflash_engine.training.batches import choose_anchors, make_batch
from dflash_engine.training.documents import Document
from dflash_engine.training.export import export
from dflash_engine.training.objective import Objective, sample_vocabulary
from dflash_engine.training.options import Training
from tests.support import DEVICE, error
from tests.support.drafters import CAPACITY, DFLASH, DFLASH2, DSPARK, Host, features, network, target_for

CPU, TARGET = torch.device("cpu"), target_for(DFLASH)
KINDS = {"dflash": DFLASH, "dflash2": DFLASH2} | {
    k: replace(DSPARK, markov_head_type=k) for k in ("vanilla", "gated", "rnn")
}
KINDS = {name: replace(config, num_target_layers=4, input_embedding_scale=1.0) for name, config in KINDS.items()}


def documents(*lengths):
    def one(length):
        probs, ids = torch.randn(length, 224).mul(3).softmax(1).topk(8)
        supervised = (torch.arange(length) >= 3) & (torch.arange(length) != 12)
        return Document(torch.randint(224, (length,)), supervised, features(length - 1), ids, probs)

    return [(each := one(length), choose_anchors(each, 99, None, torch.Generator())) for length in lengths]


def objective_for(config, model=None, **options):
    return Objective(model or network(config), TARGET.embed, TARGET.head_weight, torch.ones(128), Training(**options))


@pytest.mark.parametrize("config", KINDS.values(), ids=KINDS)
def test_every_anchor_has_the_exported_drafters_scores_given_only_its_prefix(tmp_path, config):
    chosen, trained = documents(30, 7, 16), objective_for(config)
    export(trained.model, tmp_path, {"target": "tiny"}, torch.float32)
    assert replace(read_config(tmp_path), options={}) == config
    host, seen, drafts = Host(load_drafter(tmp_path, TARGET, CAPACITY, speculation="published")), [], []
    select = host.drafter.model.select
    host.drafter.model.select = lambda *given: (seen.append((given[0].ids, select(*given))), seen[-1][1])[1]
    for document, anchors in chosen:
        for anchor in anchors.tolist():
            host.reset(0)
            drafts.append(
                host.step([(0, document.features[:anchor], anchor, document.tokens[anchor])], temperature=0.0).tokens
            )
    # The heads are led along the serving path's own picks.
    batch = make_batch(chosen, config.draft_tokens, CPU)
    rows, tables = trained.parts(
        batch._replace(tokens=torch.cat([batch.tokens[:, :1], torch.cat(drafts)], 1)), slice(None)
    )
    scores = rows["hidden"] @ TARGET.head_weight.T + sum(rows["query"] @ table.T for table in tables.values())
    for block, (ids, chosen) in enumerate(seen):
        torch.testing.assert_close(
            chosen.scores[0], scores[block] if ids is None else scores[block].gather(1, ids[0]), atol=1e-4, rtol=0
        )
        assert chosen.confidence is None or error(chosen.confidence[0], rows["trust"][block].sigmoid()) < 1e-4


def test_nothing_leaks_from_the_future_or_another_document():
    trained, chosen = objective_for(DFLASH2), documents(20, 20)
    before = trained.hidden_states(make_batch(chosen, DFLASH2.draft_tokens, CPU))
    block, (document, anchors) = 5, chosen[1]
    for x in (chosen[0][0].features, document.features[anchors[block] :]):
        x.normal_()
    document.tokens[anchors[block] + 1 :] = chosen[0][0].tokens[:] = 1
    moved = (
        (trained.hidden_states(make_batch(chosen, DFLASH2.draft_tokens, CPU)) - before)
        .abs()
        .amax((1, 2))[len(chosen[0][1]) :]
    )
    assert moved[: block + 1].max() == 0 < moved[block + 1 :].min()


def test_labels_stay_inside_their_answer():
    [(document, anchors)] = chosen = documents(16)
    assert anchors.tolist() == [*range(3, 11), 13, 14]
    assert make_batch(chosen, DFLASH.draft_tokens, CPU).labelled.sum(1).tolist() == [3] * 6 + [2, 1, 2, 1]
    grids = [choose_anchors(document, 99, 4, torch.Generator().manual_seed(seed)) for seed in range(30)]
    assert all(len((grid % 4).unique()) == 1 for grid in grids)
    assert torch.cat(grids).unique().tolist() == anchors.tolist()


@pytest.mark.device
@pytest.mark.parametrize("mask", DFLASH.masks)
def test_flex_attention_is_the_plain_paths(mask):
    for lengths in ((40, 9), (150, 9, 300, 60)):
        batch = make_batch(documents(*lengths), DFLASH.draft_tokens, DEVICE)
        blocks = [torch.randn(len(batch.anchors), 4, heads, 32) for heads in (4, 2, 2)]
        five = [
            x.to(DEVICE).requires_grad_(DEVICE != CPU) for x in (*blocks, *torch.randn(2, len(batch.positions), 2, 32))
        ]
        with torch.enable_grad():
            outs = [planner(mask, batch, 4)(*five) for planner in (flexible_attention, plain_attention)]
            assert error(*outs) < 1e-4
            if DEVICE != CPU:
                slopes = [torch.autograd.grad(out.square().sum(), five) for out in outs]
                assert max(map(error, *slopes)) < 1e-3


@pytest.mark.parametrize("size", [3, 4])
def test_no_tile_with_a_seen_key_is_skipped(size):
    tiles = block_mask(DFLASH.masks[-1], make_batch(documents(150, 9, 300, 60, 400), DFLASH.draft_tokens, CPU), size)
    queries, keys = map(torch.arange, tiles.seq_lengths)
    visited = tiles.to_dense()[0, 0].bool()
    assert visited[queries // 128][:, keys // 128][tiles.mask_mod(0, 0, queries[:, None], keys)].all()
    assert visited.float().mean() < 0.6


@pytest.mark.parametrize(("loss", "weighting"), [("ce", "decay"), ("kl", "dpace"), ("tv", "decay")])
def test_chunks_give_the_gradient_of_the_whole(monkeypatch, loss, weighting):
    monkeypatch.setitem(objective._LOGITS, "cpu", 3000)
    monkeypatch.setattr(objective, "_LEAST_ROWS", 1)
    trained, batch = (
        objective_for(DFLASH, loss=loss, weighting=weighting),
        make_batch(documents(20, 9), DFLASH.draft_tokens, CPU),
    )
    with torch.enable_grad():
        stand_in, total, _ = trained(batch._replace(teacher=None) if loss == "ce" else batch)
        q, (ids, probs) = (trained.hidden_states(batch) @ TARGET.head_weight.T).softmax(2), batch.teacher
        p, right = torch.zeros_like(q).scatter(2, ids, probs), q.gather(2, batch.tokens[:, 1:, None])[..., 0]
        each = {"ce": -right.log(), "kl": F.kl_div(q.log(), p, reduction="none").sum(2), "tv": 1 - q.minimum(p).sum(2)}[
            loss
        ]
        reached = ((1 + right.detach()) / 2).cumprod(1) * batch.labelled
        weights = (
            reached @ torch.ones(3, 3).tril()
            if weighting == "dpace"
            else batch.labelled * (-torch.arange(3) / 2.5).exp()
        )
        whole, weight = (each * weights).sum(), trained.model.fc.weight
        assert error(total, whole) < 1e-5
        assert error(*(torch.autograd.grad(x, weight)[0] for x in (stand_in, whole))) < 1e-4


def test_a_sampled_softmax_stands_for_the_whole_vocabulary():
    ids, log_counts = sample_vocabulary(torch.arange(999, -1, -1), torch.tensor([3, 998]), 40, torch.Generator())
    assert {3, *range(970, 1000)} < set(ids.tolist())
    assert log_counts.exp().sum() == pytest.approx(1001, abs=100)


def test_a_teachers_token_outside_the_sampled_softmax_teaches_nothing():
    trained, batch = objective_for(DFLASH, loss="kl"), make_batch(documents(6), 3, CPU)
    ids, probs = batch.teacher
    probs[..., -2:] = 0.009
    vocabulary = sample_vocabulary(torch.arange(224), batch.likely_tokens(), 8, torch.Generator())
    held = torch.isin(ids, vocabulary.ids)
    assert held[probs > 0.01].all() and not held.all()
    with torch.enable_grad():
        total = trained(batch, vocabulary)[1]
    logits = (trained.hidden_states(batch) @ TARGET.head_weight.T)[..., vocabulary.ids] + vocabulary.log_counts
    p = torch.zeros(*ids.shape[:2], 224).scatter(2, ids, probs)[..., vocabulary.ids]
    each = F.kl_div(logits.log_softmax(2), p, reduction="none").sum(2)
    assert error(total, (each * batch.labelled * (-torch.arange(3) / 2.5).exp()).sum()) < 1e-5


@pytest.mark.parametrize("config", KINDS.values(), ids=KINDS)
def test_a_short_block_is_the_start_of_a_whole_causal_one(config):
    trained, chosen = objective_for(replace(config, causal=(True, True))), documents(150, 9)
    short, whole = (trained.parts(make_batch(chosen, drafts, CPU), slice(None))[0] for drafts in (1, 3))
    assert all(error(x, whole[name][:, :1]) < 1e-5 for name, x in short.items())


@pytest.mark.parametrize("kind", ["dflash", "dflash2", "vanilla"])
def test_an_export_runs_alike_in_its_authors_library(tmp_path, kind):
    import dflash.model
    from specforge.modeling.draft import DSparkDraftModel

    config = replace(KINDS[kind], windows=(None, None), causal=(False, False))
    export(trained := network(config), tmp_path, {"target": "a`b\n---"}, torch.float32)
    [name] = json.loads((tmp_path / "config.json").read_text())["architectures"]
    theirs, report = getattr(dflash.model, name, DSparkDraftModel).from_pretrained(
        tmp_path, dtype=torch.float32, output_loading_info=True
    )
    assert not report["missing_keys"] | report["unexpected_keys"]
    batch = make_batch([(documents(12)[0][0], torch.tensor([9]))], config.draft_tokens, CPU)
    block = TARGET.embed[torch.tensor([[batch.tokens[0, 0], 5, 5, 5]])]
    hidden = theirs.eval()(
        position_ids=torch.arange(13)[None], noise_embedding=block, target_hidden=batch.features[None]
    )
    assert error(hidden[:, trained.first_draft_slot :], objective_for(config, trained).hidden_states(batch)) < 1e-5
    assert (tmp_path / "README.md").read_text().splitlines().count("---") == 2
