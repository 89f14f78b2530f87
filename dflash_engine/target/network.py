"""Any transformers causal LM, through that library's attention seam."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import AttentionInterface, PreTrainedModel

from dflash_engine.attention.base import AttentionSpec
from dflash_engine.attention.paged import PagedPass
from dflash_engine.config import Mask
from dflash_engine.errors import CheckpointError, first_line
from dflash_engine.ops.plain import write_rows
from dflash_engine.target.recurrent import DeltaNet, is_delta_net

_IMPLEMENTATION = "block_drafter"
"""transformers takes any name that holds "flash" for a kernel to download."""
_PROBE_TOKENS = 6
_PROBE_TOLERANCE = {torch.float32: 1e-3, torch.float16: 0.05, torch.bfloat16: 0.2}


def _attention(
    module: nn.Module,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    *,
    paged_attention: Callable[..., Tensor],
    **options: Any,
) -> tuple[Tensor, None]:
    """What the model calls in place of attention: [1, heads, rows, size] in, and [1, rows, heads, size] out."""
    sinks = options.get("s_aux", options.get("sinks"))
    q, k, v = (x[0].transpose(0, 1) for x in (q, k, v))
    # Latent attention has narrower values than keys.
    out = paged_attention(module, q, k, F.pad(v, (0, k.shape[2] - v.shape[2])), sinks, mask, options)
    return out.view(1, *q.shape)[..., : v.shape[2]], None


AttentionInterface.register(_IMPLEMENTATION, _attention)


class TransformersNetwork:
    """Runs the model's own code on ragged rows, with our pages in place of its cache and masks."""

    has_fixed_shapes = False

    def __init__(self, model: PreTrainedModel, taps: Sequence[int]) -> None:
        self._model, self._taps = model, tuple(taps)
        self._config = model.config.get_text_config()
        self._tapped: dict[int, Tensor] = {}
        # A state outside attention that the config does not declare fails `check`.
        if not (model.is_backend_compatible() or any(map(is_delta_net, model.modules()))):
            raise self._refusal("it does not use transformers' attention interface")
        self.probe_tokens = [token % self._config.vocab_size for token in range(1, _PROBE_TOKENS + 1)]
        ids = torch.tensor([self.probe_tokens], device=model.device)
        model.set_attn_implementation("eager")
        self._expected = model(input_ids=ids, use_cache=False).logits[0, -1].float().to(model.device)
        model.set_attn_implementation(_IMPLEMENTATION)
        self.recurrent = self._replace_recurrent_layers()
        self.specs: list[AttentionSpec] = []
        try:
            self._call(ids[0], ids[0], ids[0, :1], self._discover)
        except (TypeError, KeyError) as error:
            raise self._refusal(f"its attention cannot be replaced ({first_line(error)})") from error
        if not self.specs:
            raise self._refusal("it has no attention layers")
        self._hook_taps()

    def _replace_recurrent_layers(self) -> list[DeltaNet]:
        layers = []
        for parent in list(self._model.modules()):
            for name, child in parent.named_children():
                if is_delta_net(child):
                    layers.append(DeltaNet(child))
                    setattr(parent, name, layers[-1])
        if len(layers) != (getattr(self._config, "layer_types", None) or []).count("linear_attention"):
            raise self._refusal("its recurrent layers are not Qwen's Gated DeltaNet")
        return layers

    def _refusal(self, reason: str) -> CheckpointError:
        return CheckpointError(f"a {self._model.config.model_type} target cannot be rolled back or paged: {reason}")

    def _discover(
        self,
        module: nn.Module,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        sinks: Tensor | None,
        mask: Tensor | None,
        options: dict[str, Any],
    ) -> Tensor:
        if mask is not None or options.get("position_bias") is not None or not getattr(module, "is_causal", True):
            raise self._refusal("it adds a mask or a bias of its own to attention")
        window = getattr(self._config, "sliding_window", None)
        if types := [kind for kind in getattr(self._config, "layer_types", None) or () if kind != "linear_attention"]:
            window = window if types[len(self.specs) % len(types)] == "sliding_attention" else None
        spec = AttentionSpec(
            heads=q.shape[1],
            kv_heads=k.shape[1],
            head_dim=q.shape[2],
            scale=options.get("scaling") or q.shape[2] ** -0.5,
            mask=Mask.of(True, options.get("sliding_window", window) or None),
            softcap=options.get("softcap"),
            sinks=sinks is not None,
        )
        self.specs.append(spec)
        return q.contiguous()

    def check(self, logits: Tensor) -> None:
        """Compares the last logits of `probe_tokens`, fed in two parts, with the unmodified model's."""
        error = (logits - self._expected).norm() / self._expected.norm()
        if not error < _PROBE_TOLERANCE[self._model.dtype]:
            raise self._refusal(f"its output through our cache differs from its own by {error:.2g}")

    def _hook_taps(self) -> None:
        if not self._taps:
            return
        count = self._config.num_hidden_layers
        lists = (module for module in self._model.get_decoder().modules() if isinstance(module, nn.ModuleList))
        layers = next(module for module in lists if len(module) == count)

        def keep_output(tap: int, _module: nn.Module, _args: Any, output: Any) -> None:
            self._tapped[tap] = (output[0] if isinstance(output, tuple) else output)[0]

        # Hooks, because transformers reports the last layer's output only after the final norm.
        for tap in set(self._taps):
            if tap < 0:
                layers[0].register_forward_pre_hook(lambda module, args: keep_output(-1, module, args, args))
            else:
                layers[tap].register_forward_hook(partial(keep_output, tap))

    def _call(self, ids: Tensor, positions: Tensor, rows: Tensor | None, attention: Callable[..., Tensor]) -> Tensor:
        return self._model(
            input_ids=ids[None],
            position_ids=positions[None],
            use_cache=False,
            logits_to_keep=0 if rows is None else rows,
            paged_attention=attention,
        ).logits[0]

    def __call__(
        self, ids: Tensor, positions: Tensor, rows: Tensor | None, paged: PagedPass
    ) -> tuple[Tensor, list[Tensor]]:
        layers = iter(range(len(self.specs)))

        def attention(_module: nn.Module, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, *_: Any) -> Tensor:
            layer = next(layers)
            # Under a device map the layer may lie on another GPU than the pool.
            write_rows(*paged.destinations[layer], k.to(ids.device, q.dtype), v.to(ids.device, q.dtype))
            sinks = None if sinks is None else sinks.to(ids.device)
            return paged.attend(layer, q.to(ids.device).contiguous(), sinks).to(q.device)

        logits = self._call(ids, positions, rows, attention)
        tapped, self._tapped = self._tapped, {}
        return logits.to(ids.device), [tapped[tap].to(ids.device) for tap in self._taps]
