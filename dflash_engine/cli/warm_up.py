"""Compile and download everything that a drafter needs on this GPU, into a folder that an offline image can carry."""

import argparse
import os
import shlex
from pathlib import Path
from typing import Any

from dflash_engine.cli.options import add_drafter_options, speculation_of
from dflash_engine.errors import UsageError


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("drafter", help="a hub id or a folder")
    parser.add_argument("--cache", type=Path, required=True, metavar="FOLDER")
    parser.add_argument("--page-size", type=int, default=64, metavar="N", help="the host's (default: %(default)s)")
    parser.add_argument("--host-pages", action="store_true", help="the host supplies the page tables")
    parser.add_argument("--max-requests", type=int, default=64, metavar="N")
    add_drafter_options(parser)


def run(options: argparse.Namespace) -> None:
    cache = options.cache.resolve()
    cache.mkdir(parents=True, exist_ok=True)
    variables = {
        "TRITON_CACHE_DIR": str(cache / "triton"),
        "FLASHINFER_WORKSPACE_BASE": str(cache / "flashinfer"),
        "FLASH_ATTENTION_CUTE_DSL_CACHE_DIR": str(cache / "flash-attn-4"),
        "FLASH_ATTENTION_CUTE_DSL_CACHE_ENABLED": "1",
        "DFLASH_ENGINE_CACHE_DIR": str(cache / "cpu"),
    }
    # The libraries read these when they are imported.
    os.environ.update(variables)
    import torch

    from dflash_engine import Capacity, Target, load_drafter, read_config
    from dflash_engine.devices import resolve_device, resolve_dtype

    config, device = read_config(options.drafter, dict(options.override)), resolve_device(options.device)
    dtype = resolve_dtype(options.dtype, torch.bfloat16)
    if not config.vocab_size:
        raise UsageError("this drafter does not state its vocabulary: give --override vocab_size=N")
    # Kernels depend on the target's sizes, not on its weights.
    table = torch.zeros(config.vocab_size, config.target_hidden_size, dtype=dtype, device=device)
    layers = config.num_target_layers or max(config.target_layer_ids) + 1
    target = Target.from_weights(table, table, layers)
    rows = 4 * max(options.page_size, config.block_size)
    capacity = Capacity(
        max_requests=options.max_requests,
        max_length=rows,
        pool_tokens=rows,
        page_size=options.page_size,
        host_pages=options.host_pages,
    )
    settings: dict[str, Any] = {"speculation": speculation_of(options), "overrides": dict(options.override)}
    history = torch.zeros(options.max_requests, rows, dtype=torch.int32, device=device)
    settings |= {"history": history, "trees": not options.host_pages}
    load_drafter(options.drafter, target, capacity, attention_backend=options.attention_backend, **settings)
    for name, value in variables.items():
        print(f"export {name}={shlex.quote(value)}")
