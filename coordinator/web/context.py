"""Dependencies of the endpoints: repositories, the worker registry and the authenticated principal."""

import secrets
import time
from typing import Annotated, Any

from fastapi import Depends, HTTPException, Path, Query, Request
from fastapi.requests import HTTPConnection
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer

from gradchord.config.invite import hash_secret
from gradchord.config.loading import parse_document
from gradchord.config.settings import Settings
from gradchord.coordinator.postgres.database import Database
from gradchord.coordinator.postgres.job_queue import JobQueue
from gradchord.coordinator.postgres.log_store import LogStore
from gradchord.coordinator.postgres.members import Credit, MemberRepository
from gradchord.coordinator.postgres.queries import JobQueries
from gradchord.coordinator.postgres.sweeps import SweepRepository
from gradchord.coordinator.web.authorization import ANY_MEMBER, Principal
from gradchord.coordinator.workers.registry import WorkerRegistry

ID_PATTERN = r"^[0-9A-Za-z_.-]{1,40}$"
LEADERBOARD_CACHE_SECONDS = 2
LEADERBOARD_TIME_FRACTION = 0.01
"""The maximum fraction of time spent computing the leaderboard, which sums all of the members' units."""


class Context:
    def __init__(
        self, database: Database, registry: WorkerRegistry, settings: Settings, flower_url: str | None
    ) -> None:
        self.database = database
        self.registry = registry
        self.settings = settings
        self.flower_url = flower_url
        self.job_queue = JobQueue(database)
        self.queries = JobQueries(database)
        self.log_store = LogStore(database)
        self.members = MemberRepository(database)
        self.sweeps = SweepRepository(database)
        self._api_token_hash = hash_secret(settings.get_api_token())
        self._metrics_token_hash = hash_secret(settings.get_metrics_token())
        self._leaderboard: list[Credit] = []
        self._leaderboard_expires_at = 0.0

    def authenticate_secret(self, secret: str) -> Principal | None:
        if secrets.compare_digest(hash_secret(secret), self._api_token_hash):
            return Principal(None, self.registry)
        return Principal(member, self.registry) if (member := self.members.find_by_secret(secret)) else None

    def is_metrics_token(self, secret: str) -> bool:
        return secrets.compare_digest(hash_secret(secret), self._metrics_token_hash)

    def get_leaderboard(self) -> list[Credit]:
        if (started_at := time.monotonic()) > self._leaderboard_expires_at:
            self._leaderboard = self.members.get_leaderboard()
            cache_seconds = max(
                LEADERBOARD_CACHE_SECONDS, (time.monotonic() - started_at) / LEADERBOARD_TIME_FRACTION
            )
            self._leaderboard_expires_at = started_at + cache_seconds
        return self._leaderboard


async def _get_context(connection: HTTPConnection) -> Context:
    context: Context = connection.app.state.context
    return context


async def _get_bearer_secret(
    bearer: Annotated[HTTPAuthorizationCredentials | None, Depends(HTTPBearer(auto_error=False))],
) -> str:
    if bearer is None:
        raise build_unauthorized_error()
    return bearer.credentials


def build_unauthorized_error() -> HTTPException:
    detail = "Send `Authorization: Bearer TOKEN`, with the output of `gradchord token` or an invite's secret."
    return HTTPException(401, detail, {"WWW-Authenticate": "Bearer"})


ContextDep = Annotated[Context, Depends(_get_context)]
Secret = Annotated[str, Depends(_get_bearer_secret)]


def _get_principal(context: ContextDep, secret: Secret) -> Principal:
    if principal := context.authenticate_secret(secret):
        return principal
    if context.is_metrics_token(secret):
        raise HTTPException(403, "The metrics token may only read /metrics and /api/cluster/resources.")
    raise build_unauthorized_error()


def _get_metrics_principal(context: ContextDep, secret: Secret) -> Principal:
    if context.is_metrics_token(secret):
        return Principal(ANY_MEMBER, context.registry)
    return _get_principal(context, secret)


PrincipalDep = Annotated[Principal, Depends(_get_principal)]
"""The owner or a member."""
MetricsPrincipalDep = Annotated[Principal, Depends(_get_metrics_principal)]
"""The owner, a member, or a client with the metrics token."""


async def require_owner(principal: PrincipalDep) -> None:
    if principal.member:
        raise HTTPException(403, "Members may only read.")


async def _parse_body(request: Request) -> dict[str, Any]:
    """Parse the body like a job file, with the same limits and error messages."""
    return parse_document(await request.body(), "the body", is_json=True)


Document = Annotated[dict[str, Any], Depends(_parse_body)]
Id = Annotated[str, Path(pattern=ID_PATTERN)]
Offset = Annotated[int, Query(ge=0, lt=2**31, description="The previous page's `next`.")]
Limit = Annotated[int, Query(ge=1, le=200)]
OWNER_ONLY = [Depends(require_owner)]


def describe_request_body(schema: dict[str, Any]) -> dict[str, Any]:
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}
