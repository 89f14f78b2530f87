"""One run, from a target and a file of prompts to a servable folder. Run again, it goes on where it stopped."""

import hashlib
import json
import math
import random
import sys
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import asdict, replace
from functools import partial
from itertools import batched, groupby
from pathlib import Path
from time import monotonic
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils import broadcast
from tqdm import tqdm

from dflash_engine.checkpoints.files import Source
from dflash_engine.engine.llm import LLM
from dflash_engine.errors import UsageError
from dflash_engine.prompts import Messages
from dflash_engine.runtime.load import check_target
from dflash_engine.target.load import length_limit, load_config, load_tokenizer
from dflash_engine.training import store
from dflash_engine.training.answers import write_answers
from dflash_engine.training.documents import Document, annotate, finished_document, load_documents, save_documents
from dflash_engine.training.export import FILES, export
from dflash_engine.training.network import is_small, plan_network, start_network
from dflash_engine.training.options import Training
from dflash_engine.training.trainer import Trainer

_ANSWER_SHARE = 0.35
"""Of a timed run."""
_CACHE_BYTES = 8 * 2**30
_SHARD, _EPOCHS, _SAVE_SECONDS, _REPORTS = 32, 6, 60, 5
_HELD_OUT = {"cpu": 16, "cuda": 96}


def _with_defaults(options: Training, target: Any, on_gpu: bool) -> Training:
    defaults: dict[str, float] = (
        {"max_tokens": 1024, "anchors": 128, "softmax": 0}
        if on_gpu
        else {"max_tokens": 128, "anchors": 16, "softmax": 4096}
    )
    defaults |= {"learning_rate": 3e-3 if is_small(target) else 6e-4}
    return replace(options, **{name: value for name, value in defaults.items() if getattr(options, name) is None})


def _engine_sizes(target: Any) -> dict[str, Any]:
    """On a GPU: wide batches, and a pool that leaves the memory to training."""
    sizes = {"max_num_seqs": 256, "max_prefill_tokens": 2**14, "max_model_len": min(length_limit(target), 2**15)}
    return sizes | {"kv_cache_tokens": 2**17 if is_small(target) else 2**16}


