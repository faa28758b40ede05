"""The config of the reservoir of attention units."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar, Self

import numpy as np

from ..common.configuration import VersionedConfig, checked, without_numpy
from .sizes import DEFAULT_EMBEDDING_SIZE, MANY_EXAMPLES, MAX_SCALES, grouped_sizes, ungrouped_sizes

POOLINGS = {"last": 1, "mean": 1, "stats": 4, "shares": 4}  # and the numbers kept of an output, or of a threshold
VARIATIONS = ("none", "turned", "mirrored-x", "mirrored-y", "mirrored-z", "mirrored")
MAX_REACH = 1 << 16  # steps that a gap or a delay may span
TYPICAL_LENGTH = 100  # that a preset assumes if it is told none


@checked
class ReservoirAttentionConfig(VersionedConfig):
    """Small attention units, wired to the input and to each other's previous outputs at random.

    `from_preset` gives the command's models and the poster's. With U units of size D, O outputs and "mean" or "last"
    pooling, a model has 11D²U + UDO + 8DU + O weights.

    Args:
        format_version: Is saved as 2 with groups, shares or ReLU, as 3 with a `target_mean`, and as 4 with `axes` or
            for a detector. A release refuses a format that it does not know.
        num_units, unit_size: How many units there are, and the width of each.
        input_size: Channels of a series, or the width of a token's embedding. None: 1, or 64 for tokens.
        vocab_size: None for real-valued series.
        context_length: The steps that a unit attends to, the present one included.
        pooling: What the readout sees: the "last" output, the "mean", "stats" (mean, maximum, minimum and last), or
            "shares" of the steps at which an output lies above each of its `num_thresholds` thresholds.
        output_per_step: Gives logits after every step, from the pooling up to there. Not for the command.
        squash_features: Passes the standardised pooling through tanh, so that no outlier can sway the readout.
        working_memory: "queue" computes the newest row of the memory at each step, and "block" all rows, far more
            slowly.
        input_fraction: The share of the units' slots that carry input. Every channel gets at least one.
        num_scales: Adds each channel's slope and curvature over 1, 2, 4, ... steps to the input.
        min_leak, max_leak: The share of an output that is new at each step. It falls along a group, evenly in log.
        truncation_length: Gradients stop every so many steps. None: never. The poster uses `context_length`.
        fixed_query_key: Wq and Wk stay at their random start.
        num_attention_only_units, num_memory_only_units: Units without a feed-forward memory, and without attention.
        num_memories: Distinct feed-forward memories, shared in turn by the units that have one. None: one each.
        wiring_seed: Seeds the route. The weights follow torch's global seed.
        group_size: Units are wired only within groups of so many. None: all are one group, which hears every scale.
        max_gap: The steps that a unit attends to lie a gap apart. It grows from group to group up to this, in log.
        updates_per_gap: A group is updated only about so many times in its gap, and holds its outputs between.
        max_delay: A group's inputs are delayed by up to so many of its gaps.
        value_fraction: The share of the groups that hear the channels' values, and not their slopes and curvatures.
        num_thresholds: For each output, with the pooling "shares".
        hidden_act: The feed-forward memory's activation, "gelu" or "relu".
        weight_gain: Scales the random start of the queries, the keys, the memory's output and the biases.
        series_length: The median length of the training series, for the windows of a stream.
        window_length, window_stride: The windows of recordings that the model was trained on, if it was.
        target_mean, target_std: For regression, the readout is multiplied by the second and added to the first, in
            float64, and the loss is in units of the second. Training sets them for targets that float32 would blur.
        axes: For each motion sensor, the numbers of its three channels, from 0. The units also hear the length of its
            vector. If it can hold out subjects or recordings, training finds them; [] says that there are none.
        channel_mean, channel_std: The feature extractor's, from which a model with `axes` restores its vectors.
        variation: How the axes are varied in training: "none", "turned", "mirrored", or "mirrored-x", "-y" or "-z".
            None: training takes the best on held-out data, and records it here.
        novelty_classes: The outputs of the readout behind the novelty score. None: the model gives no such score.
        false_alarm_rate: The share of held-out data whose novelty was above 1. If it is set, the command answers
            `unknown` there.
        normal_labels: Makes the model an anomaly detector, and lists the labels of its training data, if it had any.
        classifier_dropout: Dropout before the readout.
    """

    model_type = "reservoir_attention"
    newest_format: ClassVar[int] = 4
    family: ClassVar[str] = "reservoir"
    keys_to_ignore_at_inference: ClassVar[list[str]] = ["cache", "summary", "novelty"]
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

    group_size: int | None = None
    max_gap: int = 1
    updates_per_gap: int | None = None
    max_delay: int = 0
    value_fraction: float | int = 0.25
    num_thresholds: int = 2
    hidden_act: str = "gelu"
    weight_gain: float | int = 1.0
    series_length: int | None = None
    window_length: int | None = None
    window_stride: int | None = None
    target_mean: list[float] | None = None
    target_std: list[float] | None = None

    axes: list[list[int]] | None = None
    channel_mean: list[float] | None = None
    channel_std: list[float] | None = None
    variation: str | None = None
    novelty_classes: int | None = None
    false_alarm_rate: float | None = None
    normal_labels: list[str] | None = None

    classifier_dropout: float | int = 0.0
    use_cache: bool = True
    pad_token_id: int | None = None
    bos_token_id: int | None = None
    eos_token_id: int | None = None

    def __post_init__(self, **kwargs: Any) -> None:
        if self.input_size is None:
            self.input_size = 1 if self.vocab_size is None else min(DEFAULT_EMBEDDING_SIZE, self.hidden_size)
        super().__post_init__(**kwargs)
        self.format_version = self._oldest_format()

    @classmethod
    def from_preset(cls, name: str, series: Sequence[Any] = (), lean: bool = False, **fields: Any) -> Self:
        """Returns a preset's config, sized to the data as the command sizes it, with `fields` in place of its own.

        Args:
            name: "quick" for `fit_readout`, "gradient" for Trainer, "poster", or "ungrouped".
            series: The training series, each [time, channels]. Without them, give `input_size` and `series_length`.
            lean: Gives the readout as few features as thousands of series would get, for one that is fitted often.
        """
        preset, fields, lengths = super().from_preset(name), without_numpy(fields), [len(one) for one in series]
        if lengths:
            channels = {} if fields.get("vocab_size") else {"input_size": np.size(series[0]) // lengths[0]}
            fields = channels | {"series_length": round(np.median(lengths))} | fields
        typical = fields.get("series_length") or TYPICAL_LENGTH
        if preset.group_size and fields.get("group_size", 1) is not None:  # the slowest group must suit long series too
            are_many = lean or len(lengths) > MANY_EXAMPLES
            sizes = grouped_sizes(preset, fields, np.quantile(lengths or [typical], 0.9), are_many)
        else:
            sizes = ungrouped_sizes(preset, fields, typical)
        return super().from_preset(name, **sizes | fields)

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | {"format_version": self._oldest_format()}  # training may have set `target_mean`

    def _oldest_format(self) -> int:
        """Returns the oldest format that holds this model. A release before it would compute something else."""
        if self.axes or self.normal_labels is not None:
            return 4
        is_second = self.group_size or self.pooling == "shares" or self.hidden_act != "gelu"
        return 3 if self.target_mean else 2 if is_second else 1

    @property
    def hidden_size(self) -> int:
        return self.num_units * self.unit_size

    @property
    def num_signals(self) -> int:
        """The number of channels, with the length of each motion sensor's vector."""
        return (self.input_size or 1) + len(self.axes or ())

    @property
    def routed_size(self) -> int:
        """The number of signals, with their slopes and curvatures."""
        return self.num_signals * (1 + 2 * self.num_scales)

    @property
    def pooled_size(self) -> int:
        return POOLINGS[self.pooling] * self.hidden_size * (self.num_thresholds if self.pooling == "shares" else 1)

    @property
    def clocks(self) -> list[tuple[int, int]]:
        """For each group, its gap and its stride: the steps from one update to the next, which divide the gap."""
        groups, longest = self.num_units // (self.group_size or self.num_units), self.max_gap
        updates = self.updates_per_gap
        gaps = [round(longest ** (group / max(1, groups - 1))) for group in range(groups)]
        strides = [max(1, gap // (updates or gap)) for gap in gaps]
        return [(gap - gap % stride, stride) for gap, stride in zip(gaps, strides, strict=True)]

    @property
    def gaps(self) -> tuple[int, ...]:
        return tuple(gap for gap, _ in self.clocks)

    @property
    def sees_values(self) -> list[bool]:
        """Whether each group hears the channels' values. Those that do are evenly spaced, to cover all gaps."""
        share = self.value_fraction if self.num_scales else 1
        return [math.ceil(share * (group + 1)) > math.ceil(share * group) for group in range(len(self.gaps))]

    def validate_architecture(self) -> None:
        self._require_positive("num_units", "unit_size", "input_size", "vocab_size", "context_length")
        self._require_positive("truncation_length", "num_memories", "group_size", "max_gap", "num_thresholds")
        self._require_positive("updates_per_gap", "weight_gain", "series_length", "window_length", "window_stride")
        self._require_choice("hidden_act", self.hidden_act, ("gelu", "relu"))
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
        self._require_positive("novelty_classes")
        self._require_choice("variation", self.variation or "none", VARIATIONS)
        self._validate_groups()
        self._validate_axes()
        if (slots := self.num_signals if self.group_size else self.routed_size) > self.hidden_size:
            scales = f" with num_scales {self.num_scales}" if slots != self.num_signals else ""
            raise ValueError(
                f"input_size {self.input_size}{scales} needs {slots} slots, but num_units "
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

    def _validate_axes(self) -> None:
        used, channels = [channel for sensor in self.axes or () for channel in sensor], range(self.input_size or 1)
        if any(len(sensor) != 3 for sensor in self.axes or ()) or len(set(used) & set(channels)) < len(used):
            raise ValueError(f"axes must list three channels of 0 to {channels[-1]} for each sensor, not {self.axes}")
        if used and not len(self.channel_mean or ()) == len(self.channel_std or ()) == len(channels):
            raise ValueError("axes need channel_mean and channel_std: the feature extractor's mean and std")
        if not used and self.variation not in (None, "none"):
            raise ValueError(f"the variation {self.variation!r} needs axes, such as [[0, 1, 2]]")

    def _validate_groups(self) -> None:
        if self.num_units % (self.group_size or 1):
            raise ValueError(f"num_units ({self.num_units}) must be a multiple of group_size ({self.group_size})")
        if not 0 <= self.value_fraction <= 1:
            raise ValueError(f"value_fraction must be from 0 to 1, not {self.value_fraction}")
        if self.max_delay < 0 or self.max_gap * max(1, self.max_delay) > MAX_REACH:
            raise ValueError(f"max_delay must be at least 0, and with max_gap span at most {MAX_REACH} steps")
        if (self.max_gap > 1 or self.max_delay) and not self.group_size:
            raise ValueError("max_gap and max_delay belong to groups: give a group_size")
        if self.max_gap > 1 and self.working_memory == "block":
            raise ValueError("the rows of a block are consecutive steps, so max_gap must be 1")
