"""Answer a prompt with a Fast-dLLM v2 model. A terminal shows the masks turning into text."""

import argparse
import sys
from itertools import dropwhile, groupby
from time import perf_counter
from typing import Any

from dflash_engine.cli.options import add_sampling_options, printable, sampling_params
from dflash_engine.errors import UsageError
from dflash_engine.prompts import conversation_of
from dflash_engine.settings import DTYPES


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("prompt")
    add("--model", required=True, help="a hub id or a folder")
    add("--threshold", type=float, default=0.95, help="the confidence above which a slot is filled (default: 0.95)")
    add("--sub-block-size", type=int, default=8, metavar="N")
    add("--block-cache", action="store_true", help="reuse stale K/V within a block, which can change the text")
    add("--dtype", choices=DTYPES, default="auto")
    add("--device", default="auto")
    add("--verbose", action="store_true", help="log what was chosen, and why")
    add_sampling_options(parser)


def _unsettled(tokenizer: Any, token_ids: tuple[int | None, ...]) -> str:
    """From the first mask on. Neighbours are decoded together, since a character may span them."""
    runs = groupby(dropwhile(lambda token: token is not None, token_ids), lambda token: token is None)
    return "".join("░" * len(list(run)) if masks else tokenizer.decode(list(run)) for masks, run in runs)


def run(options: argparse.Namespace) -> None:
    from rich.console import Console
    from rich.live import Live
    from rich.text import Text
    from transformers.utils.logging import disable_progress_bar

    from dflash_engine.diffusion.llm import DiffusionLLM

    if not options.prompt.strip():
        raise UsageError("the prompt is empty")
    disable_progress_bar()
    params = sampling_params(options)
    llm = DiffusionLLM(options.model, dtype=options.dtype, device=options.device, max_num_seqs=1)
    templated = getattr(llm.tokenizer, "chat_template", None)
    chat = [conversation_of(options.prompt)]
    prompts = llm.encode_chats(chat, options.chat_template_kwargs) if templated else [options.prompt]
    rule = {name: vars(options)[name] for name in ("threshold", "sub_block_size", "block_cache")}
    states, text, started, console = llm.stream(prompts, params, **rule), "", perf_counter(), Console()
    with Live(console=console, auto_refresh=False, transient=True) as live:
        for state in states:
            text += printable(state.text)
            view = Text.assemble(text, (printable(_unsettled(llm.tokenizer, state.token_ids)), "green"))
            live.update(Text("\n").join(view.wrap(console, console.width)[1 - console.height :]), refresh=True)
    tokens = len(state.token_ids)
    print(text)
    print(f"{tokens} tokens in {state.passes} passes, {tokens / (perf_counter() - started):.1f} tok/s", file=sys.stderr)
