"""The options and the error handling that the commands and benchmarks share. Importing it loads no torch."""

import argparse
import gc
import json
import logging
import os
import re
import sys
from collections.abc import Callable
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Any, NoReturn

from dflash_engine.checkpoints.known import DEFAULT_TARGET
from dflash_engine.errors import UsageError, first_line
from dflash_engine.settings import BACKENDS, DTYPES, QUANTIZE, SamplingParams, Speculation

if TYPE_CHECKING:
    from dflash_engine.engine.llm import LLM

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """`text` with its control codes spelled out, so that it cannot drive a terminal."""
    return _CONTROL.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, printable(f"{self.prog}: {message}\n"))


def _assignment(text: str) -> tuple[str, Any]:
    key, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"{text!r} is not KEY=VALUE")
    try:
        return key, json.loads(value)
    except ValueError:
        return key, value


def json_object(text: str) -> dict[str, Any]:
    try:
        return {**json.loads(text)}
    except (ValueError, TypeError) as error:
        raise argparse.ArgumentTypeError(f"{text!r} is not a JSON object") from error


def add_drafter_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("drafter").add_argument
    add("--override", action="append", type=_assignment, default=[], metavar="KEY=VALUE", help="a config field")
    add("--dtype", choices=DTYPES, default="auto")
    add("--device", default="auto")
    add("--attention-backend", default="AUTO", metavar="NAME", help=", ".join(BACKENDS))
    add("--speculation", choices=("auto", "published"), default="auto")
    add("--shape", choices=("auto", "chain", "tree"))
    add("--lookup", action=argparse.BooleanOptionalAction, help="also draft what followed earlier in the text")
    add("--draft-tokens", type=int, metavar="N", help="drafts a round")
    add("--window", type=int, metavar="N", help="context rows that the drafter attends to")
    add("--quantize", choices=[str(choice).lower() for choice in QUANTIZE], help="the drafter's precision")
    add("--verbose", action="store_true", help="log what was chosen, and why")


def speculation_of(options: argparse.Namespace) -> Speculation:
    given = {
        name: value
        for name in ("shape", "lookup", "draft_tokens", "window", "quantize")
        if (value := vars(options)[name]) is not None
    }
    if options.shape == "tree" or options.lookup:
        given["sample_drafts"] = None
    if options.quantize == "none":
        given["quantize"] = None
    return replace(Speculation.resolve(options.speculation), **given)


def host_options(options: argparse.Namespace) -> dict[str, Any]:
    """The drafter's options in the form that another host takes."""
    chosen = {"attention_backend": options.attention_backend, "overrides": dict(options.override)}
    return asdict(speculation_of(options)) | chosen


def add_engine_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("models").add_argument
    add("--target", default=DEFAULT_TARGET, help="a hub id or a folder (default: %(default)s)")
    add("--drafter", default="auto", help="a hub id, a folder, auto (the default) or none")
    add("--device-map", metavar="NAME", help="spread the target over GPUs, as with auto")
    add("--max-model-len", type=int, metavar="N", help="the most tokens of a prompt and its answer")
    add_drafter_options(parser)
    add_sampling_options(parser)


def add_sampling_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("sampling").add_argument
    add("--max-tokens", type=int, default=256, metavar="N")
    add("--temperature", type=float, default=0.0, metavar="T", help="0, the default, is greedy")
    add("--top-p", type=float, default=1.0, metavar="P")
    add("--top-k", type=int, default=0, metavar="K")
    add("--min-p", type=float, default=0.0, metavar="P")
    add("--repetition-penalty", type=float, default=1.0, metavar="X")
    add("--seed", type=int)
    add("--stop", action="append", metavar="TEXT")
    add("--ignore-eos", action="store_true")
    add(
        "--chat-template-kwargs",
        type=json_object,
        default={},
        metavar="JSON",
        help='such as {"enable_thinking": false}',
    )


def sampling_params(options: argparse.Namespace) -> SamplingParams:
    return SamplingParams(**{name: value for name, value in vars(options).items() if hasattr(SamplingParams, name)})


def load_llm(options: argparse.Namespace, **changes: Any) -> "LLM":
    from transformers.utils.logging import disable_progress_bar

    from dflash_engine.engine.llm import LLM

    if not sys.stderr.isatty():
        disable_progress_bar()
    arguments: dict[str, Any] = {
        "drafter": None if options.drafter.lower() == "none" else options.drafter,
        "speculation": speculation_of(options),
        "drafter_overrides": dict(options.override),
        **{
            name: vars(options)[name]
            for name in ("dtype", "device", "device_map", "attention_backend", "max_model_len")
        },
    }
    return LLM(options.target, **(arguments | changes))


def _drop_output() -> None:
    """It cannot be written, and Python would try again at exit."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def run_command(program: str, command: Callable[[argparse.Namespace], int | None], options: argparse.Namespace) -> int:
    """The exit status. An error of use is one line."""
    # The libraries make many objects as they load, and collecting among them slows the start.
    gc.set_threshold(200_000)
    logging.basicConfig(format=f"{program}: %(message)s")
    logging.getLogger("dflash_engine").setLevel(logging.INFO if options.verbose else logging.WARNING)
    if not options.verbose:
        os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    try:
        status = command(options) or 0
        sys.stdout.flush()
        return status
    except BrokenPipeError:
        _drop_output()
        return 141
    except KeyboardInterrupt:
        return 130
    except (UsageError, OSError) as error:
        print(printable(f"{program}: {first_line(error)}"), file=sys.stderr)
        try:
            sys.stdout.flush()
        except OSError:
            _drop_output()
        return 1
