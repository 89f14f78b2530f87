"""Answer a prompt, or a file of prompts."""

import argparse
import json
import os
import sys
from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import asdict
from time import perf_counter

from dflash_engine.cli.options import add_engine_options, load_llm, printable, sampling_params
from dflash_engine.engine.results import Update, acceptance_length
from dflash_engine.errors import UsageError
from dflash_engine.prompts import Messages, conversation_of, read_prompts

_EXAMPLE = "Tom has 12 apples. He gives 5 away and buys 9 more. How many does he have? Reason step by step."


def add_options(parser: argparse.ArgumentParser) -> None:
    source = parser.add_mutually_exclusive_group()
    source.add_argument("prompt", nargs="?", help="- reads standard input; without one, an example is answered")
    source.add_argument("--prompts", metavar="FILE", help="JSON Lines, a JSON array, or a prompt a line")
    parser.add_argument("--raw", action="store_true", help="continue the text as it is, with no chat template")
    parser.add_argument("--json", action="store_true", help="print one JSON object a line, for each prompt")
    add_engine_options(parser)


def _conversations(options: argparse.Namespace) -> list[Messages]:
    if options.prompts is not None:
        return read_prompts(options.prompts)
    text = {None: lambda: _EXAMPLE, "-": sys.stdin.read}.get(options.prompt, lambda: options.prompt)()
    if not text.strip():
        raise UsageError("the prompt is empty")
    return [conversation_of(text)]


def _in_order(updates: Iterator[Update]) -> Iterator[Update]:
    """Holds each answer back until those before it have ended."""
    held, current = defaultdict[int, deque[Update]](deque), 0
    for update in updates:
        held[update.index].append(update)
        while held[current]:
            yield (ready := held[current].popleft())
            current += ready.result is not None


def run(options: argparse.Namespace) -> None:
    conversations, params = _conversations(options), sampling_params(options)
    llm = load_llm(options, max_num_seqs=min(len(conversations), 64))
    if options.raw or not getattr(llm.tokenizer, "chat_template", None):
        prompts = ["\n".join(str(message["content"]) for message in messages) for messages in conversations]
    else:
        prompts = llm.encode_chats(conversations, options.chat_template_kwargs)
    colour = sys.stdout.isatty() and not os.environ.get("NO_COLOR") and not options.json
    results, started = [], perf_counter()
    for update in _in_order(llm.stream(prompts, params)):
        if not options.json:
            text = printable(update.text)
            print(f"\x1b[32m{text}\x1b[0m" if colour and update.drafted else text, end="", flush=True)
        if result := update.result:
            results.append(result)
            print(json.dumps(asdict(result)) if options.json else "\n" * (len(results) < len(prompts)), flush=True)
    tokens, seconds = sum(len(result.token_ids) for result in results), perf_counter() - started
    summary = f"{tokens} tokens, {tokens / seconds:.1f} tok/s, acceptance length {acceptance_length(results):.2f}"
    print(summary + (" (drafted tokens are green)" if colour and llm.drafter else ""), file=sys.stderr)
