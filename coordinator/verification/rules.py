"""The tests for an update that is too large, anomalous or fabricated. Pure functions of plain values."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from statistics import median, median_low

from gradchord.models.data.order import count_samples, get_batch_sizes
from gradchord.tasks.messages import UpdateResult, WorkUnit

MAX_NORM_RATIO = 2
MAX_BUFFER_NORM_RATIO = 10
BUFFER_TOLERANCE = 1e-4
MIN_NORM_RATIO = 1 / 20
REPLAY_COSINE = 0.95
"""At this cosine, two updates are the same except for rounding."""


def validate_batch_counts(result: UpdateResult, unit: WorkUnit) -> str | None:
    """Return the reason why no prefix of the unit's batches gives the claimed counts, or None."""
    boundaries = list(accumulate(get_batch_sizes(count_samples(unit.spans), unit.batch_size)))
    if result.samples not in (boundaries if unit.seconds else boundaries[-1:]):
        return f"result claims {result.samples} samples, which is not a batch boundary of the unit"
    expected_steps = math.ceil((boundaries.index(result.samples) + 1) / result.devices)
    if result.steps != expected_steps:
        return f"result claims {result.steps} steps; expected {expected_steps} for {result.samples} samples"
    return None


@dataclass(frozen=True)
class UpdateNorms:
    norm: float
    """Of a gradient; or of a weight change, divided by the learning rate."""
    buffer_norms: tuple[float, ...]
    """Of the change in the float buffers, and in the integer ones."""
    work_count: int
    """The samples behind a gradient, or the steps behind a weight change."""


@dataclass(frozen=True)
class NormBaseline:
    """Other updates, in groups with one vote each, so that a member gains no votes by adding workers."""

    groups: Sequence[Sequence[UpdateNorms]]
    are_gradients: bool

    def get_clip_weight(self, update: UpdateNorms) -> float:
        """The factor that brings `update` within the bounds."""
        bounds = [(update.norm, MAX_NORM_RATIO * self._predict_norm(update, max) or math.inf)]
        for index, actual in enumerate(
            update.buffer_norms
        ):  # a buffer that others do not change must not move
            expected = self._take_vote(partial(_predict_buffer_norm, update, index), ignore_zero=False)
            bound = math.inf if expected is None else MAX_BUFFER_NORM_RATIO * expected + BUFFER_TOLERANCE
            bounds.append((actual, bound))
        return min([bound / actual for actual, bound in bounds if bound < actual], default=1.0)

    def is_too_small(self, update: UpdateNorms) -> bool:
        return update.norm <= MIN_NORM_RATIO * self._predict_norm(update, min)

    def _predict_norm(self, update: UpdateNorms, extremum: Callable[[float, float], float]) -> float:
        """A norm scales with the work somewhere between that of identical steps and of independent ones."""

        def predict_from(other: UpdateNorms) -> float:
            ratio = update.work_count / other.work_count
            return other.norm * (
                extremum(1, ratio**-0.5) if self.are_gradients else extremum(ratio, ratio**0.5)
            )

        return self._take_vote(predict_from, ignore_zero=True) or 0.0

    def _take_vote(self, predict: Callable[[UpdateNorms], float], *, ignore_zero: bool) -> float | None:
        votes = [median(map(predict, group)) for group in self.groups if group]
        votes = list(filter(None, votes)) if ignore_zero else votes
        return median_low(votes) if votes else None


def _predict_buffer_norm(update: UpdateNorms, index: int, other: UpdateNorms) -> float:
    return other.buffer_norms[index] * max(1, update.work_count / other.work_count)


def is_misaligned(alignment: float, alignments: Sequence[float]) -> bool:
    """Whether an update points elsewhere while the others agree on a direction."""
    typical = median(alignments)
    return len(alignments) > 2 and typical > 0.05 and alignment < typical / 3


@dataclass(frozen=True)
class RecomputationComparison:
    """An update against recomputations of its unit, which differ in precision and in their seeds."""

    cosines: list[float]
    norm_ratios: list[float]
    """The update's norm divided by each recomputation's."""
    buffer_errors: list[float]
    """The distance to each recomputation's buffers, divided by how far those moved."""
    reference_cosines: list[float]
    """Between the recomputations: how well correct devices agree on this unit."""

    @property
    def is_conclusive(self) -> bool:
        """Whether one more recomputation could not change the result."""
        return min(self.reference_cosines, default=0) > 0.7 or not 1 / 100 < self.norm_ratios[0] < 100

    def find_mismatch(self, max_prior_cosine: float) -> str | None:
        """`max_prior_cosine` is the update's highest cosine with an earlier update."""
        best_cosine, ratios = max(self.cosines), self.norm_ratios
        if max_prior_cosine >= REPLAY_COSINE and max_prior_cosine > best_cosine + 0.15:
            return "it repeats an earlier update"
        spread = (max(ratios) / min(ratios)) ** 2 if min(ratios) else 1.0
        if not min(ratios) * spread > 1 / 3 or max(ratios) / spread > 3:
            return f"its norm is {ratios[0]:.3g} times that of its recomputation"
        if min(self.buffer_errors) > 3:
            return "its buffers are far from those of its recomputation"
        min_cosine = min(self.reference_cosines) / 2 - 0.03 if self.reference_cosines else 0.8
        if best_cosine < min_cosine:
            return (
                f"its cosine with its recomputation is {best_cosine:.2f}, "
                f"where correct results reach {min(self.reference_cosines, default=1):.2f}"
            )
        return None
