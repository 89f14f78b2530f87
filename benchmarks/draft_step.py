"""Times one draft step under a CUDA graph, with random weights, beside the baseline and the roofline."""

import argparse
import json
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import product
from pathlib import Path
from statistics import median
from typing import Any

import torch

from benchmarks.baseline import Baseline
from benchmarks.machine import describe_machine
from benchmarks.shapes import COMPARED, SHAPES, Ceilings, random_model, random_target, roofline
from dflash_engine import BackendError, Capacity, Drafter, Speculation, StepInput, Target, load_drafter

PRECISIONS: dict[str, Any] = {"bf16": None, "int8": "int8", "fp8": "fp8", "int4": "int4"}
_PAGE_SIZES = {"VANILLA": 256, "FA4": 128}


def graph_seconds(run: Callable[[], object], replays: int = 10) -> float:
    """The median of five runs of replays. A step's weights far exceed the cache, so no replay helps the next."""
    run()
    graph, times = torch.cuda.CUDAGraph(), []
    with torch.cuda.graph(graph):
        run()
    for _ in range(5):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        graph.replay()
        start.record()
        for _ in range(replays):
            graph.replay()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) / 1000 / replays)
    return median(times)


def measure_ceilings(device: torch.device) -> Ceilings:
    data, square = torch.randn(2**28, device=device), torch.randn(8192, 8192, device=device, dtype=torch.bfloat16)
    return Ceilings(2 * data.nbytes / graph_seconds(data.neg_), 2 * 8192**3 / graph_seconds(lambda: square @ square, 2))


def step_inputs(drafter: Drafter, batch: int, context: int) -> StepInput:
    """Each request has its own pages, and its whole last block was accepted. Replaying the step changes nothing."""
    config, device = drafter.config, drafter.model.norm.weight.device
    requests, width = torch.arange(batch, device=device), -(-context // drafter.capacity.page_size)
    return StepInput(
        slots=requests,
        features=torch.randn(batch * config.block_size, config.feature_size, device=device, dtype=torch.bfloat16),
        row_starts=requests * config.block_size,
        keep=torch.full_like(requests, config.block_size),
        anchors=requests + 100,
        page_tables=torch.randperm(batch * width, device=device, dtype=torch.int32).view(batch, width),
        starts=torch.full_like(requests, context - config.block_size),
    )


def make_drafter(
    shape: str, target: Target, backend: str, precision: str, batch: int, context: int, nodes: int = 0
) -> Drafter:
    page_size = _PAGE_SIZES.get(backend.upper(), 64)
    length = -(-context // page_size) * page_size
    capacity = Capacity(
        max_requests=batch, max_length=length, pool_tokens=batch * length, page_size=page_size, host_pages=True
    )
    drafter = load_drafter(
        random_model(SHAPES[shape], target.device),
        target,
        capacity,
        attention_backend=backend,
        speculation=Speculation(quantize=PRECISIONS[precision], window=None, draft_tokens=nodes or "block"),
        trees=nodes > 0,
        history=torch.randint(1000, (batch, length + 1), dtype=torch.int32, device=target.device) if nodes else None,
        cuda_graphs=False,
    )
    for layer in drafter.pool.layers:
        layer.copy_(torch.randn_like(layer, dtype=torch.bfloat16))
    return drafter


@torch.inference_mode()
def _measure(shape: str, options: argparse.Namespace, ceilings: Ceilings) -> Iterator[dict[str, Any]]:
    config, device, loads = SHAPES[shape], torch.device("cuda", 0), list(product(options.batch, options.context))
    target, model, baselines = random_target(config, device), random_model(config, device), {}
    for batch, context in loads if shape in COMPARED else ():
        features = torch.randn(batch * config.block_size, config.feature_size, device=device, dtype=torch.bfloat16)
        step = partial(Baseline(model, target, batch, context), features, torch.arange(batch, device=device))
        baselines[batch, context] = graph_seconds(step)
        del step
    for backend, precision in product(options.backend, options.precision):
        try:
            drafter = make_drafter(
                shape, target, backend, precision, max(options.batch), max(options.context), options.tree
            )
        except BackendError as error:
            print(f"{shape}, {precision}: {error}")
            continue
        for batch, context in loads:
            yield {
                "shape": shape,
                "backend": drafter.attention_backend,
                "precision": precision,
                "batch": batch,
                "context": context,
                "ms": 1000 * graph_seconds(partial(drafter.run, step_inputs(drafter, batch, context))),
                "baseline_ms": 1000 * baselines[batch, context] if baselines else None,
                "roofline_ms": 1000 * roofline(config, PRECISIONS[precision], batch, context, ceilings),
            }
        del drafter


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.draft_step", description=__doc__)
    parser.add_argument("--shape", nargs="+", choices=SHAPES, default=list(COMPARED))
    parser.add_argument("--batch", nargs="+", type=int, default=[1, 8, 32])
    parser.add_argument("--context", nargs="+", type=int, default=[1024, 8192, 32768])
    parser.add_argument("--backend", nargs="+", default=["TRITON"], help="one that cannot run is reported and skipped")
    parser.add_argument("--precision", nargs="+", choices=PRECISIONS, default=list(PRECISIONS))
    parser.add_argument("--tree", type=int, default=0, metavar="NODES", help="propose a tree, with lookup")
    parser.add_argument("--out", type=Path, help="also write the results here, as JSON")
    options = parser.parse_args(arguments)
    if not torch.cuda.is_available():
        parser.exit(1, "this benchmark needs a CUDA device\n")
    if min(options.batch) < 1 or min(options.context) < 16:
        parser.exit(1, "a batch has at least 1 request, and a context at least 16 tokens\n")
    ceilings, results = measure_ceilings(torch.device("cuda", 0)), []
    print(f"{torch.cuda.get_device_name()}: {ceilings[0] / 1e12:.2f} TB/s, {ceilings[1] / 1e12:.0f} TFLOP/s")
    print("shape        backend  precision batch context      ms baseline speedup roofline")
    for shape in options.shape:
        for row in _measure(shape, options, ceilings):
            results.append(row)
            line = "{shape:12} {backend:8} {precision:9} {batch:5} {context:7} {ms:7.3f}"
            baseline = f"{row['baseline_ms']:8.3f} {row['baseline_ms'] / row['ms']:6.2f}x" if row["baseline_ms"] else ""
            print(line.format(**row), f"{baseline:16} {row['roofline_ms'] / row['ms']:8.0%}", flush=True)
    if options.out:
        report = {"machine": describe_machine(), "ceilings": ceilings._asdict(), "results": results}
        options.out.write_text(json.dumps(report, indent=1))


if __name__ == "__main__":
    main()
