"""A drafter's resolved configuration. Nothing outside `checkpoints` reads raw JSON."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Literal

from dflash_engine.checks import check_choice, check_int, check_number
from dflash_engine.errors import UsageError

type WindowRule = Literal["query", "inclusive", "anchor"]

ROPE_TYPES = {
    "default": (),
    "dynamic": (),
    "proportional": (),
    "linear": ("factor",),
    "longrope": ("factor", "original_max_position_embeddings"),
    "yarn": ("factor", "original_max_position_embeddings"),
    "llama3": ("factor", "original_max_position_embeddings", "low_freq_factor", "high_freq_factor"),
}
"""Each rotary scaling, with the keys that it needs."""

SIZE_LIMITS = {
    "hidden_size": 2**16,
    "intermediate_size": 2**18,
    "num_heads": 2**10,
    "num_kv_heads": 2**10,
    "head_dim": 2**10,
    "block_size": 2**8,
    "target_hidden_size": 2**16,
}
MAX_LAYERS = 256
MAX_VOCAB = 2**22
DFLASH2_KEYS = ("conv_kernel_size", "conv_group_size", "selector_rank", "selector_top_k")
LILICORR_KEYS = (
    *("lilicorr_candidate_topk", "lilicorr_hidden_size", "lilicorr_num_layers", "lilicorr_num_heads"),
    *("lilicorr_factor_dim", "lilicorr_mlp_ratio", "lilicorr_vector_eps", "lilicorr_logit_scale"),
)


@dataclass(frozen=True)
class Mask:
    """Which keys a query at position p sees, in a block that starts at position n."""

    causal: bool = False
    reach: int | None = None
    """The key at t is visible when |p - t| <= reach. None is no window."""
    anchored: bool = False
    """The window is t >= n - reach instead, the same for the whole block."""

    @classmethod
    def of(cls, causal: bool, window: int | None, rule: WindowRule = "query") -> "Mask":
        if window is None:
            return cls(causal)
        return cls(causal, window - 1 if rule == "query" else window, rule == "anchor")

    def __str__(self) -> str:
        origin = "the anchor" if self.anchored else "each query"
        window = "full" if self.reach is None else f"{self.reach} keys back from {origin}"
        return f"{'causal' if self.causal else 'non-causal'}, {window}"


@dataclass(frozen=True, kw_only=True)
class DrafterConfig:
    """Any field may be replaced through `overrides`."""

    family: str
    format: str = "nested"
    hidden_size: int
    intermediate_size: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    vocab_size: int
    """The target's. 0 means that the checkpoint does not say."""
    draft_vocab_size: int | None = None
    """The rows of its own head, if that has fewer."""
    own_embedding: bool = False
    own_head: bool = False
    block_size: int
    mask_token_id: int
    target_layer_ids: tuple[int, ...]
    """Taps: outputs of zero-based target layers, before the final norm. -1 is the embedding."""
    target_hidden_size: int
    num_target_layers: int | None = None
    causal: tuple[bool, ...]
    """One entry a layer, as in `windows`."""
    windows: tuple[int | None, ...]
    window_rule: WindowRule = "query"
    trained_length: int | None = None
    """The longest context that it was trained on, if the checkpoint says."""
    shifted: bool = False
    """The anchor's slot predicts too, so a block gives `block_size` drafts instead of one fewer."""
    rms_norm_eps: float = 1e-6
    offset_norms: bool = False
    """The layers' norms and the last one multiply by 1 + weight, as Gemma's do."""
    qk_norm: bool = True
    attention_bias: bool = False
    attention_sinks: bool = False
    attention_value_scale: float = 1.0
    rope_theta: float
    rope_scaling: Mapping[str, Any] = field(default_factory=dict)
    rope_interleaved: bool = False
    """Neighbouring channels rotate together, instead of those half a head apart."""
    partial_rotary_factor: float = 1.0
    input_embedding_scale: float | None = None
    """None takes the scale that the target applies to its own embedding."""
    output_multiplier: float = 1.0
    final_logit_softcapping: float = 0.0
    conv_kernel_size: int = 0
    conv_group_size: int = 0
    selector_rank: int = 0
    selector_top_k: int = 0
    markov_rank: int = 0
    markov_head_type: Literal["vanilla", "gated", "rnn"] = "vanilla"
    confidence_head: bool = False
    confidence_head_with_markov: bool = True
    lilicorr_candidate_topk: int = 0
    lilicorr_hidden_size: int = 0
    lilicorr_num_layers: int = 0
    lilicorr_num_heads: int = 0
    lilicorr_factor_dim: int = 0
    lilicorr_mlp_ratio: float = 0.0
    lilicorr_vector_eps: float = 0.0
    lilicorr_logit_scale: float = 0.0
    origins: Mapping[str, str] = field(default_factory=dict, compare=False, repr=False)
    """For each field that is not at its default, the key that gave it, or how it was inferred."""
    options: Mapping[str, Any] = field(default_factory=dict)
    """The checkpoint's `dflash_config`, for families that other packages add."""

    def __post_init__(self) -> None:
        for name, limit in SIZE_LIMITS.items():
            check_int(name, getattr(self, name), 1, limit)
        check_int("the number of drafts in a block", self.draft_tokens, 1)
        check_int("vocab_size", self.vocab_size, 0, MAX_VOCAB)
        check_int("mask_token_id", self.mask_token_id, 0, (self.vocab_size or MAX_VOCAB) - 1)
        if self.draft_vocab_size is not None:
            check_int("draft_vocab_size", self.draft_vocab_size, 1, self.vocab_size)
        for flag in (each.name for each in fields(self) if each.type is bool):
            check_choice(flag, getattr(self, flag), (True, False))
        check_number("attention_value_scale", self.attention_value_scale, 0, above=True)
        check_number("rms_norm_eps", self.rms_norm_eps, 0)
        check_number("output_multiplier", self.output_multiplier, 0, above=True)
        check_number("final_logit_softcapping", self.final_logit_softcapping, 0)
        if self.input_embedding_scale is not None:
            check_number("input_embedding_scale", self.input_embedding_scale, 0, above=True)
        if self.num_heads % self.num_kv_heads:
            raise UsageError(f"{self.num_heads} attention heads do not divide among {self.num_kv_heads} K/V heads")
        self._check_layers()
        self._check_rope()
        self._check_heads()

    def _check_heads(self) -> None:
        limits, shortlist = {}, min(self.vocab_size, 256)
        if self.family == "dflash2" or self.conv_kernel_size:
            limits |= {"conv_kernel_size": 16, "conv_group_size": self.hidden_size}
        if self.family == "dflash2":
            limits |= {"selector_rank": 2**12, "selector_top_k": shortlist}
        if self.family == "lilicorr":
            limits |= dict(zip(LILICORR_KEYS, (shortlist, 2**14, 64, 256, 2**14), strict=False))
            for name in LILICORR_KEYS[5:]:
                check_number(name, getattr(self, name), 0, 2**10, above=True)
        for name, limit in limits.items():
            check_int(name, getattr(self, name), 1, limit)
        for part, whole in (("conv_group_size", "hidden_size"), ("lilicorr_num_heads", "lilicorr_hidden_size")):
            if part in limits and getattr(self, whole) % getattr(self, part):
                raise UsageError(f"{part} {getattr(self, part)} must divide {whole} {getattr(self, whole)}")
        check_int("markov_rank", self.markov_rank, 0, 2**12)
        check_choice("markov_head_type", self.markov_head_type, ("vanilla", "gated", "rnn"))
        if self.has_draft_vocabulary and self.family in ("dflash2", "lilicorr"):
            raise UsageError(f"draft_vocab_size is not supported in {self.family}, which scores the target's own ids")

    def _check_layers(self) -> None:
        for name in ("target_layer_ids", "causal", "windows"):
            value = getattr(self, name)
            if not isinstance(value, tuple) or not 1 <= len(value) <= MAX_LAYERS:
                raise UsageError(f"{name} must be a list of 1 to {MAX_LAYERS} entries, not {value!r}")
        if len(self.causal) != len(self.windows):
            raise UsageError(f"causal has {len(self.causal)} layers but windows has {len(self.windows)}")
        check_choice("window_rule", self.window_rule, ("query", "inclusive", "anchor"))
        for causal, window in zip(self.causal, self.windows, strict=True):
            check_choice("each of causal", causal, (True, False))
            if window is not None:
                check_int("a sliding window", window, 1)
        for name in ("num_target_layers", "trained_length"):
            if (value := getattr(self, name)) is not None:
                check_int(name, value, 1)
        for tap in self.target_layer_ids:
            check_int("each of target_layer_ids", tap, -1, (self.num_target_layers or 2**16) - 1)

    def _check_rope(self) -> None:
        check_number("rope_theta", self.rope_theta, 1, above=True)
        if self.head_dim % 2:
            raise UsageError(f"head_dim must be even for rotary positions, not {self.head_dim}")
        check_number("partial_rotary_factor", self.partial_rotary_factor, 0, 1, above=True)
        if self.rotary_dim % 2 or not self.rotary_dim:
            raise UsageError(f"partial_rotary_factor leaves {self.rotary_dim} channels to rotate, which make no pairs")
        if self.rope_type == "longrope" and len(self.rope_scaling.get("short_factor") or ()) != self.rotary_dim // 2:
            raise UsageError(f"short_factor of longrope rotary scaling must list {self.rotary_dim // 2} factors")
        check_choice("rope_type", self.rope_type, ROPE_TYPES)
        for key in ROPE_TYPES[self.rope_type]:
            check_number(f"{key} of {self.rope_type} rotary scaling", self.rope_scaling.get(key), 0, above=True)

    @property
    def rope_type(self) -> str:
        return self.rope_scaling.get("rope_type", "default")

    @property
    def rotary_dim(self) -> int:
        """The leading channels of a head that are paired for rotation."""
        return self.head_dim if self.rope_type == "proportional" else int(self.head_dim * self.partial_rotary_factor)

    @property
    def has_draft_vocabulary(self) -> bool:
        return self.draft_vocab_size not in (None, self.vocab_size)

    @property
    def num_layers(self) -> int:
        return len(self.causal)

    @property
    def draft_tokens(self) -> int:
        return self.block_size if self.shifted else self.block_size - 1

    @property
    def feature_size(self) -> int:
        return len(self.target_layer_ids) * self.target_hidden_size

    @property
    def masks(self) -> tuple[Mask, ...]:
        return tuple(Mask.of(c, w, self.window_rule) for c, w in zip(self.causal, self.windows, strict=True))