class Run:
    """`out` gets the drafter. Its folder `training` holds the answers and the state."""

    def __init__(
        self,
        target: Source,
        chats: Sequence[Messages],
        out: Path,
        options: Training,
        *,
        template: Mapping[str, Any],
        started: float,
        overwrite: bool = False,
        device: str = "auto",
        dtype: str = "auto",
        trackers: Sequence[str] = (),
    ) -> None:
        """`started` is the `monotonic` time from which `options.minutes` count."""
        self._out, self._work, self._template, self._started = out, out / "training", template, started
        self._accelerator = Accelerator(
            cpu=device == "cpu" or not torch.cuda.is_available(),
            log_with=list(trackers) or None,
            project_dir=str(self._work),
        )
        if options.documents < self._accelerator.num_processes:
            raise UsageError(
                f"a step of {options.documents} documents cannot feed {self._accelerator.num_processes} processes"
            )
        text, tokenizer = load_config(target).get_text_config(), load_tokenizer(target)
        if not getattr(tokenizer, "chat_template", None):
            raise UsageError(f"the target {target} has no chat template, so it cannot be prompted")
        place = self._accelerator.device if device in ("auto", "cuda") else torch.device(device)
        self._options = options = _with_defaults(options, text, place.type == "cuda")
        config = plan_network(text, tokenizer, options)
        check_target(config, text.hidden_size, text.vocab_size, text.num_hidden_layers)
        # Shuffled, so that a run that has time for only some sees all kinds.
        self._chats = random.Random(options.seed).sample(list(chats), len(chats))
        digest = hashlib.sha256(json.dumps(chats).encode()).hexdigest()
        self._facts = {"target": str(target), "prompts": digest, "template": dict(template), **asdict(options)}
        sizes = _engine_sizes(text) if place.type == "cuda" else {}
        self._llm = LLM(target, None, dtype=dtype, device=place, taps=config.target_layer_ids, **sizes)
        if (head := (parts := self._llm.engine.runner.parts).head_weight) is None:
            raise UsageError("the target's head is quantised or has a bias, so no drafter can be trained through it")
        config = replace(config, input_embedding_scale=config.input_embedding_scale or parts.embedding_scale)
        self._model = start_network(config, head, options)
        self._claim_folder(overwrite)
        self._annotate = partial(annotate, self._llm, teacher=options.loss != "ce")

    def _claim_folder(self, overwrite: bool) -> None:
        """A run's record is there from its start until its drafter is whole. An older drafter stays until then too."""
        path, main = self._work / "run.safetensors", self._accelerator.is_main_process
        stored = store.load(path)[1] if path.exists() else {}
        # An option that the record lacks was at its default.
        recorded = asdict(Training()) | stored
        differing = [name for name, value in self._facts.items() if recorded.get(name) != value]
        resumes, taken = not differing, [name for name in FILES if (self._out / name).exists()]
        if differing and stored and not overwrite:
            raise UsageError(
                f"{self._out} holds an unfinished run with another {', '.join(differing)}: "
                "repeat its options to go on, or give --overwrite to start afresh"
            )
        if differing and taken and not overwrite:
            raise UsageError(f"{self._out} holds {taken[0]} already: choose another folder, or give --overwrite")
        self._accelerator.wait_for_everyone()
        if main and not resumes:
            self._work.mkdir(parents=True, exist_ok=True)
            for old in (path, self._work / "state.safetensors", *self._work.glob("documents-*.safetensors")):
                old.unlink(missing_ok=True)
            store.save(path, {}, self._facts)
        self._accelerator.wait_for_everyone()

    def _progress(self, **options: Any) -> tqdm:
        return tqdm(disable=None if self._accelerator.is_main_process else True, leave=False, **options)

    def _write_documents(self) -> None:
        options, accelerator, known = self._options, self._accelerator, load_documents(self._work)
        count = len(self._chats)
        places = range(accelerator.process_index, count * options.answers, accelerator.num_processes)
        chats = {index: self._chats[index % count] for index in places if index not in known}
        end = self._started + _ANSWER_SHARE * 60 * options.minutes if options.minutes else math.inf
        room = {"auto": _CACHE_BYTES / accelerator.num_processes, "cached": math.inf, "online": 0}[options.features]
        room -= sum(each.features.nbytes for each in known.values() if each.features is not None)
        finished = {index: chats.pop(index) for index in list(chats) if chats[index][-1]["role"] == "assistant"}
        finished = {index: messages for index, messages in finished.items() if index < count}

        def documents() -> Any:
            for index, messages in finished.items():
                document = finished_document(self._llm, messages, self._template)
                yield index, self._annotate([document])[0] if room > 0 and len(document.tokens) > 1 else document
            for repeat, some in groupby(chats.items(), lambda item: item[0] // count):
                yield from write_answers(self._llm, dict(some), self._template, options, varied=repeat > 0)

        with closing(documents()) as source, self._progress(desc="answers", total=len(chats) + len(finished)) as bar:
            for shard in batched(source, _SHARD):
                kept = {index: each if room > 0 else each.without_features() for index, each in shard}
                room -= sum(each.features.nbytes for each in kept.values() if each.features is not None)
                save_documents(self._work / f"documents-{min(kept)}.safetensors", kept)
                bar.update(len(kept))
                if monotonic() > end:
                    break
        accelerator.wait_for_everyone()

    def _split(self) -> tuple[list[Document], list[Document]]:
        """Documents to train on, and to hold out. No answer to a held-out prompt is trained on."""
        stored, count = sorted(load_documents(self._work).items()), len(self._chats)
        usable = {index: each for index, each in stored if (each.supervised[1:] & each.supervised[:-1]).any()}
        if len(firsts := [index for index in usable if index < count]) < 2:
            raise UsageError(f"training needs at least 2 answers of 2 tokens or more, and there are {len(firsts)}")
        held = firsts[: min(max(len(firsts) // 20, 1), _HELD_OUT[self._llm.device.type])]
        return [each for index, each in usable.items() if index % count not in held], [usable[index] for index in held]

    def __call__(self) -> dict[str, Any]:
        """Returns what the model card says."""
        options, accelerator, path = self._options, self._accelerator, self._work / "state.safetensors"
        state, saved = store.load(path) if path.exists() else ({}, {"step": 0, "progress": 0.0})
        accelerator.wait_for_everyone()
        if not state:
            self._write_documents()
        (documents, held_out), target = self._split(), self._llm.engine.runner.parts
        trainer = Trainer(self._model, target, documents, self._annotate, options, accelerator)
        trainer.optimizer.restore(state)
        self._started -= saved.get("seconds", 0.0)
        accelerator.init_trackers("dflash-engine", {name: str(value) for name, value in self._facts.items()})
        steps = self._train(trainer, len(documents), held_out, int(saved["step"]), saved["progress"])
        facts = {name: value for name, value in self._facts.items() if value is not None and name != "prompts"}
        facts |= {"steps": steps, "answer_tokens": sum(int(each.supervised.sum()) for each in documents)}
        facts |= {"held_out_tau": round(trainer.tau(held_out), 3)}
        if accelerator.is_main_process:
            export(trainer.servable(), self._out, facts)
            (self._work / "run.safetensors").unlink()
        accelerator.wait_for_everyone()
        accelerator.end_training()
        return facts

    def _train(self, trainer: Trainer, documents: int, held_out: list[Document], step: int, progress: float) -> int:
        options, accelerator = self._options, self._accelerator
        steps = options.steps or math.ceil(_EPOCHS * documents / options.documents)
        sample = held_out[: _HELD_OUT[self._llm.device.type] // 4]
        began, first, last_save, reserve, shown = monotonic(), progress, -math.inf, 2.0, {}
        with self._progress(desc="training", total=100, bar_format="{l_bar}{bar}| {elapsed}{postfix}") as bar:
            while progress < 1:
                loss = trainer.backward(step, progress).item()
                if not math.isfinite(loss):
                    raise UsageError(f"the loss is {loss} at step {step}: start afresh with a lower learning rate")
                trainer.optimizer.step(progress)
                step, before, shown["loss"] = step + 1, progress, loss
                progress = step / steps
                if options.minutes:
                    left = self._started + 60 * options.minutes - reserve - began
                    now = first + (1 - first) * (monotonic() - began) / left if left > 0 else 1.0
                    progress = broadcast(torch.tensor(now, device=accelerator.device)).item()
                if before * _REPORTS // 1 < progress * _REPORTS // 1 < _REPORTS:
                    measuring, shown["tau"] = monotonic(), trainer.tau(sample)
                    reserve = 3 + 1.5 * (monotonic() - measuring) * len(held_out) / len(sample)
                    if bar.disable and accelerator.is_main_process:
                        tqdm.write(f"step {step}: loss {loss:.2f}, held-out τ {shown['tau']:.2f}", file=sys.stderr)
                accelerator.log(shown, step)
                bar.set_postfix(shown, refresh=False)
                bar.update(min(100 * progress, 100) - bar.n)
                if accelerator.is_main_process and monotonic() - last_save > _SAVE_SECONDS:
                    facts = {"step": step, "progress": progress, "seconds": monotonic() - self._started}
                    store.save(self._work / "state.safetensors", trainer.optimizer.state(), facts)
                    last_save = monotonic()
        return step
