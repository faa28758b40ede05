"""Finds the axes of motion sensors, and varies series as another person would give them, or as nobody would."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from scipy.spatial.transform import Rotation

from modeling_tattention.models.reservoir.series import hold_missing

TURN, SCALE = 0.25, 0.2  # the spread of the angle about each axis, in radians; the largest log of the factor
# For each variation, the chance that it mirrors x, y and z. A sensor on the other wrist mirrors one axis.
MIRRORS = {"turned": (0, 0, 0), "mirrored-x": (0.35, 0, 0), "mirrored-y": (0, 0.35, 0), "mirrored-z": (0, 0, 0.35)}
MIRRORS |= {"mirrored": (0.2, 0.2, 0.2)}
STRENGTHS, SPEEDS, SHIFT = (0.9, 1.5), (0.6, 1.0), 1.2  # of distortions: logs of factors, and standard deviations
MOST_UNNAMED_SENSORS = 4
_SENSOR = re.compile("acc|gyr|mag")
_AXIAL = re.compile(r"gyr|rot|ang|mag|omega|(deg|rad|°)\W*s|dps|^[gmw]_?[xyz]$")
_UNNAMED = re.compile(r"((dim|ch|chan|channel|var)[_ ]?)?\d+")


def find_axes(names: Sequence[str] | None, channels: int) -> list[list[int]]:
    """Returns the channels that may be the three axes of a sensor. Held-out data then tells whether to vary them.

    Their names differ only in x, y and z; or they are a sensor's, with three numbers or with the body's axes AP, ML and
    V. Unnamed channels are taken in threes.
    """
    if _are_unnamed(names):
        sensors = channels // 3 if channels % 3 == 0 and channels <= 3 * MOST_UNNAMED_SENSORS else 0
        return np.arange(3 * sensors).reshape(-1, 3).tolist()
    stems: defaultdict[tuple[str, str], dict[str, int]] = defaultdict(dict)
    for channel, name in enumerate(map(str.casefold, names or ())):
        for letter in re.finditer(r"[v-z]|ap|ml|\d+" if _SENSOR.search(name) else "[w-z]", name):
            stems[name[: letter.start()], name[letter.end() :]][letter[0]] = channel
    found: list[list[int]] = []
    for spelling in ("xyz", "012", "123", ("ap", "ml", "v")):  # with a w too, they are a quaternion
        for axes in ([own[axis] for axis in spelling] for own in stems.values() if own.keys() == set(spelling)):
            found += [] if set(axes) & set(np.ravel(found)) else [axes]
    return sorted(found)


def _are_unnamed(names: Sequence[str] | None) -> bool:
    return all(_UNNAMED.fullmatch(name.casefold()) for name in names or ())


def is_varied(variation: str | None) -> bool:
    return variation in MIRRORS


def described(variation: str) -> str:
    """Returns what a variation does to a series, in words."""
    mirror = "mirrored" + (f" in {variation[-1]}" if "-" in variation else " in any axis")
    return {"none": "none", "turned": "turned and scaled"}.get(variation, f"turned, scaled and {mirror}")


@dataclass(frozen=True)
class Variations:
    """Makes varied copies of standardised series [time, channels], for a model with this `config`."""

    config: Any
    names: Sequence[str] | None  # of the channels

    def varied(self, inputs: Sequence[np.ndarray], random: np.random.Generator) -> Sequence[np.ndarray]:
        """Returns each series as the config's `variation` changes it. All sensors of a series turn together."""
        if not is_varied(self.config.variation):
            return inputs
        turns = Rotation.from_rotvec(TURN * random.standard_normal((len(inputs), 3))).as_matrix()
        signs = np.where(random.random((len(inputs), 1, 3)) < MIRRORS[self.config.variation], -1, 1)
        scales = np.exp(random.uniform(-SCALE, SCALE, (len(inputs), 1, 1)))
        return self._mapped(inputs, turns * signs * scales)

    def distorted(self, inputs: Sequence[np.ndarray], random: np.random.Generator) -> list[np.ndarray]:
        """Returns each series far stronger or weaker, far faster or slower, or in another posture or at another level.

        They stand in for the unknown, of which there are no examples.
        """
        kinds, signs = random.integers(3, size=len(inputs)), random.choice((-1, 1), len(inputs))
        turns, results = Rotation.from_quat(random.standard_normal((len(inputs), 4))).as_matrix(), []
        turns[kinds != 2] = np.eye(3)
        for series, kind, sign in zip(self._mapped(self.varied(inputs, random), turns), kinds, signs, strict=True):
            if kind == 0:
                mean = series.mean(0)
                series = mean + (series - mean) * np.exp(sign * random.uniform(*STRENGTHS))
            elif kind == 1:
                series = _at_speed(series, np.exp(sign * random.uniform(*SPEEDS)))
            elif not self.config.axes:
                series = series + SHIFT * random.standard_normal(series.shape[1])
            results.append(series.astype(np.float32))
        return results

    def _mapped(self, inputs: Sequence[np.ndarray], matrices: np.ndarray) -> list[np.ndarray]:
        """Applies a matrix to each series' vectors, in their own units. A mirror also reverses a gyroscope's."""
        results = [_filled(series) for series in inputs]
        for sensor, axes in enumerate(self.config.axes or ()):
            mean, std = np.array(self.config.channel_mean)[axes], np.array(self.config.channel_std)[axes]
            own = matrices * np.sign(np.linalg.det(matrices))[:, None, None] if self._is_axial(sensor) else matrices
            # In standardised units, the map is affine.
            weights = (own * std / std[:, None]).mT.astype(np.float32)
            shifts = ((own @ mean - mean) / std).astype(np.float32)
            for series, weight, shift in zip(results, weights, shifts, strict=True):
                series[:, axes] = series.take(axes, axis=1) @ weight + shift
        return results

    def _is_axial(self, sensor: int) -> bool:
        """Unnamed sensors are taken to be an accelerometer and a gyroscope in turn."""
        if self.names is None or _are_unnamed(self.names[:1]):
            return sensor % 2 == 1
        return bool(_AXIAL.search(self.names[self.config.axes[sensor][0]].casefold()))


def _filled(series: np.ndarray) -> np.ndarray:
    """Returns a copy with its gaps filled as the model fills them. A turn would spread them to the other axes."""
    series = np.array(series, np.float32)
    if not np.isnan(series).any():
        return series
    values = torch.from_numpy(series)[None]
    return hold_missing(values, torch.zeros_like(values[:, :1]))[0].numpy()


def _at_speed(series: np.ndarray, speed: float) -> np.ndarray:
    """Returns as many steps as there were. A series that runs out goes back the way it came."""
    last = len(series) - 1
    times = last - abs(np.arange(len(series)) * speed % max(1, 2 * last) - last)
    before, share = times.astype(int), times[:, None] % 1
    return (1 - share) * series[before] + share * series[np.minimum(before + 1, last)]
