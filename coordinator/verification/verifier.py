"""One job's update policy: clip members' updates, choose which to recompute, and record the findings."""

import logging
import math
import random
from collections import deque
from collections.abc import Mapping
from concurrent.futures import Future, wait
from dataclasses import replace
from typing import NamedTuple, override

from torch import Tensor

from gradchord.config.errors import GradchordError
from gradchord.coordinator.domain.records import CompletedUnit, DispatchedUnit, Job
from gradchord.coordinator.iteration.commit import TrainingState
from gradchord.coordinator.postgres.members import Finding, FindingKind, MemberRepository
from gradchord.coordinator.verification.clipping import SpotCheckCandidate, UpdateClipper
from gradchord.coordinator.verification.member_policy import MemberPolicy
from gradchord.coordinator.verification.recomputation import SpotCheckRequest
from gradchord.coordinator.verification.spot_check import SpotCheckExecutor
from gradchord.coordinator.workers.registry import WorkerRegistry
from gradchord.models.flat_model import Buffers
from gradchord.tasks.messages import WorkUnit

MAX_UNCHECKED_UNITS = 32
MAX_CHECKS_PER_ITERATION = 3
SUSPICIOUS_PRIORITY = 4
FINAL_CHECK_TIMEOUT_SECONDS = 5

log = logging.getLogger("gradchord")


class PendingCheck(NamedTuple):
    finding: Finding
    is_exact: bool
    """Whether the unit was independent of any state in its worker."""
    mismatch: Future[str | None]


