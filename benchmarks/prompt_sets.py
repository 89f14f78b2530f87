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


def load_prompts(name: str, count: int) -> list[Messages]:
    """The first `count`."""
    if name == "sample":
        return [conversation_of(text) for text in SAMPLE_PROMPTS[:count]]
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
