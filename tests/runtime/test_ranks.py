"""As a program, it is one of two ranks on torch.distributed."""

import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from threading import Barrier

import pytest
import torch
from torch import distributed

from benchmarks.shapes import SHAPES
from dflash_engine import Ranks, Speculation, UsageError, load_drafter
from dflash_engine.models.sharding import sharding_pays
from tests.support import DEVICE, error, run_python
from tests.support.drafters import CAPACITY, CONFIGS, DFLASH, Host, network, script, target_for

with torch.random.fork_rng([]):
    torch.manual_seed(0)
    STEPS = script()


def drafts(config, target, temperature=None, speculation="published", **options):
    drafter = load_drafter(
        network(config), target, CAPACITY, speculation=speculation, confidence=True, cuda_graphs=False, **options
    )
    host = Host(drafter)
    outs = [host.step(work, temperature=temperature) for work in STEPS]
    probs = temperature and torch.cat([out.proposal.probs for out in outs])
    return drafter, torch.cat([out.tokens for out in outs]), torch.cat([out.confidence for out in outs]), probs


def split(target, ranks):
    part = ranks.share(target.vocab_size)
    return replace(target, ranks=ranks, head_weight=target.head_weight[part], head_start=part.start)


def one_of_two(rank, store):
    distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    ranks = Ranks.of()
    for config in (replace(DFLASH, attention_bias=True), CONFIGS["dflash2"]):
        for temperature in (None, 0.8):
            alone = drafts(config, target_for(config), temperature)
            for shard in (True, None):
                together = drafts(config, split(target_for(config), ranks), temperature, shard=shard)
                assert together[0].settings["shard"] == bool(shard)
                assert together[0].pool.layers[0].shape[2] == (1 if shard else 2)
                assert torch.equal(together[1], alone[1])
                assert error(together[2], alone[2]) < 1e-4
                assert temperature is None or error(together[3], alone[3]) < 1e-4

    # Tokens 1 and 2 tie for the lead, and each rank's rounding favours another.
    whole, lead = target_for(DFLASH), torch.tensor([100.0, 100.0 + (1e-4 if rank else -1e-4)])
    nudged = replace(whole, head=lambda x: whole.head(x).index_copy(1, torch.tensor([1, 2]), lead.expand(len(x), 2)))
    assert drafts(DFLASH, nudged)[1].unique().tolist() == [1 + rank]
    assert drafts(DFLASH, replace(nudged, ranks=ranks))[1].unique().tolist() == [1]
    distributed.destroy_process_group()
    print("agreed")


@pytest.mark.pitfall("tensor-parallel")
def test_two_processes_draft_what_one_does(tmp_path):
    def run(rank):
        arguments = "-m", "tests.runtime.test_ranks", str(rank), str(tmp_path / "store")
        return run_python(*arguments, OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo").splitlines()[-1]

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(run, range(2))) == ["agreed"] * 2


def in_threads(size, work):
    """Ranks as threads, so that one GPU can hold them all."""
    barrier, parts = Barrier(size, timeout=200), [None] * size

    def run(rank):
        def all_reduce(x):
            parts[rank] = x
            barrier.wait()
            total = sum(parts)
            barrier.wait()
            return total

        try:
            with torch.no_grad():
                return work(Ranks(rank, size, all_reduce))
        except BaseException:
            barrier.abort()
            raise

    with ThreadPoolExecutor(size) as pool:
        return list(pool.map(run, range(size)))


@pytest.mark.device
@pytest.mark.parametrize("family", CONFIGS)
@pytest.mark.parametrize("quantize", ["auto", "int8"])
def test_more_ranks_than_kv_heads_and_a_cheap_sharded_head(family, quantize):
    config, options = CONFIGS[family], {"speculation": Speculation(quantize=quantize), "attention_backend": "TORCH"}
    target = target_for(config, torch.bfloat16, DEVICE)
    alone = drafts(config, target, **options)
    results = in_threads(4, lambda ranks: drafts(config, split(target, ranks), shard=True, **options))
    assert all(torch.equal(result[1], results[0][1]) for result in results)
    assert (results[0][1] == alone[1]).float().mean() > 0.6


def test_sizes_that_do_not_divide_are_replicated():
    target = replace(target_for(DFLASH), ranks=Ranks(0, 3, lambda x: x))
    assert drafts(DFLASH, target)[0].settings["shard"] is False
    with pytest.raises(UsageError, match="3 does not divide its 4 heads"):
        drafts(DFLASH, target, shard=True)


def test_only_a_heavy_drafter_is_sharded():
    assert sharding_pays(SHAPES["qwen3-8b"], 2, weight_bytes=2)
    assert not sharding_pays(SHAPES["qwen3-8b"], 8, weight_bytes=0.5)


if __name__ == "__main__":
    with torch.no_grad():
        one_of_two(int(sys.argv[1]), sys.argv[2])
