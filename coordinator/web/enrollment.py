"""Endpoints for members' workers: join requests and session details."""

import logging
from typing import Annotated

from fastapi import APIRouter, HTTPException, Response
from pydantic import BaseModel, Field

from gradchord.config.errors import NotFoundError
from gradchord.coordinator.members.gateway_config import GatewayConfig
from gradchord.coordinator.members.redis_acl import build_member_url
from gradchord.coordinator.postgres.join_requests import JoinRequestRepository
from gradchord.coordinator.postgres.members import Person
from gradchord.coordinator.web.context import (
    Context,
    ContextDep,
    PrincipalDep,
    Secret,
    build_unauthorized_error,
)
from gradchord.tasks.gateway import MemberSession
from gradchord.tasks.messages import Sha256
from gradchord.tasks.version import PROTOCOL, VERSION

log = logging.getLogger("gradchord")
router = APIRouter(prefix="/api", include_in_schema=False)


class JoinRequest(BaseModel):
    name: Annotated[str, Field(min_length=1, max_length=64)]
    digest: Sha256


@router.get("/welcome")
def get_session(context: ContextDep, principal: PrincipalDep, secret: Secret) -> MemberSession:
    if not (member := principal.member):
        raise build_unauthorized_error()
    gateway_config, [credit] = _load_gateway_config(context), context.members.get_leaderboard(member.handle)
    return MemberSession(
        version=VERSION,
        protocol=PROTOCOL,
        broker_url=build_member_url(
            context.settings.get_broker_url(), member, secret, shared=gateway_config.shared_login
        ),
        quarantine=member.reason if member.status == "quarantined" else None,
        **credit.model_dump(include={"handle", "name", "units", "samples", "compute_seconds"}),
    )


@router.post("/join", status_code=201)
def create_join_request(context: ContextDep, join_request: JoinRequest) -> dict[str, str]:
    if not _load_gateway_config(context).lan:
        raise HTTPException(403, "This cluster requires an invite.")
    return {
        "nonce": JoinRequestRepository(context.database).add_request(
            Person(join_request.name), join_request.digest
        )
    }


@router.get("/join")
def get_approval_status(context: ContextDep, secret: Secret) -> Response:
    if context.members.find_by_secret(secret):
        return Response(status_code=200)
    try:
        if new_request := JoinRequestRepository(context.database).get_approval_code(
            secret, _load_gateway_config(context).fingerprint
        ):
            name, code = new_request
            log.info("%r asks to join. If its screen shows %s, run: gradchord approve %s", name, code, code)
    except NotFoundError:
        raise build_unauthorized_error() from None
    return Response(status_code=202)


def _load_gateway_config(context: Context) -> GatewayConfig:
    if gateway_config := GatewayConfig.load(context.database):
        return gateway_config
    raise NotFoundError("This cluster is not open to members.")
