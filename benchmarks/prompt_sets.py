"""The prompts of a benchmark: a standard set by name, a file, or a few of our own that need no download."""

from pathlib import Path

from dflash_engine import UsageError, read_prompts
from dflash_engine.errors import first_line
from dflash_engine.prompts import SAMPLE_PROMPTS, STEPWISE, Messages, conversation_of

_CODE = "Write a solution to the following problem and make sure that it passes the tests:\n```python\n{}\n```"
STANDARD = {
    "gsm8k": ("openai/gsm8k", "main", "test", "question", STEPWISE),
    "math500": ("HuggingFaceH4/MATH-500", None, "test", "problem", STEPWISE),
    "humaneval": ("openai/openai_humaneval", None, "test", "prompt", _CODE),
    "mbpp": ("google-research-datasets/mbpp", "sanitized", "test", "prompt", "{}"),
    "mt-bench": ("HuggingFaceH4/mt_bench_prompts", None, "train", "prompt", "{}"),
}
"""Hub id, configuration, split, column, and the wording that published results use."""


_PASSAGES = (
    "The harbour office opens at seven on weekdays and at nine on Sundays. Boats longer than twelve metres must call "
    "ahead, because the inner basin is shallow at low tide. Fuel is sold at the north pier, and fresh water is free "
    "for overnight visitors. Please keep dogs on a lead, and take your rubbish to the bins behind the chandlery.",
    "Our quarterly review found that delivery times fell from six days to four after the second warehouse opened. "
    "Complaints about damaged parcels did not change, so the packing team will test a thicker carton in March. The "
    "budget for temporary staff stays the same, and the next review will be held in the first week of July.",
)
_FUNCTIONS = """def load_scores(path):
    scores = {}
    with open(path) as handle:
        for line in handle:
            name, value = line.strip().split(",")
            scores[name] = float(value)
    return scores

def best_student(scores):
    best = None
    for name in scores:
        if best is None or scores[name] > scores[best]:
            best = name
    return best"""
_COPYING = [
    f"Repeat this text exactly:\n\n{_PASSAGES[0]}",
    f"Rewrite this code with `scores` renamed to `marks`:\n```python\n{_FUNCTIONS}\n```",
    f"Correct the spelling in this text:\n\n{_PASSAGES[1].replace('the second', 'teh secnd')}",
    f"Add type hints to this code:\n```python\n{_FUNCTIONS}\n```",
    f"Repeat this text exactly:\n\n{_PASSAGES[1]}",
    f"Copy this text, and change 'seven' to 'eight':\n\n{_PASSAGES[0]}",
]
_OURS = {"sample": SAMPLE_PROMPTS, "copying": _COPYING}


def load_prompts(name: str, count: int) -> list[Messages]:
    """The first `count`."""
    if name in _OURS:
        return [conversation_of(text) for text in _OURS[name][:count]]
    if name not in STANDARD:
        if not Path(name).exists():
            raise UsageError(f"{name} is neither a file nor one of {', '.join([*_OURS, *STANDARD])}")
        return read_prompts(name)[:count]
    path, configuration, split, column, wording = STANDARD[name]
    try:
        from datasets import load_dataset

        rows = load_dataset(path, configuration, split=split)[:count][column]
    except Exception as error:  # The hub, the network and the cache each fail in their own way.
        raise UsageError(f"cannot load {path}, so give a file of prompts: {first_line(error)}") from error
    return [conversation_of(wording.format(row if isinstance(row, str) else row[0])) for row in rows]
