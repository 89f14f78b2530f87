import ast
import re
from graphlib import TopologicalSorter

import pytest
import torch

from tests.support import ROOT, run_python
from tests.support.targets import save_drafter

LAYERS = [
    "errors checks settings config registry devices prompts ranks",
    "sampling cache",
    "ops",
    "attention",
    "models speculation",
    "checkpoints",
    "runtime",
    "target",
    "engine",
    "hosts inspection diffusion",
    "training",
    "cli __init__ __main__",
]
RANK = {name: rank for rank, names in enumerate(LAYERS) for name in names.split()}


def test_imports_go_one_way():
    graph = {}
    for path in (ROOT / "dflash_engine").rglob("*.py"):
        parts = path.relative_to(ROOT).with_suffix("").parts
        modules = [node.module for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.ImportFrom)]
        graph[".".join(parts)] = ours = {module for module in modules if module.startswith("dflash_engine.")}
        assert all(RANK[module.split(".")[1]] <= RANK[parts[1]] for module in ours), path
    assert list(TopologicalSorter(graph).static_order())
    assert not any(
        re.search(r"(from|import) dflash_engine", path.read_text()) for path in (ROOT / "kernels").rglob("*.py")
    )


def test_kernels_is_no_package():
    """transformers imports another project of that name."""
    assert not (ROOT / "kernels" / "__init__.py").exists()


@pytest.mark.parametrize(
    ("statement", "absent"),
    [
        ("import dflash_engine.cli.main", "torch transformers"),
        ("from dflash_engine import load_drafter, register_draft_model", "transformers flashinfer flash_attn vllm"),
    ],
)
def test_imports_are_light(statement, absent):
    assert not set(absent.split()) & set(run_python("-c", f"import sys; {statement}; print(*sys.modules)").split())


PLUGIN = """
import torch
from dflash_engine import DraftModel, register_attention_backend, register_draft_model
from dflash_engine.attention.torch_backend import TorchBackend

@register_draft_model("offset", architectures=["OffsetDraftModel"])
class OffsetModel(DraftModel):
    def __init__(self, config):
        super().__init__(config)
        self.offset = torch.nn.Parameter(torch.zeros(1))

    def select(self, candidates, hidden, anchors, sampling):
        chosen = super().select(candidates, hidden, anchors, sampling)
        return chosen._replace(tokens=(chosen.tokens + self.offset.long()) % self.config.vocab_size)

@register_attention_backend("COUNTING")
class Counting(TorchBackend):
    plans = 0

    def plan(self, spec, layout):
        Counting.plans += 1
        return super().plan(spec, layout)
"""
USE_PLUGIN = """
import sys, torch
from dflash_engine import load_drafter
from tests.support.drafters import CAPACITY, DFLASH, Host, features, target_for

work = [(0, features(5), 5, 1)]
theirs = Host(load_drafter(sys.argv[1], target_for(DFLASH), CAPACITY, attention_backend="counting")).step(work).tokens
ours = Host(load_drafter(sys.argv[2], target_for(DFLASH), CAPACITY)).step(work).tokens
print(torch.equal(theirs, (ours + 3) % 224), sys.modules["other_package"].Counting.plans)
"""


def test_another_package_adds_a_family_and_a_backend(tmp_path):
    (tmp_path / "other_package.py").write_text(PLUGIN)
    (metadata := tmp_path / "other_package-1.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: other-package\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text("[dflash_engine.plugins]\nother = other_package\n")
    theirs = save_drafter(
        tmp_path / "a", edit=lambda t: t.update(offset=torch.tensor([3.0])), architectures=["OffsetDraftModel"]
    )
    program = f"import sys; sys.path.append({str(tmp_path)!r})\n{USE_PLUGIN}"
    assert run_python("-c", program, theirs, save_drafter(tmp_path / "b")).split() == ["True", "1"]
