"""Runs a model that its owner goes on using: on a twin of its modules, which is valid while they stay as they were."""

import copy
from collections.abc import Hashable, Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from dflash_engine.errors import UsageError
from dflash_engine.target.load import check_layer_types
from dflash_engine.target.runner import TargetRunner


def _hooks(module: nn.Module) -> list[Any]:
    """Whatever its owner has made it call. transformers' own hooks only record outputs."""
    hooks = [*module._forward_pre_hooks.values(), *module._forward_hooks.values(), vars(module).get("forward")]
    return [hook for hook in hooks if hook and not getattr(hook, "__module__", "").startswith("transformers.")]


def _checksum(x: Tensor) -> Tensor:
    data = x.detach().reshape(-1)
    whole = data.nbytes % 8 == 0 and data.storage_offset() * data.itemsize % 8 == 0
    return data.view(torch.int64 if whole else torch.uint8).sum()


def fingerprint(model: Any) -> Hashable:
    """It reads every weight, since a change through `.data`, such as merging an adapter, leaves no other trace."""
    modules = tuple((id(module), *map(id, _hooks(module))) for module in model.modules())
    tensors = [*model.parameters(), *model.buffers()]
    if len(devices := {x.device for x in tensors}) > 1:
        raise UsageError(f"the model must lie on one device, not on {', '.join(sorted(map(str, devices)))}")
    sums = torch.stack([_checksum(x) for x in tensors]).tolist()
    return modules, model.device, model.dtype, tuple(sums), tuple(x.data_ptr() for x in tensors)


def _twin(module: nn.Module, copies: dict[int, Any]) -> Any:
    """New modules and configs over the same weights. Each keeps its owner's hooks."""
    if id(module) not in copies:
        twin = copies[id(module)] = copy.copy(module)
        for name, value in vars(module).items():
            if isinstance(value, dict | set):
                vars(twin)[name] = copy.copy(value)
            elif name == "config":
                vars(twin)[name] = copy.deepcopy(value, copies)
        twin._modules = {name: None if x is None else _twin(x, copies) for name, x in module._modules.items()}
        twin._parameters = {
            name: None if x is None else copies.setdefault(id(x), _frozen(x)) for name, x in module._parameters.items()
        }
        twin.training = False
    return copies[id(module)]


def _frozen(weight: Tensor) -> Tensor:
    """A quantised weight's class holds its scales, and it takes no gradient anyway."""
    return nn.Parameter(weight.detach(), requires_grad=False) if type(weight) is nn.Parameter else weight


def borrow(model: Any, taps: Sequence[int]) -> TargetRunner:
    """Repacking copies most weights and skips the modules, so it needs room, and a model that nobody has altered."""
    check_layer_types(model.config, model.config.model_type)
    if any("forward" in vars(module) for module in model.modules()):
        raise UsageError(
            "a module's forward has been replaced, as by offloading or torch.compile: pass the plain model"
        )
    stock = all(
        type(module).__module__.startswith(("transformers.", "torch.nn.")) and not _hooks(module)
        for module in model.modules()
    )
    size = sum(x.nbytes for x in chain(model.parameters(), model.buffers()))
    room = model.device.type != "cuda" or torch.cuda.mem_get_info(model.device)[0] > 1.5 * size
    return TargetRunner(_twin(model, {}), taps, borrowed=True, repack=stock and room)
