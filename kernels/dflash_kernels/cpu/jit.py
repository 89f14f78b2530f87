"""Compiles kernels in the background, caches them, and runs them on PyTorch's own OpenMP threads."""

import ctypes
import inspect
import os
import platform
import struct
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache, cached_property, partial
from hashlib import sha256
from pathlib import Path
from typing import Any

import llvmlite
import torch
from llvmlite import binding, ir

from dflash_kernels.cpu.language import BUILDER, F32, I64, PTR, VOID, Pointer, Value
from dflash_kernels.recorder import RECORDER

_COMPILER = ThreadPoolExecutor(1, "dflash-compiler")


@cache
def _parallel() -> Any:
    """OpenMP's entry point in the runtime that PyTorch loaded. A second pool of threads would fight its pool."""
    function = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    if function is not None:
        function.argtypes, function.restype = (ctypes.c_void_p, ctypes.c_char_p, ctypes.c_uint, ctypes.c_uint), None
    return function


@cache
def instruction_sets() -> tuple[str, ...]:
    """Which of "amx", "avx512_bf16", "avx512" and "avx2" this machine runs, best first."""
    if platform.system() != "Linux" or platform.machine() != "x86_64" or _parallel() is None:
        return ()
    features = binding.get_host_cpu_features()
    wide = features["avx512bw"] and features["avx512vl"]
    present = {
        # The kernel must permit a process to use the tile registers.
        "amx": wide and features["amx-bf16"] and torch.cpu._init_amx(),
        "avx512_bf16": wide and features["avx512bf16"],
        "avx512": wide,
        "avx2": features["avx2"] and features["fma"] and features["f16c"],
    }
    return tuple(name for name, there in present.items() if there)


def _machine(isa: str) -> Any:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    level = "x86-64-v3" if isa == "avx2" else "x86-64-v4"
    extras = {"amx": "+amx-tile,+amx-bf16", "avx512_bf16": "+avx512bf16"}.get(isa, "")
    return binding.Target.from_default_triple().create_target_machine(level, extras, opt=2, jit=True)


class Kernel:
    """`body(part, parts, *arguments, **constants)` does one of `parts` shares of the work.

    Its arguments arrive as 64-bit integers, except that those named `eps` or `scale` are floats.
    """

    def __init__(self, body: Callable[..., None], isa: str, /, **constants: Any) -> None:
        positional = [p.name for p in inspect.signature(body).parameters.values() if p.kind != p.KEYWORD_ONLY]
        codes = ["q" if name not in ("eps", "scale") else "d" for name in positional]
        self._pack = struct.Struct("".join(codes)).pack
        self._parallel = _parallel()
        self._compiled = _COMPILER.submit(_load, body, isa, codes, constants)

    @cached_property
    def _address(self) -> int:
        return self._compiled.result().get_function_address("kernel")

    def __call__(self, parts: int, *arguments: float) -> None:
        # The first word counts the shares that threads have taken.
        call = partial(self._run, self._pack(0, parts, *arguments), min(parts, torch.get_num_threads()))
        if (calls := RECORDER.get()) is not None:
            calls.append(call)
        call()

    def _run(self, words: bytes, threads: int) -> None:
        # A copy, since the kernel writes to it.
        self._parallel(self._address, words + b"\0", threads, 0)


@cache
def _sources() -> bytes:
    return b"".join(path.read_bytes() for path in sorted(Path(__file__).parents[1].rglob("*.py")))


def _load(body: Any, isa: str, codes: list[str], constants: dict[str, Any]) -> Any:
    """An engine that holds the kernel. Its code is kept on disk, with a checksum, wherever that can be written."""
    home = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    folder = Path(os.environ.get("DFLASH_ENGINE_CACHE_DIR") or home / "dflash-engine")
    path = (
        folder / sha256(_sources() + f"{body.__name__} {isa} {constants} {llvmlite.__version__}".encode()).hexdigest()
    )
    stored = b""
    with suppress(OSError):
        stored = path.read_bytes()
    if sha256(code := stored[32:]).digest() != stored[:32]:
        code = _compile(body, isa, codes, constants)
        with suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
            path.write_bytes(sha256(code).digest() + code)
    engine = binding.create_mcjit_compiler(binding.parse_assembly(""), _machine(isa))
    engine.add_object_file(binding.ObjectFileRef.from_data(code))
    engine.finalize_object()
    return engine


def _compile(body: Callable[..., None], isa: str, codes: list[str], constants: dict[str, Any]) -> bytes:
    module = ir.Module()
    function = ir.Function(module, ir.FunctionType(VOID, [PTR]), "kernel")
    entry, start, take, work, done = (function.append_basic_block() for _ in range(5))
    ir.IRBuilder(entry).branch(start)
    BUILDER.set(builder := ir.IRBuilder(start))
    words = Pointer(function.args[0], torch.int64)
    parts, *arguments = (
        words[index] if code == "q" else words[index].convert("bitcast", ir.DoubleType()).convert("fptrunc", F32)
        for index, code in enumerate(codes[1:], 1)
    )
    builder.branch(take)
    # OpenMP may give fewer threads than asked, so each takes shares until none is left.
    builder.position_at_end(take)
    part = Value(builder.atomic_rmw("add", words.raw, I64(1), "monotonic"))
    builder.cbranch((part < parts).raw, work, done)
    builder.position_at_end(work)
    body(part, parts, *arguments, **constants)
    builder.branch(take)
    builder.position_at_end(done)
    builder.ret_void()

    machine, parsed = _machine(isa), binding.parse_assembly(str(module))
    parsed.triple = machine.triple
    parsed.verify()
    passes = binding.create_pass_builder(machine, binding.create_pipeline_tuning_options(speed_level=1))
    passes.getModulePassManager().run(parsed, passes)
    return machine.emit_object(parsed)


def share(part: Value, parts: Value, count: Value) -> tuple[Value, Value]:
    """This part's range of `count` items."""
    return count * part // parts, count * (part + 1) // parts


def threads_for(elements: int) -> int:
    """Waking threads costs microseconds, so light work stays on one."""
    return min(torch.get_num_threads(), 1 + elements // 32768)
