"""Train a drafter for a target. Run again, an interrupted run goes on where it stopped."""

import argparse
import os
import sys
from dataclasses import fields
from pathlib import Path
from time import monotonic

from dflash_engine.checkpoints.known import DEFAULT_TARGET
from dflash_engine.cli.options import json_object, printable
from dflash_engine.errors import UsageError
from dflash_engine.prompts import read_prompts
from dflash_engine.settings import DTYPES
from dflash_engine.training.options import Training


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--target", default=DEFAULT_TARGET, help="a hub id or a folder (default: %(default)s)")
    add("--prompts", required=True, nargs="+", metavar="FILE", help="prompts, or conversations that end in an answer")
    add("--out", required=True, type=Path, metavar="FOLDER")
    add("--overwrite", action="store_true", help="replace a drafter, or another run, in that folder")
    add("--chat-template-kwargs", type=json_object, default={}, metavar="JSON", help="thinking is off by default")
    add("--device", default="auto")
    add("--verbose", action="store_true", help="log what is chosen")
    add("--dtype", choices=DTYPES, default="auto", help="the target's")
    add("--log-with", nargs="+", default=[], metavar="TRACKER", help="accelerate's: tensorboard, wandb, mlflow")
    for each in fields(Training):
        usual = "" if each.default is None else " (default: %(default)s)"
        details = {**each.metadata, "help": each.metadata["help"] + usual}
        add(f"--{each.name.replace('_', '-')}", default=each.default, **details)


def run(options: argparse.Namespace) -> None:
    started, out = monotonic(), options.out
    training = Training(**{each.name: vars(options)[each.name] for each in fields(Training)})
    chats = [chat for path in options.prompts for chat in read_prompts(path, keep_answers=True)]
    if any(Path(source).resolve() == out.resolve() for source in (options.target, training.init) if source):
        raise UsageError(f"{out} is where the run starts from: write to another folder")
    from transformers.utils.logging import disable_progress_bar

    from dflash_engine.training.run import Run

    disable_progress_bar()
    report = Run(
        options.target,
        chats,
        out,
        training,
        template={"enable_thinking": False} | options.chat_template_kwargs,
        started=started,
        overwrite=options.overwrite,
        device=options.device,
        dtype=options.dtype,
        trackers=options.log_with,
    )()
    if os.environ.get("RANK", "0") == "0":
        print(printable(f"{out}: {report['steps']} steps, held-out τ {report['held_out_tau']:.2f}"), file=sys.stderr)
