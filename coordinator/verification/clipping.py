"""Clipping members' updates to the norms of the others, and flagging anomalies.

An anomaly is never penalized, because correct updates can be anomalous too. It triggers a spot check.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import median_low
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize

from gradchord.coordinator.domain.records import CompletedUnit, DispatchedUnit
from gradchord.coordinator.iteration.global_model import GlobalModel
from gradchord.coordinator.verification.rules import REPLAY_COSINE, NormBaseline, UpdateNorms, is_misaligned
from gradchord.models.flat_model import Buffers

SKETCH_SIZE = 8192
HISTORY_LENGTH = 8


class UpdateSummary(NamedTuple):
    norm: float
    buffer_norms: tuple[float, ...]
    sketch: Tensor
    """The update's direction, on a secret sample of the weights."""


@dataclass
class MemberHistory:
    """Within one job."""

    sketches: deque[Tensor] = field(default_factory=lambda: deque(maxlen=HISTORY_LENGTH))
    pass_count: int = 0
    unchecked_count: int = 0
    has_mismatched: bool = False
    is_flagged: bool = False


class SpotCheckCandidate(NamedTuple):
    member: str
    completed: CompletedUnit
    max_prior_cosine: float
    anomaly: str | None


class UpdateClipper:
    def __init__(
        self, model: GlobalModel, is_trusted: Callable[[DispatchedUnit], bool], *, are_gradients: bool
    ) -> None:
        self.histories: Mapping[str, MemberHistory] = defaultdict(MemberHistory)
        self._model = model
        self._is_trusted = is_trusted
        self._are_gradients = are_gradients
        generator = torch.Generator()
        generator.seed()
        parameter_count = len(model.replica.parameters)
        self._sketch_indices = torch.randint(parameter_count, (SKETCH_SIZE,), generator=generator).unique()
        self._summaries: dict[str, UpdateSummary] = {}
        self._recent_norms: deque[UpdateNorms] = deque(maxlen=HISTORY_LENGTH)
        self._recent_means: deque[Tensor] = deque(maxlen=HISTORY_LENGTH)

    def summarize_update(self, unit_id: str, vector: Tensor, buffers: Buffers) -> UpdateSummary:
        pairs = zip(buffers, self._model.replica.buffers, strict=True)
        buffer_norms = tuple(float((new.double() - old).norm()) for new, old in pairs)
        sketch = normalize(vector[self._sketch_indices], dim=0, eps=1e-30)
        self._summaries[unit_id] = UpdateSummary(float(vector.dot(vector)) ** 0.5, buffer_norms, sketch)
        return self._summaries[unit_id]

    def clip_updates(
        self, units: list[CompletedUnit], lr: float
    ) -> tuple[list[CompletedUnit], list[SpotCheckCandidate]]:
        """Return `units` with their weights, and the untrusted ones. Each must have been summarized."""
        summaries, self._summaries = self._summaries, {}
        voters = [None if self._is_trusted(each.unit) else each.unit.member for each in units]
        if not any(voters):
            return units, []
        norms = [self._normalize_norms(each, summaries[each.unit.id], lr) for each in units]
        sketches = torch.stack([summaries[each.unit.id].sketch for each in units])
        alignments = (sketches * normalize(sketches.sum(0) - sketches, dim=1)).sum(1).tolist()
        norms_by_voter = defaultdict(list)
        for voter, update_norms in zip(voters, norms, strict=True):
            norms_by_voter[voter].append(update_norms)
        unit_by_voter = dict(zip(voters, units, strict=True))
        losses = self._get_median_losses(
            [unit_by_voter[None]] if None in voters else [*unit_by_voter.values()]
        )

        clipped, candidates = list(units), []
        for index, member in enumerate(voters):
            if member is None:
                continue
            other_groups = [group for voter, group in norms_by_voter.items() if voter != member]
            baseline = NormBaseline([*other_groups, self._recent_norms], self._are_gradients)
            weight, history = baseline.get_clip_weight(norms[index]), self.histories[member]
            prior_sketches = *history.sketches, *self._recent_means
            max_prior_cosine = max((float(sketches[index].dot(prior)) for prior in prior_sketches), default=0)
            anomalies = {
                f"its norm is {1 / max(weight, 1e-30):.3g} times the bound": weight < 0.5,
                "its norm is far smaller than the others'": baseline.is_too_small(norms[index]),
                "it resembles an earlier update": max_prior_cosine >= REPLAY_COSINE,
                "it points away from the others": is_misaligned(alignments[index], alignments),
            }
            anomaly = next(filter(anomalies.get, anomalies), None)
            history.sketches.append(sketches[index].clone())
            history.unchecked_count += 1
            if anomaly and history.has_mismatched and not history.pass_count:
                weight = 0.0
            result = units[index].result.model_copy(update={"losses": losses})
            clipped[index] = replace(units[index], result=result, weight=weight)
            candidates.append(SpotCheckCandidate(member, units[index], max_prior_cosine, anomaly))

        ranked = sorted((group[0] for group in norms_by_voter.values()), key=lambda each: each.norm)
        if (typical := ranked[len(ranked) // 2 if len(ranked) > 2 else 0]).norm:
            self._recent_norms.append(typical)
        weights = torch.tensor([each.weight * each.result.samples for each in clipped])
        self._recent_means.append(normalize(weights @ sketches, dim=0))  # approximates the published delta
        return clipped, candidates

    def _normalize_norms(self, completed: CompletedUnit, summary: UpdateSummary, lr: float) -> UpdateNorms:
        if self._are_gradients:
            return UpdateNorms(summary.norm, summary.buffer_norms, completed.result.samples)
        return UpdateNorms(summary.norm / (lr or 1), summary.buffer_norms, completed.result.steps)

    def _get_median_losses(self, units: Sequence[CompletedUnit]) -> dict[str, float]:
        """These replace each member's reported losses, so that none can write to the job's metrics."""
        reported = {
            name: [each.result.losses[name] for each in units if name in each.result.losses]
            for name in self._model.loss_names
        }
        return {name: median_low(values) for name, values in reported.items() if values}
