"""The `dflash-engine` command."""

import sys
from collections.abc import Sequence
from io import TextIOWrapper

from dflash_engine.cli import diffuse, generate, inspect, train, warm_up
from dflash_engine.cli.options import Parser, run_command

_COMMANDS = {"generate": generate, "inspect": inspect, "train": train, "diffuse": diffuse, "warm-up": warm_up}


def main(arguments: Sequence[str] | None = None) -> int:
    parser = Parser(prog="dflash-engine", description="Speculative decoding with block-diffusion drafters.")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in _COMMANDS.items():
        module.add_options(commands.add_parser(name, help=module.__doc__, description=module.__doc__))
    options = parser.parse_args(arguments)
    if isinstance(sys.stdout, TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    return run_command(parser.prog, _COMMANDS[options.command].run, options)
