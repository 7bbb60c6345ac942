"""The limits on members' units that need no look at their updates."""

import math
from collections.abc import Sequence
from typing import override

from gradchord.coordinator.domain.planning import Plan
from gradchord.coordinator.domain.records import CompletedUnit, DispatchedUnit
from gradchord.coordinator.iteration.policy import UpdatePolicy
from gradchord.coordinator.verification.rules import validate_batch_counts
from gradchord.coordinator.workers.registry import WorkerRegistry
from gradchord.tasks.messages import WorkUnit

MIN_URL_LIFETIME_SECONDS = 900
TIMEOUT_FACTOR = 3
TIMEOUT_MARGIN_SECONDS = 5.0
FIRST_RESULT_MARGIN_SECONDS = 60.0


class MemberPolicy(UpdatePolicy):
    def __init__(self, registry: WorkerRegistry) -> None:
        self._registry = registry

    @override
    def is_trusted(self, unit: DispatchedUnit) -> bool:
        return not self._registry.is_untrusted(unit.member)

    @override
    def get_url_lifetime(self, unit: DispatchedUnit, plan: Plan) -> float:
        """A member must not be able to collect URLs that still work."""
        return (
            MIN_URL_LIFETIME_SECONDS + 4 * len(plan.units) * plan.expected_seconds
            if unit.member
            else math.inf
        )

    @override
    def can_start_deadline(
        self, completed: Sequence[DispatchedUnit], pending: Sequence[DispatchedUnit]
    ) -> bool:
        """A minority of members cannot make all others late by responding immediately."""
        responders = {unit.member for unit in completed}
        return None in responders or len(responders) > len(responders | {unit.member for unit in pending}) / 2

    @override
    def get_unit_timeout(self, unit: DispatchedUnit, expected_seconds: float, *, has_results: bool) -> float:
        """A member that reports being busy cannot delay an iteration indefinitely."""
        margin = TIMEOUT_MARGIN_SECONDS if has_results else FIRST_RESULT_MARGIN_SECONDS
        return math.inf if self.is_trusted(unit) else margin + TIMEOUT_FACTOR * expected_seconds

    @override
    def accepts_results(self, unit: DispatchedUnit) -> bool:
        return self._registry.is_active(unit.member)

    @override
    def validate_result(self, completed: CompletedUnit, message: WorkUnit, expected_size: int) -> str | None:
        reason = super().validate_result(completed, message, expected_size)
        if reason or self.is_trusted(completed.unit):
            return reason
        return validate_batch_counts(completed.result, message)
