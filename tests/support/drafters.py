"""Small random drafters, and a host that feeds them."""

import copy
from dataclasses import replace

import torch

from dflash_engine import Capacity, DrafterConfig, StepInput, Target, build_model, load_drafter
from dflash_engine.config import LILICORR_KEYS

DFLASH = DrafterConfig(
    family="dflash",
    hidden_size=64,
    intermediate_size=96,
    num_heads=4,
    num_kv_heads=2,
    head_dim=32,
    vocab_size=224,
    block_size=4,
    mask_token_id=5,
    target_layer_ids=(0, 2),
    target_hidden_size=64,
    causal=(False, True),
    windows=(None, 9),
    rope_theta=10000.0,
)
DFLASH2 = replace(DFLASH, family="dflash2", conv_kernel_size=2, conv_group_size=8, selector_rank=32, selector_top_k=4)
DSPARK = replace(DFLASH, family="dspark", shifted=True, markov_rank=24, confidence_head=True)
LATTICE = dict(zip(LILICORR_KEYS, (4, 32, 1, 2, 16, 2.0, 1e-4, 8.0), strict=True))
CONFIGS = {
    "dflash": DFLASH,
    "dflash2": DFLASH2,
    "dspark-gated": replace(DSPARK, markov_head_type="gated", draft_vocab_size=96, own_head=True, own_embedding=True),
    "dspark-rnn": replace(DSPARK, markov_head_type="rnn", qk_norm=False),
    "laguna": replace(DFLASH, family="laguna"),
    "lilicorr": replace(DFLASH2, family="lilicorr", attention_sinks=True, **LATTICE),
}
CAPACITY = Capacity(max_requests=4, max_length=96, pool_tokens=384, page_size=8)


def randomise(module, seed=0):
    """Every parameter: the default leaves norms neutral and kernels empty."""
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in module.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        if "base_kernel" in name:
            parameter.data.copy_(0.5 + 0.3 * noise)
        elif parameter.dim() == 1:
            parameter.data.copy_(0.2 * noise + ("norm" in name))
        else:
            parameter.data.copy_(noise * (0.4 if "codebook" in name else parameter.shape[-1] ** -0.5))
    return module


def network(config):
    model = randomise(build_model(config))
    if model.d2t is not None:
        model.d2t.copy_(torch.arange(len(model.d2t)) + 3)
    return model


def target_for(config, dtype=torch.float32, device="cpu"):
    generator = torch.Generator().manual_seed(1)
    embed, head = torch.randn(2, config.vocab_size, config.hidden_size, generator=generator).to(device, dtype)
    return Target.from_weights(embed, head * 0.3, num_layers=4)


def drafter_for(config, dtype=torch.float32, device="cpu", capacity=CAPACITY, model=None, **options):
    options.setdefault("speculation", "published")
    model = copy.deepcopy(model) if model else network(config)
    return load_drafter(model, target_for(config, dtype, device), capacity, **options)


class Host:
    """Steps a drafter from plain lists, and remembers what each slot has committed."""

    def __init__(self, drafter, step=None):
        self.drafter, self._step = drafter, step or drafter.step
        self.context = {}

    def inputs(self, work, temperature=None, **extras):
        """`work` holds (slot, features, kept rows, anchor)."""
        weight, starts = self.drafter.model.norm.weight, [0]
        for slot, features, keep, _ in work:
            starts.append(starts[-1] + len(features))
            if slot != self.drafter.scratch_slot:
                self.context[slot] = torch.cat([self.context.get(slot, features[:0]), features[:keep]])
                if not self.drafter.capacity.host_pages:
                    assert self.drafter.reserve(slot, len(self.context[slot]), len(self.context[slot]))
        slots, features, keep, anchors = zip(*work, strict=True)
        fields = {"slots": slots, "row_starts": starts, "keep": keep, "anchors": anchors, **extras}
        if temperature is not None:
            fields |= {"temperature": [temperature] * len(work), "seeds": [7 + anchor for anchor in anchors]}
        fields = {name: torch.as_tensor(value).to(weight.device) for name, value in fields.items()}
        return StepInput(features=torch.cat(features).to(weight), **fields)

    def step(self, work, **options):
        return self._step(self.inputs(work, **options))

    def reset(self, slot):
        self.drafter.reset(slot)
        self.context.pop(slot, None)


def features(rows, config=DFLASH):
    return torch.randn(rows, config.feature_size)


def script(config=DFLASH):
    """Steps in which requests join, prefill in chunks, accept none, some or all, and pad."""
    rows, scratch = config.block_size, CAPACITY.max_requests
    return [
        [(0, features(13, config), 13, 3), (2, features(7, config), 7, 9)],
        [(0, features(rows, config), 1, 4), (2, features(20, config), 20, 11), (1, features(1, config), 1, 17)],
        [
            (1, features(rows, config), rows, 8),
            (scratch, features(2, config), 2, 10**6),
            (0, features(rows, config), 2, 1),
        ],
        [(2, features(rows, config), 3, 21)],
    ]
