"""Other libraries' DFlash models and losses, each behind the same two calls, at the shape of ours."""

import json
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoConfig

from dflash_engine.config import DrafterConfig
from dflash_engine.training.documents import Document
from dflash_engine.training.export import raw_config


class Peer:
    """A document's features are its taps and then the target's last layer. `tables` are in float32."""

    model: Any

    def __init__(self, config: DrafterConfig, anchors: int) -> None:
        self._raw, self._anchors, self._width = raw_config(config), anchors, config.feature_size
        self._layers = AutoConfig.for_model(**self._raw, attn_implementation="sdpa")

    def loss(self, documents: Sequence[Document]) -> Tensor:
        raise NotImplementedError

    def save(self, folder: Path) -> None:
        tensors = {name: x.clone() for name, x in self.model.state_dict().items() if not name.startswith("verifier")}
        save_file(tensors, folder / "model.safetensors")
        (folder / "config.json").write_text(json.dumps(self._raw))

    @staticmethod
    def _columns(documents: Sequence[Document]) -> list[list[Tensor]]:
        """Tokens, loss masks and features. Both libraries want a row of features for the last token too."""
        features = [torch.cat([x, x[-1:]]).float() for each in documents if (x := each.features) is not None]
        return [[each.tokens for each in documents], [each.supervised.float() for each in documents], features]


def _frozen(module: Any, weight: Tensor) -> Any:
    module.weight = nn.Parameter(weight, requires_grad=False)
    return module


class SpecForge(Peer):
    def __init__(self, config: DrafterConfig, anchors: int, embed: Tensor, head: Tensor) -> None:
        super().__init__(config, anchors)
        self.model = import_module("specforge.modeling.draft.dflash").DFlashDraftModel(self._layers).float()
        tables = _frozen(nn.Linear(1, 1, bias=False), head), _frozen(nn.Embedding(1, 1), embed)
        self._wrapper = import_module("specforge.algorithms.common.dflash_family_model").OnlineDFlashModel(
            self.model, *tables, config.mask_token_id, config.block_size, "sdpa", anchors, loss_decay_gamma=4.0
        )

    def loss(self, documents: Sequence[Document]) -> Tensor:
        tokens, mask, features = (pad_sequence(column, batch_first=True) for column in self._columns(documents))
        return self._wrapper(tokens, features[..., : self._width], mask)[0]


class Speculators(Peer):
    def __init__(
        self, config: DrafterConfig, anchors: int, embed: Tensor, head: Tensor, norm: Tensor, ids: Tensor
    ) -> None:
        """`ids` is its draft vocabulary, rising."""
        super().__init__(config, anchors)
        models = import_module("speculators.models")
        own = models.DFlashSpeculatorConfig(
            transformer_layer_config=self._layers,
            draft_vocab_size=len(ids),
            block_size=config.block_size,
            aux_hidden_state_layer_ids=[tap + 1 for tap in config.target_layer_ids],
            mask_token_id=config.mask_token_id,
        )
        self.model, self._raw = models.DFlashDraftModel(own).float(), json.loads(own.to_json_string())
        if len(ids) < len(head):
            self.model.load_vocab_mappings(torch.isin(torch.arange(len(head)), ids), ids - torch.arange(len(ids)))
            head = head[ids]
        for name, weight in {"embed_tokens": embed, "lm_head": head, "verifier_lm_head": head}.items():
            _frozen(getattr(self.model, name), weight)
        _frozen(self.model.verifier_norm, norm)
        self._losses = import_module("speculators.losses").resolve_loss_config("ce", "eager")

    def loss(self, documents: Sequence[Document]) -> Tensor:
        tokens, mask, features = (torch.cat(column)[None] for column in self._columns(documents))
        lengths = torch.tensor([len(each.tokens) for each in documents])
        owners = torch.arange(len(documents)).repeat_interleave(lengths)[None]
        positions = torch.cat([torch.arange(length) for length in lengths.tolist()])[None]
        taps, last = features[..., : self._width], features[..., self._width :]
        count = self._anchors * len(documents)
        return self.model(taps, tokens, mask, last, owners, positions, self._losses, max_anchors=count)[1]
