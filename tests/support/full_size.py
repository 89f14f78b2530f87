"""Steps at published shapes on meta tensors, which cost nothing. As a program, it compiles their kernels for a chip."""

import json
import re
import subprocess
import sys
import tempfile
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import patch

import torch
import triton
from triton.backends.compiler import GPUTarget

from benchmarks.shapes import SHAPES, random_model, random_target
from dflash_engine import Capacity, Speculation, StepInput, load_drafter
from dflash_engine.ops.fused import FusedOps
from tests.support.tape import Tape, launches_go_to

META = torch.device("meta")


def skip(*arguments, **options):
    pass


def meta_step(shape, precision, batch=1, sampled=False, nodes=0, launch=skip, **changes):
    """The tape of one step."""
    config = replace(SHAPES[shape], **changes)
    with (
        launches_go_to(skip),
        patch("dflash_engine.attention.triton_backend.has_triton", return_value=True),
        patch("dflash_engine.ops.quantize._CHUNK", 2**40),
        patch("dflash_engine.runtime.drafter.Drafter.warm_up"),
    ):
        drafter = load_drafter(
            random_model(config, META),
            random_target(config, META),
            Capacity(max_requests=32, max_length=8192, pool_tokens=32 * 8192),
            attention_backend="TRITON",
            speculation=Speculation(quantize=precision, draft_tokens=nodes or "block", window=None),
            trees=nodes > 0,
            history=torch.zeros(32, 8193, dtype=torch.int32, device=META) if nodes else None,
            ops=FusedOps(torch.bfloat16, precision),
        )
    assert drafter.model.frequencies.is_meta  # Moved on first use.
    fields = dict.fromkeys(("slots", "row_starts", "keep", "anchors", "budget"), torch.zeros(batch, device=META).long())
    if sampled:
        fields |= {"seeds": fields["slots"], "temperature": torch.ones(batch, device=META)}
    features = torch.empty(batch * config.block_size, config.feature_size, dtype=torch.bfloat16, device=META)
    tape = Tape()
    tape.record(lambda: drafter.run(StepInput(features=features, **fields)), launch)
    return tape


def weight_bytes(tape):
    """What a step's products read, and the rows that its walk gathers."""
    total = 0
    for call in tape.calls:
        kernel, _, *arguments = call.args
        if getattr(kernel, "__name__", "") == "_matmul":
            total += sum(x.nbytes for x in arguments[1:5] if x is not None)
        elif getattr(kernel, "__name__", "") == "_markov_walk":
            total += arguments[0].numel() * arguments[5][0].nbytes
        elif getattr(kernel, "overloadpacket", None) in (torch.ops.aten.mm, torch.ops.aten.addmm, torch.ops.aten.bmm):
            total += sum(x.nbytes for x in call.args[1])
    return total


def compiler_for(capability, kernels):
    """A launch that only compiles, with the specialisation of a real one, and adds the result to `kernels`."""
    target = GPUTarget("cuda", capability, 32)
    driver = SimpleNamespace(get_current_target=lambda: target, get_current_device=int, get_current_stream=int)
    triton.runtime.driver.set_active(driver)

    def launch(kernel, grid, *arguments, **options):
        compiled = kernel.run(*arguments, grid=grid, warmup=True, **options)
        kernels[compiled.hash] = compiled

    return launch


def resources(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        text = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    registers, stack = (int(re.search(rf"{name}:(\d+)", text)[1]) for name in ("REG", "STACK"))
    return {"name": kernel.name, "registers": registers, "stack": stack, "shared": kernel.metadata.shared}


if __name__ == "__main__":
    kernels = {}
    launch = compiler_for(int(sys.argv[1]), kernels)
    for arguments in json.loads(sys.argv[2]):
        meta_step(*arguments, launch=launch)
    print(json.dumps([resources(kernel) for kernel in kernels.values()]))
