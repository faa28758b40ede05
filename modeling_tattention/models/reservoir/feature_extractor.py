"""From users' series to the reservoir's input."""

from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import Any, Self

import numpy as np
from transformers import BatchFeature, SequenceFeatureExtractor

from tattention_runtime.arrays import as_steps, channel_names_of, has_levels, unnested, without_padding

from ..common.configuration import without_numpy
from ..common.source import SavesOwnSource, entry_module, save_source

FORMAT_VERSION = 1
_FLOAT32_MAX = float(np.finfo(np.float32).max)


class ReservoirAttentionFeatureExtractor(SavesOwnSource, SequenceFeatureExtractor):
    """Standardises each channel by the training data's `mean` and `std`, pads, and masks the padding.

    A series is [time, channels], or [time] for one channel. A missing value stays NaN, for the model to fill.
    A data frame must have the `channel_names` as columns, in any order. A nested one is a batch. If the model learned
    from a long table, `schema` names its time column, by which a frame is brought to the model's sampling rate.
    """

    model_input_names = ["input_values", "attention_mask"]  # noqa: RUF012  (as transformers declares it)

    def __init__(
        self,
        mean: Sequence[float] = (0.0,),
        std: Sequence[float] = (1.0,),
        channel_names: Sequence[str] | None = None,
        format_version: int = FORMAT_VERSION,
        schema: dict[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        if format_version > FORMAT_VERSION:
            raise ValueError(
                f"this feature extractor has format version {format_version}, but this release of tattention reads "
                f"versions up to {FORMAT_VERSION}: upgrade tattention"
            )
        if len(mean) != len(std) or not all(deviation > 0 for deviation in std):
            raise ValueError(f"std must hold a positive number for each of the {len(mean)} channels, not {std}")
        super().__init__(
            **{"sampling_rate": 1, "padding_value": 0.0, **without_numpy(kwargs), "feature_size": len(mean)}
        )
        self.mean, self.std = [float(value) for value in mean], [float(value) for value in std]
        self.channel_names = None if channel_names is None else [str(name) for name in channel_names]
        self.format_version, self.schema = int(format_version), schema

    def save_pretrained(self, save_directory: str | PathLike, push_to_hub: bool = False, **kwargs: Any) -> Any:
        """Also saves the source, as the model does."""
        if not Path(save_directory).is_file():
            save_source("reservoir", save_directory)
        self.auto_map = {"AutoFeatureExtractor": f"{entry_module('reservoir')}.ReservoirAttentionFeatureExtractor"}
        return super().save_pretrained(save_directory, push_to_hub, **kwargs)

    @classmethod
    def from_series(cls, series: Sequence[Any], channel_names: Sequence[str] | None = None) -> Self:
        """Takes its statistics from the training series, leaving out missing values."""
        if not len(series):
            raise ValueError("there are no series to take statistics from")
        series = [series] if hasattr(series := unnested(series), "columns") else list(series)
        names = channel_names_of(series[0]) if channel_names is None else [str(name) for name in channel_names]
        channels = as_steps(series[0], "series 0").shape[1]
        steps = np.concatenate([as_steps(one, f"series {index}", channels, names) for index, one in enumerate(series)])
        is_missing = np.isnan(steps)
        count, steps[is_missing] = np.maximum(1, len(steps) - is_missing.sum(0)), 0
        steps -= (mean := steps.sum(0) / count)
        steps[is_missing] = 0
        std = np.sqrt(np.square(steps, out=steps).sum(0) / count)
        return cls(mean.tolist(), np.where(std > 1e-12 * abs(mean), std, 1.0).tolist(), names)

    def __call__(
        self, series: Any, padding: bool = True, return_tensors: str | None = None, is_chunk: bool = False
    ) -> BatchFeature:
        """One series or a batch of them → `input_values` [batch, time, channels] and `attention_mask`.

        Steps at the end with every channel missing are padding, unless the series `is_chunk` of a stream.
        """
        batch = [self.standardize(one, index, is_chunk) for index, one in enumerate(self.as_batch(series))]
        if not padding:
            masks = [np.ones(len(values), np.int64) for values in batch]
            return BatchFeature({"input_values": batch, "attention_mask": masks}, tensor_type=return_tensors)
        return BatchFeature(pad_sequences(batch, "input_values"), tensor_type=return_tensors)

    def as_batch(self, series: Any) -> Sequence[Any]:
        """An array of two axes is always one series. So is a list of steps, each a number or a list of channels."""
        if not hasattr(series, "__len__") or isinstance(series, str) or not len(series):
            raise ValueError(f"expected a series or a batch of them, not {series!r:.40}")
        if hasattr(series := unnested(series), "ndim") and getattr(series, "dtype", None) != np.dtype(object):
            if has_levels(series) and series.index.droplevel(-1).nunique() > 1:  # the level may be an id, or a date
                raise ValueError(
                    "data with a MultiIndex may be one series or several: give several as a list, and one after "
                    "reset_index(drop=True)"
                )
            return series if series.ndim > 2 else [series]
        depth = np.ndim(np.asarray(next(iter(series)), dtype=object))
        are_univariate = depth == 1 and self.feature_size == 1 and any(np.size(one) != 1 for one in series)
        return list(series) if depth > 1 or are_univariate else [series]

    def standardize(self, series: Any, index: int = 0, is_chunk: bool = False) -> np.ndarray:
        values = as_steps(series, f"series {index}", self.feature_size, self.channel_names, self.schema)
        values = values if is_chunk else without_padding(values, f"series {index}")
        return ((values - self.mean) / self.std).clip(-_FLOAT32_MAX, _FLOAT32_MAX).astype(np.float32)


def pad_sequences(sequences: Sequence[np.ndarray], name: str, value: int = 0) -> dict[str, np.ndarray]:
    """Pads on the right, and adds the `attention_mask`."""
    lengths = np.array([len(sequence) for sequence in sequences])
    mask = np.arange(lengths.max()) < lengths[:, None]
    padded = np.full((*mask.shape, *sequences[0].shape[1:]), value, sequences[0].dtype)
    padded[mask] = np.concatenate(sequences)
    return {name: padded, "attention_mask": mask.astype(np.int64)}
