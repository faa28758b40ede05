"""The config of the T-Attention backbone and its heads, and the mixers that it can name."""

import math
from typing import Any, ClassVar, cast

from transformers import PreTrainedConfig

from ..common.configuration import checked
from ..common.mixing import Mixer
from ..curves.embedding import WORDS_PER_CURVE, check_curves
from ..mixers.dot_product import DotProductMixer
from ..mixers.state_space import SelectiveSSMMixer, SSMMixer
from ..mixers.t_attention import BASES, TAttentionMixer
from ..mixers.wiener import WienerMixer
from ..wiener.scores import WienerScoresConfig
from .matches import FARTHEST, LONGEST

ANY_LENGTH = 1 << 20  # for tools that cut an input to `max_position_embeddings`

# Users add theirs here. The shared model test covers each one that is listed.
MIXERS: dict[str, type[Mixer]] = {
    mixer.name: mixer for mixer in (TAttentionMixer, DotProductMixer, WienerMixer, SSMMixer, SelectiveSSMMixer)
}


@checked
class TAttentionConfig(WienerScoresConfig):
    """A decoder with a choice of sequence mixer in each layer. `WienerScoresConfig` has the `wiener_` fields.

    An impossible value, or a keyword that looks like a misspelled field, raises an error that names it.

    Args:
        format_version: Becomes 2 with the gate and path or n-grams, and 3 with a sliding window or matches. A release
            refuses a format that it does not know.
        vocab_size, hidden_size, num_hidden_layers, num_attention_heads: The sizes, as in Llama.
        intermediate_size: Width of the SwiGLU MLP. None: 8/3 of `hidden_size`, rounded up to a multiple of 8.
        mixers: "t_attention", "dot_product", "wiener", "ssm" or "selective_ssm", or a list of them that is repeated
            over the layers.
        temporal_kernel: How many tokens a per-channel convolution spans: a number, a mapping from mixer name to
            number, or None for each mixer's default (3 for t_attention, 4 for the state-space mixers, otherwise 1).
            1 is the T-Attention paper's form.
        gate_and_path: Gates the output of each attention mixer by its input, and adds the tokens that its temporal
            kernel spans.
        ngram_length: Adds embeddings of the last 2, 3, … up to this many tokens to each token's own. 1: none. A new
            model then needs `count_ngrams` before it trains.
        ngram_rows: The size of the table that those are hashed into. None: `count_ngrams` sizes it to the text.
        sliding_window: How many tokens attention sees, the token's own included. With rotary positions, the model
            then reads any length at a constant cost for each token. None: all. "auto": with rotary positions,
            `max_position_embeddings`, which itself becomes 2^20; with others, None.
        match_reach: How far back the model looks for earlier places with the same last tokens, to copy what followed
            there. None: it has no such memory.
        num_followers: How many of the tokens that followed those places each token is offered.
        separator_token_id: A token that stands between documents, which no match crosses. None: only `position_ids`
            tell documents apart.
        position_embedding: "rotary", "sinusoidal" or "learned".
        max_position_embeddings: The longest input that the model is meant for; a hard limit only for learned positions.
        rope_theta: The base of the rotary frequencies.
        basis: The family of functions that t_attention projects with: "polynomial", "fourier", "gaussian", "haar",
            "mexican_hat", "morlet", "linear_spline", "cubic_spline" or "b_spline".
        num_basis: How many functions of that family each channel has.
        gaussian_mean, gaussian_variance: μ and σ² of the gaussian basis.
        projection_size: The width, over all heads, that t_attention resamples queries and keys to. None: `hidden_size`.
            Upwards it interpolates linearly, and downwards it takes window means that keep the variance.
        update: How t_attention changes the hidden state: "function" adds its output, and "time" takes it as a step
            along the token's curve. Other mixers always add.
        num_phases: How many phases a token has under the time update, each for a slice of the channels. 1 is the
            paper's form. None: one for each channel. Channels that share one add their steps, over the root of their
            number.
        words_per_curve: Makes the embedding a `TimeAwareEmbedding`. None: an ordinary one, or 8 under the time update.
        num_harmonics: Of each curve. None: as many as pass through all of its words. Fewer take fewer weights.
        num_curves: None: as few as hold the vocabulary. Fitted or resized curves set it.
        t_attention_cache: "key_value", or "input" for half the memory and the same logits, at the price of computing
            all keys and values again for each token. It can be chosen on loading.
        t_attention_attends: False removes the attention and keeps the temporal kernel and value function, as a control.
        num_key_value_heads: For dot_product. None: as many as `num_attention_heads`.
        ssm_state_size, selective_ssm_state_size: The real numbers that each channel of the scan remembers. For ssm,
            an even number.
        ssm_expand, selective_ssm_expand: The scan's channels, as a multiple of `hidden_size`.
        ssm_chunk_size, selective_ssm_chunk_size: The tokens that are scanned at once. Changes the speed, not the
            result. For ssm, a power of two.
        selective_ssm_num_heads: The groups of channels that share a decay. None: heads as wide as attention's.
        rms_norm_eps, initializer_range, attention_dropout, tie_word_embeddings: As in Llama.
        hidden_dropout: Dropout on the output of each mixer and MLP.
        classifier_dropout: Dropout before a classification head.
    """

    model_type = "t_attention"
    newest_format: ClassVar[int] = 3
    family: ClassVar[str] = "t_attention"
    auto_classes: ClassVar[dict[str, str]] = {
        "AutoConfig": "TAttentionConfig",
        "AutoModel": "TAttentionModel",
        "AutoModelForCausalLM": "TAttentionForCausalLM",
        "AutoModelForSequenceClassification": "TAttentionForSequenceClassification",
        "AutoModelForTokenClassification": "TAttentionForTokenClassification",
    }
    preset_defaults: ClassVar[dict[str, Any]] = {
        "vocab_size": 1024,
        "max_position_embeddings": 128,
        "gate_and_path": True,
        "ngram_length": 3,
        "sliding_window": "auto",
        "match_reach": 32_768,
    }
    # Every matrix of a block. A t_attention mixer has none.
    lora_targets: ClassVar[list[str]] = [
        f"{name}_proj" for name in ("q", "k", "v", "o", "in", "out", "gate", "up", "down")
    ]

    format_version: int = 1
    vocab_size: int = 32_000
    hidden_size: int = 256
    intermediate_size: int | None = None
    num_hidden_layers: int = 6
    num_attention_heads: int = 4
    mixers: str | list[str] = "t_attention"
    temporal_kernel: int | dict[str, int] | None = None
    gate_and_path: bool = False
    ngram_length: int = 1
    ngram_rows: int | None = None
    sliding_window: int | str | None = None
    match_reach: int | None = None
    num_followers: int = 4
    separator_token_id: int | None = None
    position_embedding: str = "rotary"
    max_position_embeddings: int = 2048
    rope_theta: float | int = 10_000.0

    basis: str = "polynomial"
    num_basis: int = 3
    gaussian_mean: float | int = 0.0
    gaussian_variance: float | int = 1.0
    projection_size: int | None = None
    update: str = "function"  # type: ignore[assignment]
    num_phases: int | None = None
    words_per_curve: int | None = None
    num_harmonics: int | None = None
    num_curves: int | None = None
    t_attention_cache: str = "key_value"
    t_attention_attends: bool = True

    num_key_value_heads: int | None = None

    ssm_state_size: int = 16
    ssm_expand: int = 1
    ssm_chunk_size: int = 32

    selective_ssm_state_size: int = 64
    selective_ssm_expand: int = 2
    selective_ssm_chunk_size: int = 32
    selective_ssm_num_heads: int | None = None

    rms_norm_eps: float = 1e-6
    initializer_range: float | int = 0.02
    attention_dropout: float | int = 0.0
    hidden_dropout: float | int = 0.0
    classifier_dropout: float | int = 0.0
    tie_word_embeddings: bool = True
    use_cache: bool = True
    pad_token_id: int | None = None
    bos_token_id: int | None = None
    eos_token_id: int | list[int] | None = None

    def __post_init__(self, **kwargs: Any) -> None:
        if self.intermediate_size is None:
            self.intermediate_size = 8 * math.ceil(self.hidden_size / 3)
        super().__post_init__(**kwargs)

    @property
    def reads_any_length(self) -> bool:
        return self.sliding_window is not None and self.position_embedding == "rotary"

    @property
    def attention_span(self) -> int:
        """How many tokens attention is trained to see at once."""
        return cast(int, self.sliding_window) if self.reads_any_length else self.max_position_embeddings

    @property
    def remembered_tokens(self) -> int:
        """How many earlier ids the matches read."""
        return self.match_reach + LONGEST if self.match_reach else 0

    @property
    def recomputed_tokens(self) -> int:
        """How many tokens before a sliding window a cache of inputs needs, to compute the window's keys again."""
        return TAttentionMixer.temporal_kernel(self) - 1 if self.t_attention_cache == "input" else 0

    @property
    def layer_mixers(self) -> list[str]:
        """The mixer of each layer."""
        pattern = self._mixer_pattern()
        return [pattern[index % len(pattern)] for index in range(self.num_hidden_layers)]

    @property
    def layer_types(self) -> list[str]:
        """The cache layer of each layer. Derived, because a stored list goes stale when the depth is overridden."""
        kinds = [MIXERS[name].cache_layer_type(self) for name in self.layer_mixers]
        # The hybrid layer is the one that can forget old keys, and the first layer also holds the last ids.
        hybrids = range(len(kinds)) if self.sliding_window else [0] if self.number_of_conv_states > 1 else []
        return ["hybrid" if kind == "full_attention" and i in hybrids else kind for i, kind in enumerate(kinds)]

    @property
    def number_of_conv_states(self) -> int:
        """Read by the caches. In the first layer, one more state holds ids for n-grams, and one for matches."""
        return 1 + (self.ngram_length > 1) + bool(self.match_reach)

    @property
    def curve_length(self) -> int | None:
        """The words on a full curve, or None for a model without curves."""
        return WORDS_PER_CURVE if self.words_per_curve is None and self.update == "time" else self.words_per_curve

    def require_plain_cache(self, tool: str, remedy: str) -> None:
        keepers = [name for name in self.layer_mixers if not MIXERS[name].has_plain_cache(self)]
        keepers += ["ngram_length"] * (self.ngram_length > 1)
        for name in keepers + [name for name in ("match_reach", "sliding_window") if getattr(self, name)]:
            raise NotImplementedError(f"{tool} keeps only plain keys and values, but {name} needs more here: {remedy}")

    def to_dict(self) -> dict[str, Any]:
        """Leaves out an unset `num_key_value_heads`, since PEFT's prefix tuning would multiply by None."""
        return {
            name: value for name, value in super().to_dict().items() if (name, value) != ("num_key_value_heads", None)
        }

    def _mixer_pattern(self) -> list[str]:
        return [self.mixers] if isinstance(self.mixers, str) else self.mixers

    def validate_architecture(self) -> None:
        self._require_positive("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers")
        self._require_positive("num_attention_heads", "num_key_value_heads", "num_basis", "projection_size")
        self._require_positive("max_position_embeddings", "rope_theta", "gaussian_variance")
        self._require_positive("rms_norm_eps", "initializer_range", "ngram_length", "ngram_rows")
        self._require_positive("ssm_state_size", "ssm_expand", "ssm_chunk_size", "selective_ssm_state_size")
        self._require_positive("selective_ssm_expand", "selective_ssm_chunk_size", "selective_ssm_num_heads")
        if self.sliding_window == "auto" and self.position_embedding == "rotary":  # here, since loading validates too
            self.sliding_window, self.max_position_embeddings = self.max_position_embeddings, ANY_LENGTH
        elif self.sliding_window == "auto":
            self.sliding_window = None
        if isinstance(self.sliding_window, str) or (self.sliding_window is not None and self.sliding_window < 2):
            raise ValueError(f"sliding_window must be at least 2, 'auto' or None, not {self.sliding_window!r}")
        self._require_positive("match_reach", "num_followers")
        if (self.match_reach or 0) >= FARTHEST:
            raise ValueError(f"match_reach must be below {FARTHEST:,}, not {self.match_reach:,}")
        self._require_probability("attention_dropout", "hidden_dropout", "classifier_dropout")
        self._require_choice("basis", self.basis, BASES)
        self._require_choice("position_embedding", self.position_embedding, ("rotary", "sinusoidal", "learned"))
        self._require_choice("update", self.update, ("function", "time"))
        self._require_choice("t_attention_cache", self.t_attention_cache, ("key_value", "input"))
        super().validate_architecture()
        if not math.isfinite(self.gaussian_mean):
            raise ValueError(f"gaussian_mean must be finite, not {self.gaussian_mean}")
        if not self._mixer_pattern():
            raise ValueError(f"mixers is empty: choose from {', '.join(MIXERS)}")
        for name in self.temporal_kernel if isinstance(self.temporal_kernel, dict) else ():
            self._require_choice("mixer in temporal_kernel", name, MIXERS)
        for name in self._mixer_pattern():
            self._require_choice("mixer", name, MIXERS)
            if MIXERS[name].temporal_kernel(self) < 1:
                raise ValueError(f"temporal_kernel must be at least 1, not {self.temporal_kernel}")
            MIXERS[name].check_config(self)
        self._check_curves()
        if self.format_version == 1 and (self.gate_and_path or self.ngram_length > 1):
            self.format_version = 2  # which the first release refuses; here, since saving validates too
        if self.sliding_window or self.match_reach:
            self.format_version = 3

    def _check_curves(self) -> None:
        if self.curve_length is not None:
            check_curves(self.vocab_size, self.curve_length, self.num_harmonics, self.num_curves)
        elif self.num_harmonics is not None or self.num_curves is not None:
            raise ValueError("num_harmonics and num_curves need curves: set words_per_curve, or update='time'")
        if self.update != "time":
            if self.num_phases is not None:
                raise ValueError("num_phases needs update='time'")
            return
        if "t_attention" not in self._mixer_pattern():
            raise ValueError(f"update='time' needs a t_attention layer, but mixers is {self.mixers!r}")
        if self.curve_length == 1 or self.num_harmonics == 0:
            raise ValueError("update='time' cannot move along a point: it needs words_per_curve > 1, num_harmonics > 0")
        self._require_positive("num_phases")
        if self.hidden_size % (self.num_phases or 1):
            raise ValueError(f"hidden_size ({self.hidden_size}) must be a multiple of num_phases ({self.num_phases})")


class _UpdateRule(str):
    """The field `update` hides the method `PreTrainedConfig.update`, which other libraries call. So it is both."""

    config: PreTrainedConfig

    def __call__(self, config_dict: dict[str, Any]) -> None:
        PreTrainedConfig.update(self.config, config_dict)

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return str, (str(self),)


def _get_update(config: PreTrainedConfig) -> _UpdateRule:
    rule = _UpdateRule(vars(config)["update"])
    rule.config = config
    return rule


# This is set after the class is built, so that the dataclass takes the plain default.
TAttentionConfig.update = property(_get_update, lambda config, rule: vars(config).update(update=str(rule)))  # type: ignore[assignment]
