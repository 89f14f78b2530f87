"""Trains one DFlash shape on the same answers for the same time with our loss, SpecForge's and speculators', on a CPU.

All share the optimizer and its schedule. Each run has a process of its own, so that its peak memory is its own.
"""

import argparse
import random
import re
from concurrent.futures import ProcessPoolExecutor
from itertools import product
from multiprocessing import get_context
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from time import perf_counter

import torch
from accelerate import Accelerator
from safetensors import safe_open

from benchmarks.trainers import Peer, SpecForge, Speculators
from dflash_engine import LLM, read_prompts
from dflash_engine.checkpoints.files import weight_files
from dflash_engine.checkpoints.known import DEFAULT_TARGET
from dflash_engine.config import DrafterConfig
from dflash_engine.target.load import load_config, load_tokenizer
from dflash_engine.training.answers import write_answers
from dflash_engine.training.documents import load_documents, save_documents
from dflash_engine.training.network import plan_network, rank_tokens, start_network
from dflash_engine.training.optimizer import Optimizer
from dflash_engine.training.options import Training
from dflash_engine.training.trainer import Trainer, published_tau

_SMALL_VOCABULARY, _HELD_OUT = 4096, 32
TRAINERS = ("ours", "ours-full", "specforge", "speculators", "speculators-full")
"""The first has a sampled softmax, and the fourth a draft vocabulary of the same size. The rest take every token."""


def _plan(target: str) -> tuple[DrafterConfig, LLM]:
    text = load_config(target)
    config = plan_network(text, load_tokenizer(target), Training())
    return config, LLM(target, None, device="cpu", taps=(*config.target_layer_ids, text.num_hidden_layers - 1))


def _write(options: argparse.Namespace) -> None:
    chats = [chat for path in options.prompts for chat in read_prompts(path)]
    chosen = dict(enumerate(random.Random(0).sample(chats, min(options.num_prompts, len(chats)))))
    answers = write_answers(_plan(options.target)[1], chosen, {}, Training(max_tokens=128), varied=False)
    options.answers.mkdir(parents=True, exist_ok=True)
    save_documents(options.answers / "documents-0.safetensors", dict(answers))


def _mebibytes(name: str) -> float:
    return int(re.findall(rf"{name}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def _train(options: argparse.Namespace, name: str, seconds: float, rate: float) -> str:
    (config, llm), stored = _plan(options.target), sorted(load_documents(options.answers).items())
    whole = [each._replace(features=each.features.clone()) for _, each in stored if each.features is not None]
    whole = [each for each in whole if each.supervised.sum() > config.block_size]
    tapped = [each._replace(features=x[:, : config.feature_size]) for each in whole if (x := each.features) is not None]
    target, size = llm.engine.runner.parts, 0 if name.endswith("full") else _SMALL_VOCABULARY
    assert isinstance(target.embed, torch.Tensor) and target.head_weight is not None
    training = Training(anchors=options.anchors, documents=options.documents, softmax=size, learning_rate=rate)
    target.embed.sum()
    torch.manual_seed(0)
    Path("/proc/self/clear_refs").write_text("5")
    loaded, times = _mebibytes("VmRSS"), list[float]()

    if name.startswith("ours"):
        model = start_network(config, target.head_weight, training)
        trainer: Trainer | Peer = Trainer(model, target, tapped[_HELD_OUT:], list, training, Accelerator(cpu=True))
    else:
        head = target.head_weight.float()
        tables = head if target.embed.data_ptr() == target.head_weight.data_ptr() else target.embed.float(), head
        if name == "specforge":
            trainer = SpecForge(config, options.anchors, *tables)
        else:
            ranked = rank_tokens([each.tokens[each.supervised] for each in whole[_HELD_OUT:]], len(head))
            with safe_open(weight_files(options.target)[-1], "pt") as file:
                norm = file.get_tensor("model.norm.weight").float()
            trainer = Speculators(config, options.anchors, *tables, norm, ranked[: size or None].sort().values)
    optimizer = trainer.optimizer if isinstance(trainer, Trainer) else Optimizer(trainer.model, training)
    dice = random.Random(0)
    while sum(times) < seconds:
        started = perf_counter()
        if isinstance(trainer, Trainer):
            trainer.backward(len(times), sum(times) / seconds)
        else:
            trainer.loss(dice.sample(whole[_HELD_OUT:], options.documents)).backward()
        optimizer.step(sum(times) / seconds)
        times.append(perf_counter() - started)
    peak = _mebibytes("VmHWM") - loaded
    with TemporaryDirectory() as folder:
        if isinstance(trainer, Peer):
            trainer.save(Path(folder))
        tau = published_tau(trainer.servable() if isinstance(trainer, Trainer) else folder, target, tapped[:_HELD_OUT])
    return f"{name:17}{seconds:8.0f}{rate:8.3f}{len(times):6}{median(times):9.2f}{peak:9.0f}{tau:7.3f}"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.training", description=__doc__)
    add = parser.add_argument
    add("--target", default=DEFAULT_TARGET)
    add("--prompts", nargs="+", required=True, metavar="FILE")
    add("--num-prompts", type=int, default=400)
    add("--answers", type=Path, required=True, metavar="FOLDER", help="keeps the target's answers between calls")
    add("--trainer", nargs="+", choices=TRAINERS, default=TRAINERS)
    add("--seconds", nargs="+", type=float, default=[60, 120])
    add("--learning-rate", nargs="+", type=float, default=[3e-3, 1e-2])
    add("--documents", type=int, default=Training.documents)
    add("--anchors", type=int, default=16)
    options = parser.parse_args()
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        if not load_documents(options.answers):
            pool.submit(_write, options).result()
        print("trainer           seconds    rate steps  s a step peak MiB      τ")
        for seconds, rate, name in product(options.seconds, options.learning_rate, options.trainer):
            print(pool.submit(_train, options, name, seconds, rate).result(), flush=True)


if __name__ == "__main__":
    main()
