"""What can be known of a step at a published shape without a GPU."""

import json
import textwrap
from importlib.util import find_spec

import pytest

from tests.support import run_python
from tests.support.full_size import meta_step, weight_bytes

SHARED_MEMORY = 227 * 1024


@pytest.mark.parametrize("precision", [None, "int8", "fp8", "int4"])
@pytest.mark.parametrize(("shape", "most"), [("qwen3-8b", 50), ("qwen3.8-27b", 60)])
def test_launches(shape, most, precision):
    launches = len(meta_step(shape, precision).calls)
    assert 45 < launches <= most


def test_weights_read():
    read = []

    def launch(kernel, grid, *arguments, **options):
        if kernel.__name__ == "_matmul":
            read.extend(x.nbytes for x in arguments[1:5] if x is not None)

    meta_step("qwen3-8b", "int4", launch=launch)
    assert 0.85e9 < sum(read) < 1.0e9


@pytest.mark.parametrize(("shape", "most"), [("dspark-8b", 55), ("laguna-xs", 75), ("lilicorr", 215)])
def test_a_head_adds_few_bytes(shape, most):
    tape = meta_step(shape, "fp8")
    assert len(tape.calls) <= most
    assert weight_bytes(tape) < 1.15 * weight_bytes(meta_step(shape, "fp8", family="dflash"))


@pytest.mark.parametrize("chip", [90, 100])
def test_tree_kernels_compile_without_spills(chip):
    steps = [["qwen3-8b", "fp8", 1, True, 31], ["dspark-8b", "fp8", 1, False, 31]]
    kernels = json.loads(run_python("-m", "tests.support.full_size", str(chip), json.dumps(steps)))
    assert {"_look_up", "_forecast", "_learn", "_grow"} < {kernel["name"] for kernel in kernels}
    assert [kernel for kernel in kernels if kernel["stack"]] == []


@pytest.mark.parametrize("chip", [90, 100])
@pytest.mark.parametrize(
    "steps",
    [
        [["qwen3-8b", "int4", 1], ["qwen3-8b", "int4", 8], ["qwen3-8b", None, 1], ["qwen3-8b", None, 32]],
        [["qwen3.8-27b", "fp8", 1, True], ["qwen3.8-27b", "fp8", 32], ["qwen3-8b", "int8", 1]],
        [["dspark-8b", "fp8", 1, True], ["laguna-xs", "fp8", 1], ["lilicorr", "fp8", 1]],
    ],
    ids=["dflash", "dflash2", "other heads"],
)
def test_kernels_compile_without_spills(chip, steps):
    kernels = json.loads(run_python("-m", "tests.support.full_size", str(chip), json.dumps(steps)))
    assert {"_matmul", "_attention", "_candidates", "_store_context"} < {kernel["name"] for kernel in kernels}
    assert [kernel for kernel in kernels if kernel["stack"] or kernel["shared"] > SHARED_MEMORY] == []


@pytest.mark.skipif(find_spec("cutlass") is None, reason="needs flash-attn-4, which has no build for this Python")
@pytest.mark.parametrize(
    ("chip", "reach", "kv"), [(90, None, "bfloat16"), (90, 2047, "bfloat16"), (100, 2047, "float8_e4m3fn")]
)
def test_fa4_compiles_our_calls_and_the_merge_compiles(chip, reach, kv):
    program = f"""
        import torch
        from torch._subclasses import FakeTensorMode
        from dflash_engine import AttentionSpec, Layout, Mask, Workload
        from dflash_engine.attention import fa4_backend, library, triton_backend
        from tests.support.full_size import META, compiler_for, launches_go_to, resources, skip

        library.capability, triton_backend.has_triton = lambda device: {chip}, lambda device: True
        spec = AttentionSpec(heads=32, kv_heads=8, head_dim=128, scale=0.1, mask=Mask(reach={reach}))
        backend = fa4_backend.Fa4Backend(Workload(
            specs=(spec,), device=META, dtype=torch.bfloat16, kv_dtype=torch.{kv}, page_size=128,
            max_requests=2, max_length=4096, block_size=16,
        ))
        real = backend._attend

        def move(x, device="cuda"):
            return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=device) if torch.is_tensor(x) else x

        def on_fake_cuda(*arguments, **options):
            with FakeTensorMode():
                results = real(*map(move, arguments), **{{name: move(x) for name, x in options.items()}})
            return [move(x, META) for x in results]

        backend._attend, kernels = on_fake_cuda, {{}}
        with META, launches_go_to(compiler_for({chip}, kernels)):
            each = torch.zeros(2).long()
            layout = Layout(
                tables=torch.zeros(2, 32).int(), owners=each, lengths=each, block_rows=torch.zeros(2, 16).long(),
                page_size=128, bound=4096,
            )
            pool = torch.empty(8192, 2, 8, 128, dtype=torch.{kv})
            out = backend.plan(spec, layout)(torch.empty(2, 16, 32, 128).bfloat16(), pool, None)
        print(list(out.shape), sum(resources(kernel)["stack"] for kernel in kernels.values()))
    """
    chips = {"FLASH_ATTENTION_ARCH": f"sm_{chip}", "CUTE_DSL_ARCH": f"sm_{chip}a", "FLASH_ATTENTION_NUM_SMS": "132"}
    assert run_python("-c", textwrap.dedent(program), **chips).splitlines()[-1] == "[2, 16, 32, 128] 0"
