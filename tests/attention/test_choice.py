"""Which backend runs, and what the user is told."""

import logging
from dataclasses import replace

import pytest
import torch

from dflash_engine import BackendError, Mask, UsageError
from dflash_engine.attention import library, select
from dflash_engine.attention.selfcheck import check_backend, time_backend
from dflash_engine.attention.torch_backend import TorchBackend
from dflash_engine.ops.quantize import FP8
from tests.attention.test_conformance import Case
from tests.support import DEVICE, libraries
from tests.support.drafters import DFLASH, drafter_for

WORKLOAD = Case([0], window=12, kv_heads=1).workload


class Causal(TorchBackend):
    """Quietly makes every mask causal."""

    def plan(self, spec, layout):
        return super().plan(replace(spec, mask=replace(spec.mask, causal=True)), layout)


@pytest.fixture
def auto(monkeypatch, caplog):
    """Chooses among these factories as on a GPU."""
    caplog.set_level(logging.INFO)
    monkeypatch.setattr(select, "_worth_checking", lambda workload: True)

    def choose(**factories):
        monkeypatch.setattr(select.BACKENDS, "_entries", select.BACKENDS._entries | factories)
        monkeypatch.setattr(select, "_contenders", lambda workload, role: tuple(factories))
        return select.choose_backend("auto", WORKLOAD, "drafter")[0]

    return choose


@pytest.mark.pitfall("attention-backend")
def test_auto_passes_over_what_is_missing_or_disagrees(auto, caplog):
    assert auto(MISSING=lambda _: library.load_library("absent", "extra"), WRONG=Causal, RIGHT=TorchBackend) == "RIGHT"
    assert "pip install extra" in caplog.text
    assert "WRONG cannot run: it disagrees with the plain definition" in caplog.text
    assert "layers [0] are non-causal, 11 keys back from each query, by RIGHT" in caplog.text


def test_auto_ends_at_torch_with_a_warning(auto, caplog):
    assert auto(WRONG=Causal) == "TORCH"
    assert any(record.levelname == "WARNING" and "chose TORCH" in record.message for record in caplog.records)


def test_auto_takes_the_faster(auto, monkeypatch):
    monkeypatch.setattr(select, "time_backend", lambda factory, workload: 2.0 if factory is TorchBackend else 1.0)
    assert auto(SLOW=TorchBackend, FAST=lambda workload: TorchBackend(workload)) == "FAST"


@pytest.mark.gpu
def test_on_a_gpu_auto_takes_a_kernel_and_can_time_it():
    workload = Case([0], heads=32, kv_heads=8, size=128, block=16, page=64).workload
    assert select.choose_backend("AUTO", workload, "drafter")[0] != "TORCH"
    assert time_backend(select.BACKENDS.find("TRITON")[1], workload) > 0


@pytest.mark.parametrize("name", ["TRITON", "TRTLLM"])
def test_the_start_up_check_passes_sound_backends(monkeypatch, name):
    libraries.install(monkeypatch)
    assert check_backend(select.BACKENDS.find(name)[1], WORKLOAD) is None


@pytest.mark.parametrize(
    ("name", "chip", "changes", "reason"),
    [
        ("TRTLLM", 90, {}, "Blackwell"),
        ("TRTLLM", 100, {"page_size": 24}, "power of two"),
        ("FA4", 90, {"kv_dtype": FP8}, "fp8"),
        ("FA4", 80, {}, "Hopper"),
        ("VANILLA", 90, {"dtype": torch.float32}, "bfloat16 or float16"),
        ("VANILLA", 90, {"specs": (replace(WORKLOAD.specs[0], mask=Mask(reach=2)),)}, "longer than the block"),
        ("FA4", 100, {"specs": (replace(WORKLOAD.specs[0], head_dim=160),)}, "head size"),
    ],
)
@pytest.mark.pitfall("attention-backend")
def test_a_named_backend_that_cannot_run_says_why(monkeypatch, name, chip, changes, reason):
    libraries.install(monkeypatch, chip)
    with pytest.raises(BackendError, match=f"{name} cannot run: .*{reason}"):
        select.choose_backend(name.lower(), replace(WORKLOAD, **changes), "drafter")


def test_names():
    assert drafter_for(DFLASH).attention_backend == "TORCH"
    assert drafter_for(DFLASH, device=DEVICE, attention_backend="triton").attention_backend == "TRITON"
    with pytest.raises(BackendError, match="needs a CUDA device"):
        drafter_for(DFLASH, attention_backend="FA4")
    with pytest.raises(UsageError, match="choose from TORCH, TRITON, VANILLA"):
        drafter_for(DFLASH, attention_backend="fast")
