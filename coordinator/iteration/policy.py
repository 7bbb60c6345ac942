"""The decisions that depend on how far a worker is trusted."""

import math
from collections.abc import Mapping, Sequence

from torch import Tensor

from gradchord.coordinator.domain.planning import Plan
from gradchord.coordinator.domain.records import CompletedUnit, DispatchedUnit
from gradchord.models.data.order import count_samples
from gradchord.models.flat_model import Buffers
from gradchord.tasks.messages import OptimizerStateUrls, UpdateResult, WorkUnit


class UpdatePolicy:
    """Trusts every worker. `verification` overrides the hooks, which are in the order of an iteration."""

    def apply_findings(self, *, is_final: bool = False) -> None:
        """Act on the checks that have finished in the background. May fail the job."""

    def is_trusted(self, unit: DispatchedUnit) -> bool:
        return True

    def requires_stateless(self, unit: DispatchedUnit) -> bool:
        """Whether the update must not depend on the worker's earlier units."""
        return False

    def get_url_lifetime(self, unit: DispatchedUnit, plan: Plan) -> float:
        """In seconds, for the unit's upload URL."""
        return math.inf

    def can_start_deadline(
        self, completed: Sequence[DispatchedUnit], pending: Sequence[DispatchedUnit]
    ) -> bool:
        """Whether the `completed` units may make the `pending` ones late."""
        return bool(completed)

    def get_unit_timeout(self, unit: DispatchedUnit, expected_seconds: float, *, has_results: bool) -> float:
        """The seconds after which the unit is abandoned, whatever its worker reports."""
        return math.inf

    def accepts_results(self, unit: DispatchedUnit) -> bool:
        return True

    def review_repeated_failure(self, unit: DispatchedUnit, message: WorkUnit) -> None:
        """Called when a worker keeps failing, but its failures do not suffice to fail the job."""

    def validate_result(self, completed: CompletedUnit, message: WorkUnit, expected_size: int) -> str | None:
        """Return the reason why the result is inconsistent with its unit, or None."""
        result: UpdateResult = completed.result
        if (result.codec, result.update.size) != (message.codec, expected_size):
            return (
                f"update is {result.update.size} bytes in codec {result.codec}; "
                f"expected {expected_size} in codec {message.codec}"
            )
        if result.optimizer and not isinstance(message.optimizer, OptimizerStateUrls):
            return "optimizer state was uploaded but not requested"
        if not result.steps <= result.samples <= (unit_size := count_samples(message.spans)):
            return f"result claims {result.samples} samples in {result.steps} steps; the unit has {unit_size}"
        return None

    def inspect_update(self, completed: CompletedUnit, vector: Tensor, buffers: Buffers) -> str | None:
        """See one decoded update. Return the reason to reject it, or None."""
        return None

    def record_rejection(self, unit: DispatchedUnit, reason: str) -> None:
        """Called for an update that no correct worker sends."""

    def weight_updates(
        self, completed: list[CompletedUnit], messages: Mapping[str, WorkUnit], lr: float
    ) -> list[CompletedUnit]:
        """Return the same units, each with its clipping weight. Called before the model is updated."""
        return completed
