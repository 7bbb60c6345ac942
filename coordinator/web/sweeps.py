"""/api/sweeps"""

from datetime import datetime
from pathlib import Path
from typing import Any

from fastapi import APIRouter
from pydantic import BaseModel

from gradchord.config.sweep import SweepSpec, parse_sweep
from gradchord.coordinator.postgres.queries import Page
from gradchord.coordinator.postgres.sweeps import Sweep, SweepStatus
from gradchord.coordinator.sweeps.submission import submit_sweep
from gradchord.coordinator.web.context import (
    OWNER_ONLY,
    ContextDep,
    Document,
    Id,
    Limit,
    Offset,
    PrincipalDep,
    describe_request_body,
)

SWEEP_SCHEMA = {
    "type": "object",
    "description": "The same document as a sweep file.",
    "properties": {key: {} for key in SweepSpec.model_fields},
    "additionalProperties": False,
    "examples": [{"job": "smoke", "grid": {"hyperparameters.lr": [0.001, 0.01]}}],
}

router = APIRouter(prefix="/api/sweeps", tags=["sweeps"])


class SweepView(BaseModel):
    id: str
    name: str
    status: SweepStatus
    goal: list[str] | None
    """`min` or `max`, and a metric."""
    count: int
    created_at: datetime


class RankedTrial(BaseModel):
    job_id: str
    number: int
    status: str
    values: dict[str, Any]
    score: float | None


class SweepRanking(SweepView):
    trials: list[RankedTrial]
    """Ordered from best to worst."""


@router.post("", status_code=201, dependencies=OWNER_ONLY, openapi_extra=describe_request_body(SWEEP_SCHEMA))
def create_sweep(context: ContextDep, document: Document) -> SweepView:
    return _build_sweep_view(
        submit_sweep(context.sweeps, parse_sweep(document, Path.cwd()), Path.cwd(), None)
    )


@router.get("")
def list_sweeps(
    context: ContextDep, _: PrincipalDep, offset: Offset = 0, limit: Limit = 50
) -> Page[SweepView]:
    page = context.sweeps.list_sweeps(offset, limit)
    return Page(items=list(map(_build_sweep_view, page.items)), next=page.next)


@router.get("/{id}")
def get_sweep(context: ContextDep, principal: PrincipalDep, id: Id) -> SweepRanking:
    sweep = context.sweeps.get(id)
    trials = [
        RankedTrial(
            job_id=job.id,
            number=job.trial.number,
            status=job.outcome,
            values=principal.redact_trial_values(job.trial),
            score=sweep.get_score(job),
        )
        for job in context.sweeps.rank_trials(sweep)
        if job.trial
    ]
    return SweepRanking(**vars(_build_sweep_view(sweep)), trials=trials)


@router.delete("/{id}", status_code=202, dependencies=OWNER_ONLY)
def cancel_sweep(context: ContextDep, id: Id) -> SweepView:
    context.sweeps.request_status(context.sweeps.get(id), "CANCELLED")
    return _build_sweep_view(context.sweeps.get(id))


def _build_sweep_view(sweep: Sweep) -> SweepView:
    return SweepView(name=sweep.spec.name, count=sweep.spec.trial_count, **vars(sweep))
