"""Shows an acceptance report as a table and as a plot."""

from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Table


def _cell(value: Any) -> str:
    if isinstance(value, dict):
        return " / ".join(f"{part:.1f}" for part in value.values())
    return "" if value is None else f"{value:.2f}" if isinstance(value, float) else str(value)


def print_tables(report: dict[str, Any]) -> None:
    console, results = Console(markup=False, highlight=False), report["results"]
    tables = [
        {
            "tok/s": "tokens_per_second",
            "over plain": "speedup",
            "τ": "tau",
            "τ, no loops": "tau_without_loops",
            "answers as plain": "same_answers",
        },
        {
            "round: draft / verify / other, ms": "round_ms",
            "first token: p50 / p99, ms": "first_token_ms",
            "later tokens: p50 / p99, ms": "per_token_ms",
        },
    ]
    for columns in tables:
        table = Table("", *columns)
        for name, row in results.items():
            if any(cells := [_cell(row.get(key)) for key in columns.values()]):
                table.add_row(name, *cells)
        if table.row_count:
            console.print(table)
    console.print("Acceptance by slot:", *(f"{share:.0%}" for share in report["acceptance_by_slot"]))
    if report["break_even_tau"] is not None:
        console.print(f"τ is {report['tau']:.2f}; drafting pays above {report['break_even_tau']:.2f}.")


def plot(report: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 3.4), layout="constrained")
    speed, slots = figure.subplots(1, 2, width_ratios=(3, 2))
    rows = sorted((row["tokens_per_second"], name) for name, row in report["results"].items())
    colours = ["#2a7f62" if name.startswith("dflash-engine") else "#9aa0a6" for _, name in rows]
    speed.bar_label(speed.barh([name for _, name in rows], [rate for rate, _ in rows], color=colours), fmt=" %.0f")
    speed.set(xlabel="tokens a second", title=f"Speed at concurrency {report['settings']['concurrency']}")
    shares = report["acceptance_by_slot"]
    slots.bar(range(1, len(shares) + 1), shares, color="#2a7f62")
    slots.set(xlabel="slot", ylabel="share of rounds", ylim=(0, 1), title=f"Acceptance, τ = {report['tau']:.2f}")
    for axes in (speed, slots):
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path)
