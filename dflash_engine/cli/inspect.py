"""Say what a drafter is, and with --target whether it is healthy. An unhealthy one exits with 3."""

import argparse
import json
from typing import Any

from dflash_engine.cli.options import add_drafter_options, json_object, printable, speculation_of
from dflash_engine.prompts import SAMPLE_PROMPTS, conversation_of, read_prompts

_MOST_PROMPTS = 16


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("drafter", help="a hub id, a folder or a config.json")
    add("--target", help="a hub id or a folder: draft for it, and try the usual misreadings")
    add("--device-map", metavar="NAME", help="spread the target over GPUs, as with auto")
    add("--prompts", metavar="FILE", help=f"your own prompts; the first {_MOST_PROMPTS} are used")
    add("--raw", action="store_true", help="prompt with no chat template")
    add("--chat-template-kwargs", type=json_object, default={}, metavar="JSON", help="thinking is off by default")
    add("--requests", type=int, default=32, metavar="N", help="the load to give memory for (default: %(default)s)")
    add("--context", type=int, default=8192, metavar="N", help="tokens of each request (default: %(default)s)")
    add("--json", action="store_true")
    add_drafter_options(parser)


def _lines(report: dict[str, Any]) -> list[str]:
    memory, values = report["memory"], report["values"]
    lines = [
        "{family} in the {format} format: a block of {block_size} gives {draft_tokens} drafts".format(**report),
        "",
    ]
    lines += [f"  {name:28} {json.dumps(each['value']):28} {each['from']}" for name, each in values.items()]
    lines += ["", f"Weights: {memory['parameters'] / 1e6:,.1f}M, {memory['weight_bytes'] / 2**20:,.0f} MiB unquantised"]
    lines += [
        f"K/V for {memory['requests']} requests of {memory['context']}: {memory['pool_bytes'] / 2**20:,.0f} MiB",
        "",
    ]
    lines += [f"  {name:15} {reason or 'runs here'}" for name, reason in report["backends"].items()]
    if "healthy" not in report:
        return [*lines, "", "Give --target to see whether its drafts pass."]
    lines += ["", "Acceptance by slot: " + " ".join(f"{share:.0%}" for share in report["acceptance_by_slot"])]
    lines += ["", f"  {'':16}   loss      τ", f"  {'as read':16} {report['loss']:6.2f} {report['tau']:6.2f}"]
    lines += ["  {misreading:16} {loss:6.2f} {tau:6.2f}  {fix}".format(**each) for each in report["tried"]]
    lines += ["", *("Unhealthy. Cause: {misreading}. Better: {fix}".format(**each) for each in report["better"])]
    if not report["better"]:
        unknown = "Unhealthy, and no usual misreading explains it: was it trained for these very weights?"
        lines.append("Healthy: no other reading does better." if report["healthy"] else unknown)
    return lines


def run(options: argparse.Namespace) -> int:
    import torch

    from dflash_engine import Capacity, read_config
    from dflash_engine.devices import resolve_device, resolve_dtype
    from dflash_engine.inspection import facts

    overrides, device = dict(options.override), resolve_device(options.device)
    config, dtype = read_config(options.drafter, overrides), resolve_dtype(options.dtype, torch.bfloat16)
    tokens = options.requests * options.context
    capacity = Capacity(
        max_requests=options.requests, max_length=options.context, pool_tokens=tokens, max_step_rows=8192
    )
    setting = config, capacity, dtype, device, speculation_of(options)
    report = facts.describe(config) | {"memory": facts.memory(*setting), "backends": facts.backends(*setting)}
    if options.target is not None:
        from transformers.utils.logging import disable_progress_bar

        from dflash_engine.inspection.health import examine

        disable_progress_bar()
        chats = read_prompts(options.prompts) if options.prompts else list(map(conversation_of, SAMPLE_PROMPTS))
        report |= examine(
            options.drafter,
            options.target,
            chats[:_MOST_PROMPTS],
            overrides=overrides,
            template=None if options.raw else {"enable_thinking": False} | options.chat_template_kwargs,
            dtype=dtype,
            device=device,
            device_map=options.device_map,
        )
    print(json.dumps(report, indent=1) if options.json else printable("\n".join(_lines(report))))
    return 0 if report.get("healthy", True) else 3
