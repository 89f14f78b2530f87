"""The prompts of a benchmark: a standard set by name, a file, or a few of our own that need no download."""

from pathlib import Path

from dflash_engine import UsageError, read_prompts
from dflash_engine.errors import first_line
from dflash_engine.prompts import Messages, conversation_of

_STEPWISE = "{}\nPlease reason step by step, and put your final answer within \\boxed{{}}."
_CODE = "Write a solution to the following problem and make sure that it passes the tests:\n```python\n{}\n```"
STANDARD = {
    "gsm8k": ("openai/gsm8k", "main", "test", "question", _STEPWISE),
    "math500": ("HuggingFaceH4/MATH-500", None, "test", "problem", _STEPWISE),
    "humaneval": ("openai/openai_humaneval", None, "test", "prompt", _CODE),
    "mbpp": ("google-research-datasets/mbpp", "sanitized", "test", "prompt", "{}"),
    "mt-bench": ("HuggingFaceH4/mt_bench_prompts", None, "train", "prompt", "{}"),
}
"""Hub id, configuration, split, column, and the wording that published results use."""

_SAMPLE = [
    _STEPWISE.format("A baker makes 48 rolls, sells 29 and then bakes 15 more. How many rolls does she have?"),
    "Write a Python function that returns the second largest number in a list.",
    "Explain to a child why the sky is blue.",
    _STEPWISE.format("A train covers 60 km an hour for 3 hours and 40 km an hour for 2 more. How far does it go?"),
    "Write a Python function that counts how often each word occurs in a string.",
    "Draft a short email that asks a colleague to move a meeting to Thursday.",
    _STEPWISE.format("Pens cost $3 and notebooks cost $5. What do 4 pens and 6 notebooks cost together?"),
    "Give three tips for keeping house plants alive.",
]


def load_prompts(name: str, count: int) -> list[Messages]:
    """The first `count`."""
    if name == "sample":
        return [conversation_of(text) for text in _SAMPLE[:count]]
    if name not in STANDARD:
        if not Path(name).exists():
            raise UsageError(f"{name} is neither a file nor one of sample, {', '.join(STANDARD)}")
        return read_prompts(name)[:count]
    path, configuration, split, column, wording = STANDARD[name]
    try:
        from datasets import load_dataset

        rows = load_dataset(path, configuration, split=split)[:count][column]
    except Exception as error:  # The hub, the network and the cache each fail in their own way.
        raise UsageError(f"cannot load {path}, so give a file of prompts: {first_line(error)}") from error
    return [conversation_of(wording.format(row if isinstance(row, str) else row[0])) for row in rows]