class UpdateVerifier(MemberPolicy):
    def __init__(
        self,
        job: Job,
        state: TrainingState,
        registry: WorkerRegistry,
        members: MemberRepository,
        executor: SpotCheckExecutor,
    ) -> None:
        super().__init__(registry)
        self._job_id = job.id
        self._check_rate = job.spec.aggregation.spot_checks
        self._update_log = state.update_log
        self._replica = state.model.replica
        self._members = members
        self._executor = executor
        self._clipper = UpdateClipper(
            state.model, self.is_trusted, are_gradients=job.spec.mode.exchanges_gradients
        )
        self._histories = self._clipper.histories
        self._random = random.SystemRandom()
        self._findings: list[Finding] = []
        self._checks: deque[PendingCheck] = deque()
        self._reproduction: tuple[int, Future[str | None]] | None = None
        """A failed unit that the coordinator is running itself, with the iteration that it starts from."""
        self._has_logged_error = False

    @override
    def apply_findings(self, *, is_final: bool = False) -> None:
        timeout = FINAL_CHECK_TIMEOUT_SECONDS if is_final else 0
        while self._checks and wait([self._checks[0].mismatch], timeout).done:
            self._finish_check(self._checks.popleft())
        if self._findings:
            self._save_findings()
        if self._reproduction and self._reproduction[1].done() and not is_final:
            (iteration, outcome), self._reproduction = self._reproduction, None
            if (
                iteration == self._replica.iteration
                and not outcome.exception()
                and (error := outcome.result())
            ):
                raise GradchordError(
                    f"a unit failed on a member's worker, and on the coordinator too: {error}"
                )

    @override
    def requires_stateless(self, unit: DispatchedUnit) -> bool:
        """A stateless unit makes its spot check exact."""
        if not (unit.member and self._check_rate) or self.is_trusted(unit):
            return False
        history = self._histories[unit.member]
        return (
            history.has_mismatched or not history.sketches or (history.is_flagged and not history.pass_count)
        )

    @override
    def review_repeated_failure(self, unit: DispatchedUnit, message: WorkUnit) -> None:
        """One member cannot fail a job, so the coordinator tries to reproduce the failure."""
        if not (self.is_trusted(unit) or self._reproduction):
            outcome = self._executor.submit_reproduction(message, self._replica.create_snapshot())
            self._reproduction = self._replica.iteration, outcome

    @override
    def inspect_update(self, completed: CompletedUnit, vector: Tensor, buffers: Buffers) -> str | None:
        summary = self._clipper.summarize_update(completed.unit.id, vector, buffers)
        return None if math.isfinite(summary.norm) else "its norm overflows float32"

    @override
    def record_rejection(self, unit: DispatchedUnit, reason: str) -> None:
        if unit.member and not self.is_trusted(unit):
            self._findings.append(self._create_finding(unit.member, "rejected", reason))

    @override
    def weight_updates(
        self, completed: list[CompletedUnit], messages: Mapping[str, WorkUnit], lr: float
    ) -> list[CompletedUnit]:
        clipped, candidates = self._clipper.clip_updates(completed, lr)
        for candidate in candidates:
            history = self._histories[candidate.member]
            if candidate.anomaly and not history.is_flagged:  # once until it passes a check
                self._findings.append(self._create_finding(candidate.member, "outlier", candidate.anomaly))
                history.is_flagged = True
        if self._check_rate and not (self._checks or self._executor.is_busy):
            self._start_checks(candidates, messages)
        return clipped

    def _start_checks(self, candidates: list[SpotCheckCandidate], messages: Mapping[str, WorkUnit]) -> None:
        one_per_member = {each.member: each for each in self._random.sample(candidates, len(candidates))}
        due = [(priority, each) for each in one_per_member.values() if (priority := self._get_priority(each))]
        snapshot = self._replica.create_snapshot() if due else b""
        due.sort(key=lambda pair: -pair[0])
        for rank, (priority, (member, completed, max_prior_cosine, _)) in enumerate(
            due[:MAX_CHECKS_PER_ITERATION]
        ):
            if rank and priority < SUSPICIOUS_PRIORITY:
                break
            unit, update = messages[completed.unit.id], self._update_log.presign_update(completed)
            uses_state = unit.optimizer != "reset" or self._replica.codecs[unit.codec].needs_feedback
            request = SpotCheckRequest(unit, completed.result, update, snapshot, max_prior_cosine)
            finding = self._create_finding(member, "passed")
            self._checks.append(
                PendingCheck(finding, unit.stateless or not uses_state, self._executor.submit(request))
            )
            self._histories[member].unchecked_count = 0

    def _get_priority(self, candidate: SpotCheckCandidate) -> int:
        """0 if no check is due. The more checks a member passes, the less often an anomaly triggers one."""
        history, has_strikes = (
            self._histories[candidate.member],
            bool(self._registry.members[candidate.member].strikes),
        )
        check_interval = min(4**history.pass_count, MAX_UNCHECKED_UNITS)
        is_anomalous = bool(candidate.anomaly) and history.unchecked_count >= check_interval
        is_sampled = self._random.random() < self._check_rate
        base_priority = is_sampled if history.pass_count else 2 + history.has_mismatched
        return SUSPICIOUS_PRIORITY * (2 * has_strikes + is_anomalous) + base_priority

    def _finish_check(self, check: PendingCheck) -> None:
        history = self._histories[check.finding.member]
        if error := check.mismatch.exception():
            if not self._has_logged_error:
                log.warning("A spot check could not run: %s", error)
            self._has_logged_error = True
        elif mismatch := check.mismatch.result():
            history.has_mismatched, history.pass_count = True, 0
            # Unless the check was exact, state in the worker may be the cause.
            kind: FindingKind = "mismatch" if check.is_exact else "doubted"
            self._findings.append(replace(check.finding, kind=kind, reason=mismatch))
        else:
            history.pass_count, history.is_flagged = history.pass_count + 1, False
            self._findings.append(check.finding)

    def _save_findings(self) -> None:
        changed_members, self._findings = self._members.record_findings(self._findings), []
        for member in changed_members:
            if member.status == "quarantined" and self._registry.is_active(member.handle):
                log.warning(
                    "%s is quarantined: %s. `gradchord pardon %s` ends the quarantine.",
                    member.name,
                    member.reason,
                    member.handle,
                )
            self._registry.update_members([member])

    def _create_finding(self, member: str, kind: FindingKind, reason: str = "") -> Finding:
        return Finding(member, self._job_id, self._replica.iteration + 1, kind, reason)
