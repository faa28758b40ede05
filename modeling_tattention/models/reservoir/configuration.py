"""The config of the reservoir of attention units."""

from typing import Any, ClassVar

from ..common.configuration import VersionedConfig, checked

POOLINGS = {"last": 1, "mean": 1, "stats": 4}  # and how many numbers each keeps of an output
MAX_SCALES = 12
DEFAULT_EMBEDDING_SIZE = 64


@checked
class ReservoirAttentionConfig(VersionedConfig):
    """Small attention units, wired to the input and to each other's previous outputs at random.

    Args:
        input_size: Channels of a series, or the width of a token's embedding. None: 1, or 64 for tokens.
        vocab_size: None for real-valued series.
        context_length: The steps that a unit attends to, the present one included.
        pooling: What the readout sees: the "last" output, the "mean", or "stats" (mean, maximum, minimum and last).
        output_per_step: Gives logits after every step, from the pooling up to there.
        squash_features: Passes the standardised pooling through tanh, so that no outlier can sway the readout.
        working_memory: "queue" computes the newest row of the memory at each step, and "block" all rows.
        input_fraction: The share of the units' slots that carry input. Every channel gets at least one.
        num_scales: Adds each channel's slope and curvature over 1, 2, 4, ... steps to the input.
        min_leak, max_leak: The share of an output that is new at each step. It falls from unit to unit, evenly in log.
        truncation_length: Gradients stop every so many steps. None: never. The poster uses `context_length`.
        fixed_query_key: Wq and Wk stay at their random start.
        num_attention_only_units, num_memory_only_units: Units without a feed-forward memory, and without attention.
        num_memories: Distinct feed-forward memories, shared in turn by the units that have one. None: one each.
        wiring_seed: Seeds the route. The weights follow torch's global seed.
    """

    model_type = "reservoir_attention"
    newest_format: ClassVar[int] = 1
    family: ClassVar[str] = "reservoir"
    auto_classes: ClassVar[dict[str, str]] = {
        "AutoConfig": "ReservoirAttentionConfig",
        "AutoModel": "ReservoirAttentionModel",
        "AutoModelForSequenceClassification": "ReservoirAttentionClassifier",
        "AutoFeatureExtractor": "ReservoirAttentionFeatureExtractor",
    }
    pipelines: ClassVar[dict[str, tuple[str, str]]] = {
        "sequence-classification": ("SequenceClassificationPipeline", "AutoModelForSequenceClassification")
    }

    format_version: int = 1
    input_size: int | None = None
    vocab_size: int | None = None
    num_units: int = 16
    unit_size: int = 16
    context_length: int = 4
    pooling: str = "mean"
    output_per_step: bool = False
    squash_features: bool = False

    working_memory: str = "queue"
    input_fraction: float | int = 0.5
    num_scales: int = 0
    min_leak: float | int = 0.1
    max_leak: float | int = 1.0
    truncation_length: int | None = None
    fixed_query_key: bool = False
    num_attention_only_units: int = 0
    num_memory_only_units: int = 0
    num_memories: int | None = None
    wiring_seed: int = 0

    classifier_dropout: float | int = 0.0
    use_cache: bool = True
    pad_token_id: int | None = None

    def __post_init__(self, **kwargs: Any) -> None:
        if self.input_size is None:
            self.input_size = 1 if self.vocab_size is None else min(DEFAULT_EMBEDDING_SIZE, self.hidden_size)
        super().__post_init__(**kwargs)

    @property
    def hidden_size(self) -> int:
        return self.num_units * self.unit_size

    @property
    def routed_size(self) -> int:
        """The channels with their slopes and curvatures."""
        return (self.input_size or 1) * (1 + 2 * self.num_scales)

    @property
    def pooled_size(self) -> int:
        return POOLINGS[self.pooling] * self.hidden_size

    def validate_architecture(self) -> None:
        self._require_positive("num_units", "unit_size", "input_size", "vocab_size", "context_length")
        self._require_positive("truncation_length", "num_memories")
        self._require_probability("classifier_dropout")
        self._require_choice("pooling", self.pooling, POOLINGS)
        self._require_choice("working_memory", self.working_memory, ("queue", "block"))
        if not 0 < self.input_fraction <= 1:
            raise ValueError(f"input_fraction must be above 0 and at most 1, not {self.input_fraction}")
        if not 0 < self.min_leak <= self.max_leak <= 1:
            raise ValueError(f"need 0 < min_leak ({self.min_leak}) <= max_leak ({self.max_leak}) <= 1")
        if not 0 <= self.num_scales <= MAX_SCALES:
            raise ValueError(f"num_scales must be from 0 to {MAX_SCALES}, not {self.num_scales}")
        if not 0 <= self.wiring_seed < 2**63:
            raise ValueError(f"wiring_seed must be at least 0 and below 2**63, not {self.wiring_seed}")
        if self.routed_size > self.hidden_size:
            scales = f" with num_scales {self.num_scales}" if self.num_scales else ""
            raise ValueError(
                f"input_size {self.input_size}{scales} needs {self.routed_size} slots, but num_units "
                f"({self.num_units}) × unit_size ({self.unit_size}) is only {self.hidden_size}"
            )
        attention_only, memory_only = self.num_attention_only_units, self.num_memory_only_units
        if min(attention_only, memory_only) < 0 or attention_only + memory_only > self.num_units:
            raise ValueError(
                f"num_attention_only_units ({attention_only}) and num_memory_only_units ({memory_only}) must be "
                f"at least 0, and together at most num_units ({self.num_units})"
            )
        if (self.num_memories or 0) > self.num_units - attention_only:
            raise ValueError(
                f"num_memories ({self.num_memories}) is more than the {self.num_units - attention_only} units with one"
            )
