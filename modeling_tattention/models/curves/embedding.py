"""Time-aware embeddings: a word is a phase on a closed curve that it shares with other words."""

import json
import operator
from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
import torch.nn.functional as F
from safetensors import safe_open
from safetensors.torch import save
from torch import Tensor, nn
from transformers import initialization as init
from transformers.utils.generic import maybe_autocast

from ..common.configuration import without_numpy
from .fourier import curve_points, even_phases, fitting_matrix, harmonics, opened
from .grouping import closed_tours, similar_groups

WORDS_PER_CURVE = 8
CURVES_FILE, CURVES_FORMAT = "curves.safetensors", 1
SIZE_NAMES = ("num_embeddings", "embedding_dim", "words_per_curve", "num_harmonics", "num_curves")
CURVES_PER_CHUNK = 1024


class TimeAwareEmbedding(nn.Module):
    """E(word) = f_n(t) = a_0 + Σ_{k ≤ num_harmonics} a_k cos kt + b_k sin kt, for the word's curve n and phase t.

    A curve's words are evenly spaced on [0, 2π). `weight` holds the curves as knots, their values at as many even
    phases as they have coefficients. With all harmonics the knots are the words, so `weight` is the ordinary embedding
    matrix, and learns and ties like one. With fewer, it has 2 · num_harmonics + 1 rows for each curve.

    A new module deals the ids out in order; `from_vectors` groups them by meaning. A curve with only one or two words
    gets a sine that vanishes at those words, so that they too can move.

    In a model, `resize_token_embeddings` puts new words on new curves. By default they all start at the mean, and a
    curve through equal words is a point, so under the time update each gets a curve to itself; `mean_resizing=False`
    lets them share. PEFT's prompt tuning, and TRL with a tied head, read `weight` and so need all harmonics.
    """

    slots: Tensor  # [words]: curve · words_per_curve + position on it
    # [curves, words_per_curve]: the positions that exist. By its shape, a checkpoint refuses another words_per_curve.
    positions: Tensor

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        words_per_curve: int = WORDS_PER_CURVE,
        num_harmonics: int | None = None,
        num_curves: int | None = None,
    ) -> None:
        super().__init__()
        sizes = without_numpy((num_embeddings, embedding_dim, words_per_curve, num_harmonics, num_curves))
        num_embeddings, embedding_dim, words_per_curve, num_harmonics, num_curves = sizes
        check_curves(num_embeddings, words_per_curve, num_harmonics, num_curves)
        self.num_embeddings, self.embedding_dim = num_embeddings, embedding_dim
        self.words_per_curve, self.num_harmonics = words_per_curve, num_harmonics
        self.num_curves = num_curves or -(-num_embeddings // words_per_curve)
        self.num_knots = words_per_curve if num_harmonics is None else min(words_per_curve, 2 * num_harmonics + 1)
        self.is_exact = self.num_knots == words_per_curve
        rows = num_embeddings if self.is_exact else self.num_curves * self.num_knots
        self.weight = nn.Parameter(torch.empty(rows, embedding_dim))
        self.register_buffer("slots", torch.empty(num_embeddings, dtype=torch.long))
        self.register_buffer("positions", torch.empty(self.num_curves, words_per_curve, dtype=torch.bool))
        self.reset_parameters()

    def reset_parameters(self, std: float = 1.0) -> None:
        init.normal_(self.weight, std=std)
        # Full curves first; the last ones are short where the words run out.
        spare = (
            self.num_embeddings
            - self.num_curves
            - torch.arange(self.num_curves, device="cpu") * (self.words_per_curve - 1)
        )
        sizes = 1 + spare.clamp(0, self.words_per_curve - 1)
        init.copy_(self.positions, _positions(sizes, self.words_per_curve))
        init.copy_(self.slots, _filled_slots(sizes, self.words_per_curve))

    @classmethod
    @torch.no_grad()
    def from_vectors(
        cls,
        matrix: Any,
        words_per_curve: int = WORDS_PER_CURVE,
        num_harmonics: int | None = None,
        groups: Sequence[Sequence[int]] = (),
    ) -> Self:
        """Fits curves to the rows of `matrix`: exactly, or by least squares if there are too few harmonics.

        Each of `groups` lists ids that get a curve to themselves. All other words are grouped by similarity.
        """
        if hasattr(matrix, "shape") and not isinstance(matrix, Tensor):  # torch takes no data frame or reversed array
            matrix = np.ascontiguousarray(matrix)
        given = matrix.detach() if isinstance(matrix, Tensor) else torch.tensor(matrix)
        words_per_curve, num_harmonics = without_numpy((words_per_curve, num_harmonics))
        if given.ndim != 2 or not given.numel() or given.is_complex():
            raise ValueError(f"matrix must be real and [words, width], with both at least 1, not {list(given.shape)}")
        vectors = given.cpu() if given.is_floating_point() else given.cpu().float()
        if not (is_finite := vectors.isfinite().all(1)).all():
            raise ValueError(f"row {int((~is_finite).nonzero()[0])} of the matrix holds a value that is not finite")
        check_curves(len(vectors), words_per_curve, num_harmonics, None)
        own, others = _checked_groups(groups, len(vectors), words_per_curve)
        tours = closed_tours(vectors, own + similar_groups(vectors, others, words_per_curve))
        return cls._through(vectors, tours, words_per_curve, num_harmonics).to(given.device)

    @classmethod
    def _through(cls, vectors: Tensor, tours: list[list[int]], width: int, num_harmonics: int | None) -> Self:
        sizes, slots = torch.tensor([len(tour) for tour in tours]), torch.empty(len(vectors), dtype=torch.long)
        slots[[word for tour in tours for word in tour]] = _filled_slots(sizes, width)
        exact = cls._holding(vectors, slots, sizes, width, num_harmonics=None)
        if num_harmonics is None or (count := 2 * num_harmonics + 1) >= width:
            return cls._holding(vectors.clone(), slots, sizes, width, num_harmonics)
        at_knots = harmonics(even_phases(torch.arange(count), count, exact._dtype), count)
        chunks = torch.arange(len(sizes)).split(CURVES_PER_CHUNK)
        knots = torch.cat([(at_knots @ exact._coefficients(curves)[:, :count]).to(vectors.dtype) for curves in chunks])
        return cls._holding(knots.flatten(0, 1), slots, sizes, width, num_harmonics)

    @classmethod
    def _holding(cls, weight: Tensor, slots: Tensor, sizes: Tensor, width: int, num_harmonics: int | None) -> Self:
        with torch.device("meta"):
            module = cls(len(slots), weight.shape[1], width, num_harmonics, len(sizes))
        state = {"weight": weight.contiguous(), "slots": slots, "positions": _positions(sizes, width)}
        module.load_state_dict(state, assign=True)
        return module

    def forward(self, input_ids: Tensor, phases: Tensor | float | None = None, per_channel: bool = False) -> Tensor:
        """The words' vectors, [..., embedding_dim]; or the points of their curves at `phases`, in radians.

        `phases` broadcasts with `input_ids`. With `per_channel` it has one more axis, as a model's phases do.
        """
        if phases is None and self.is_exact:
            return F.embedding(input_ids, self.weight)
        angles = self.phase_of(input_ids) if phases is None else phases
        angles = torch.as_tensor(angles, dtype=self._dtype, device=self.weight.device)
        if per_channel and (phases is None or not angles.ndim or self.embedding_dim % angles.shape[-1]):
            raise ValueError(f"per_channel needs phases whose last axis divides embedding_dim ({self.embedding_dim})")
        points = curve_points(self._coefficients_of(input_ids), angles if per_channel else angles[..., None])
        return points.to(self.weight.dtype)

    def phase_of(self, input_ids: Tensor) -> Tensor:
        """Where each word stands on its curve, in [0, 2π)."""
        slots = self._slots_of(input_ids)
        return even_phases(slots % self.words_per_curve, self.sizes[slots // self.words_per_curve], self._dtype)

    def words_on_curve(self, word_id: int) -> Tensor:
        """The ids on this word's curve, in order of phase."""
        curve = (
            self._slots_of(torch.as_tensor(without_numpy(word_id), device=self.slots.device)) // self.words_per_curve
        )
        ids = (self.slots // self.words_per_curve == curve).nonzero()[:, 0]
        return ids[self.slots[ids].argsort()]

    @torch.no_grad()
    def nearest(self, points: Tensor, count: int = 5) -> tuple[Tensor, Tensor]:
        """The cosines and ids, [..., count], of the words nearest to `points` [..., embedding_dim]."""
        points, words = (F.normalize(rows.to(self._dtype), dim=-1) for rows in (points, self._table()))
        cosines, ids = (points @ words.T).topk(min(count, self.num_embeddings))
        return cosines, ids

    def save(self, folder: str | PathLike) -> None:
        Path(folder).mkdir(parents=True, exist_ok=True)
        settings = {"format_version": CURVES_FORMAT, **{name: getattr(self, name) for name in SIZE_NAMES}}
        draft = Path(folder, f".{CURVES_FILE}")  # written here, since safetensors' own files only their owner can read
        draft.write_bytes(save(self.state_dict(), metadata={"curves": json.dumps(settings)}))
        draft.replace(Path(folder, CURVES_FILE))

    @classmethod
    def load(cls, folder: str | PathLike) -> Self:
        """Opens what `save` or `tattention curves fit` wrote."""
        with safe_open(Path(folder, CURVES_FILE), "pt") as file:
            settings = json.loads((file.metadata() or {}).get("curves", "{}"))
            if (version := settings.get("format_version")) != CURVES_FORMAT:
                raise ValueError(
                    f"{Path(folder, CURVES_FILE)} has format version {version}, but this release of tattention reads "
                    f"curves of version {CURVES_FORMAT}: upgrade tattention"
                )
            # Copies, so that the file may be replaced while the module lives.
            weight, slots, positions = (file.get_tensor(name).clone() for name in ("weight", "slots", "positions"))
        return cls._holding(weight, slots, positions.sum(1), settings["words_per_curve"], settings["num_harmonics"])

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={getattr(self, name)}" for name in SIZE_NAMES)

    @property
    def sizes(self) -> Tensor:
        return self.positions.sum(1)

    @property
    def _dtype(self) -> torch.dtype:
        """Phases are too rough in 16 bits."""
        return torch.promote_types(self.weight.dtype, torch.float32)

    def _slots_of(self, input_ids: Tensor) -> Tensor:
        """Unlike indexing, this refuses a negative id."""
        return self.slots.index_select(0, input_ids.flatten()).view(input_ids.shape)

    def _coefficients_of(self, input_ids: Tensor) -> Tensor:
        """[...] → [..., coefficients, embedding_dim]."""
        curves = self._slots_of(input_ids) // self.words_per_curve
        if torch.compiler.is_exporting() or curves.numel() <= self.num_curves:
            return self._coefficients(curves)
        every_curve = self._coefficients(torch.arange(self.num_curves, device=curves.device))
        return F.embedding(curves, every_curve.flatten(1)).unflatten(-1, every_curve.shape[1:])

    def _coefficients(self, curves: Tensor) -> Tensor:
        count = self.num_knots
        rows, sizes = curves[..., None] * count + torch.arange(count, device=curves.device), curves.new_full((), count)
        if self.is_exact:
            ids = torch.arange(self.num_embeddings, device=curves.device)
            rows, sizes = ids.new_zeros(self.num_curves * count).scatter(0, self.slots, ids)[rows], self.sizes[curves]
        with maybe_autocast(curves.device.type, enabled=False):
            fitted = fitting_matrix(sizes, count, count, self._dtype) @ F.embedding(rows, self.weight).to(self._dtype)
        return opened(fitted, sizes) if self.is_exact and count > 1 else fitted

    def _table(self, dtype: torch.dtype | None = None) -> Tensor:
        return self.weight if self.is_exact else self._at_words(self.weight.to(dtype or self.weight.dtype))

    def _at_words(self, at_knots: Tensor) -> Tensor:
        """[knots, n] → [words, n], for anything that is linear in the knots. Only without all harmonics."""
        count, sizes = self.num_knots, self.sizes.to(at_knots.device)
        phases = even_phases(torch.arange(self.words_per_curve, device=sizes.device), sizes[:, None], self._dtype)
        with maybe_autocast(sizes.device.type, enabled=False):
            mixing = harmonics(phases, count) @ fitting_matrix(sizes.new_full((), count), count, count, self._dtype)
        at_slots = mixing.to(at_knots.dtype) @ at_knots.unflatten(0, (-1, count))
        return at_slots.flatten(0, 1).index_select(0, self.slots.to(sizes.device))


def check_curves(num_words: int, words_per_curve: int, num_harmonics: int | None, num_curves: int | None) -> None:
    if words_per_curve < 1:
        raise ValueError(f"words_per_curve must be positive, not {words_per_curve}")
    if num_harmonics is not None and num_harmonics < 0:
        raise ValueError(f"num_harmonics must be at least 0, or None for all, not {num_harmonics}")
    if num_curves is not None and not num_curves <= num_words <= num_curves * words_per_curve:
        raise ValueError(
            f"{num_words} words do not fit num_curves ({num_curves}) curves of 1 to words_per_curve "
            f"({words_per_curve}) words"
        )


def _positions(sizes: Tensor, width: int) -> Tensor:
    return torch.arange(width, device=sizes.device) < sizes[:, None]


def _filled_slots(sizes: Tensor, width: int) -> Tensor:
    return _positions(sizes, width).flatten().nonzero()[:, 0]


def _checked_groups(groups: Sequence[Sequence[int]], num_words: int, width: int) -> tuple[list[list[int]], Tensor]:
    """The groups as lists, and the ids that are in none."""
    lists = [[operator.index(word) for word in group] for group in groups]
    owners: dict[int, int] = {}
    for index, group in enumerate(lists):
        if not 1 <= len(group) <= width:
            raise ValueError(f"group {index} has {len(group)} words, but a curve holds 1 to words_per_curve ({width})")
        for word in group:
            if not 0 <= word < num_words:
                raise ValueError(f"group {index} has id {word}, but the matrix has {num_words} rows")
            if word in owners:
                raise ValueError(f"id {word} is in group {owners[word]} and again in group {index}")
            owners[word] = index
    return lists, torch.tensor([word for word in range(num_words) if word not in owners], dtype=torch.long)
