"""Carries the workers' choices to the API server's Prometheus endpoint. vLLM counts acceptance and page use itself."""

import os
from collections.abc import Iterator
from functools import cache
from multiprocessing import parent_process
from pathlib import Path
from tempfile import TemporaryDirectory

from prometheus_client import REGISTRY, CollectorRegistry, Gauge, Metric, write_to_textfile
from prometheus_client.parser import text_string_to_metric_families

from dflash_engine.runtime.drafter import Drafter

_FOLDER = "DFLASH_ENGINE_METRICS_DIR"


class _Reports:
    """vLLM has no channel from a worker's plugin to the server, so workers inherit a private folder."""

    def __init__(self) -> None:
        self.folder = TemporaryDirectory(prefix="dflash-engine-")

    def collect(self) -> Iterator[Metric]:
        merged: dict[str, Metric] = {}
        for path in sorted(Path(self.folder.name).glob("*.prom")):
            for family in text_string_to_metric_families(path.read_text()):
                if merged.setdefault(family.name, family) is not family:
                    merged[family.name].samples += family.samples
        yield from merged.values()


@cache
def listen() -> None:
    """Call it before the workers start. A server that another program started must not share that one's folder."""
    if parent_process() is None:
        REGISTRY.register(reports := _Reports())
        os.environ[_FOLDER] = reports.folder.name


def publish(drafter: Drafter, engine: int) -> None:
    """With several API servers, vLLM puts prometheus_client in its multi-process mode, and the gauges alone do it."""
    registry = CollectorRegistry()

    def gauge(name: str, meaning: str, value: float, **labels: object) -> None:
        labels = {"engine": engine, **labels}
        metric = Gauge(f"dflash_engine:{name}", meaning, list(labels), registry=registry, multiprocess_mode="max")
        metric.labels(**labels).set(value)

    gauge("info", "What the drafter runs with.", 1, family=drafter.config.family, **drafter.settings)
    fallbacks = drafter.passed_over
    gauge("fallbacks", "Attention backends that AUTO had to pass over.", len(fallbacks), backends=",".join(fallbacks))
    gauge("pool_bytes", "The drafter's K/V memory on each rank.", drafter.pool.shape.nbytes)
    if (folder := os.environ.get(_FOLDER)) and Path(folder).is_dir():
        write_to_textfile(str(Path(folder, f"{engine}.prom")), registry)
