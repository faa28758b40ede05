"""The settings of Wiener attention, which the language model's and the translation model's configs share."""

import math

from ..common.configuration import VersionedConfig


class WienerScoresConfig(VersionedConfig):
    """The defaults are the form that learns best and runs on stock SDPA.

    Args:
        wiener_metric: "squared", which runs on SDPA, or "plain", which runs in tiles of queries.
        wiener_filter_scale: 1 is a circular filter; 2 pads with zeros to 2 · head width − 1 taps.
        wiener_eps: The whitening factor. None: the head width, which is a normalised key's mean power.
        wiener_normalize: Whether queries and keys are RMS-normalised first.
        wiener_scale: What the metric is multiplied by. None: 6.25 · head width, or half of that for the plain metric.
        wiener_learn_scale: Whether each head learns its scale, from that start.
        wiener_penalty: The weights W over a filter's lags: "uniform", "cosine", "gaussian" or "learned". The last two
            need a filter for each pair of tokens, which is far slower.
        wiener_cosine_series: The c_r of the cosine penalty W²(τ) = Σ_r c_r cos(2πrτ / taps). None: [1, 0.5].
        wiener_penalty_std: The width of the Gaussian penalty, with the lags scaled to [-1, 1].
    """

    wiener_metric: str = "squared"
    wiener_filter_scale: float | int = 1
    wiener_eps: float | int | None = None
    wiener_normalize: bool = True
    wiener_scale: float | int | None = None
    wiener_learn_scale: bool = True
    wiener_penalty: str = "uniform"
    wiener_cosine_series: list[float | int] | None = None
    wiener_penalty_std: float | int = 0.3

    def _check_wiener_scores(self) -> None:
        self._require_choice("wiener_metric", self.wiener_metric, ("squared", "plain"))
        self._require_choice("wiener_penalty", self.wiener_penalty, ("uniform", "cosine", "gaussian", "learned"))
        self._require_positive("wiener_eps", "wiener_scale", "wiener_penalty_std")
        if not 1 <= self.wiener_filter_scale < math.inf:
            raise ValueError(f"wiener_filter_scale must be at least 1, not {self.wiener_filter_scale}")
        if (series := self.wiener_cosine_series) is not None:
            if self.wiener_penalty != "cosine":
                raise ValueError(f"wiener_cosine_series is set, but wiener_penalty is {self.wiener_penalty!r}")
            squares = [sum(c * math.cos(r * step * math.pi / 360) for r, c in enumerate(series)) for step in range(361)]
            if not (series and 0 < series[0] < math.inf and all(square >= -1e-9 for square in squares)):
                raise ValueError(f"wiener_cosine_series {series} is a squared weight, so it must not go below zero")
