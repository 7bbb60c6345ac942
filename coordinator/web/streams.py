"""WebSocket streams. Clients at the same cursor share one database read per tick."""

import asyncio
import json
import time
from collections.abc import Awaitable, Callable, Hashable
from contextlib import suppress
from functools import partial
from typing import Annotated, Any, NamedTuple

from fastapi import APIRouter, Query, WebSocket, WebSocketDisconnect, WebSocketException
from fastapi.concurrency import run_in_threadpool

from gradchord.config.errors import NotFoundError, ServiceUnavailableError
from gradchord.coordinator.domain.records import FINAL_STATUSES
from gradchord.coordinator.postgres.queries import MAX_ROWS
from gradchord.coordinator.web.authorization import Principal
from gradchord.coordinator.web.cluster import get_resources, list_worker_views
from gradchord.coordinator.web.context import Context, ContextDep, Id
from gradchord.coordinator.web.jobs import MAX_STEP

TICK_SECONDS = 1.0
RESOURCE_TICKS = 2
REAUTHENTICATION_TICKS = 10
POLICY_VIOLATION = 1008
MAX_OVERVIEW_JOBS = 30
SUBPROTOCOL = "gradchord"
TOKEN_SUBPROTOCOL_PREFIX = "bearer."

router = APIRouter()


class Cursor(NamedTuple):
    """The last item of each kind that a client has received."""

    step: int = 0
    evaluated_step: int = 0
    line_id: int = 0
    status_event_id: int = 0


class EventBatch(NamedTuple):
    messages: list[str]
    cursor: Cursor
    has_more: bool
    has_ended: bool


class TickCache:
    def __init__(self) -> None:
        self._tick = 0
        self._futures: dict[Hashable, asyncio.Future[Any]] = {}

    async def get_or_load(self, key: Hashable, load: Callable[[], Any]) -> Any:
        """Call `load` at most once per tick for each key."""
        if self._tick != (tick := _get_current_tick()):
            self._tick, self._futures = tick, {}
        if key not in self._futures:
            self._futures[key] = asyncio.ensure_future(run_in_threadpool(load))
        return await asyncio.shield(self._futures[key])


@router.websocket("/api/jobs/{id}/stream")
async def stream_job(
    socket: WebSocket,
    context: ContextDep,
    id: Id,
    after: Annotated[str, Query(pattern=r"^(now|\d{1,9}\.\d{1,9}\.\d{1,18}\.\d{1,18})$")] = "0.0.0.0",
) -> None:
    principal, tick_cache = await _authenticate_socket(socket, context), socket.app.state.tick_cache
    try:
        await run_in_threadpool(context.queries.get_job, id)
    except NotFoundError as error:
        raise WebSocketException(POLICY_VIOLATION, str(error)) from None
    cursor = Cursor(
        *(
            await run_in_threadpool(context.queries.get_latest_ids, id)
            if after == "now"
            else map(int, after.split("."))
        )
    )

    async def send_events(tick_count: int) -> bool:
        nonlocal cursor
        while True:
            batch = await tick_cache.get_or_load(
                (id, cursor, principal), partial(_read_events, context, principal, id, cursor)
            )
            for message in batch.messages:
                await socket.send_text(message)
            if batch.cursor == cursor and batch.has_ended:
                return False
            cursor = batch.cursor
            if not batch.has_more:
                break
        if not batch.has_ended and not (_get_current_tick() % RESOURCE_TICKS and tick_count):
            await socket.send_text(
                await tick_cache.get_or_load(
                    (id, principal), lambda: _build_resource_message(context, principal, id)
                )
            )
        return True

    await _send_periodically(socket, context, send_events)


@router.websocket("/api/cluster/stream")
async def stream_cluster(socket: WebSocket, context: ContextDep) -> None:
    principal = await _authenticate_socket(socket, context)

    async def send_overview(tick_count: int) -> bool:
        if not (_get_current_tick() % RESOURCE_TICKS and tick_count):
            await socket.send_text(
                await socket.app.state.tick_cache.get_or_load(
                    principal, lambda: _build_overview_message(context, principal)
                )
            )
        return True

    await _send_periodically(socket, context, send_overview)


def _get_token(socket: WebSocket) -> str:
    """A browser cannot set a WebSocket's Authorization header, so it offers the token as a subprotocol."""
    subprotocols: list[str] = socket.scope["subprotocols"]
    for subprotocol in subprotocols:
        if subprotocol.startswith(TOKEN_SUBPROTOCOL_PREFIX):
            return subprotocol.removeprefix(TOKEN_SUBPROTOCOL_PREFIX)
    return socket.query_params.get("token") or socket.headers.get("authorization", "").rpartition(" ")[2]


async def _authenticate_socket(socket: WebSocket, context: Context) -> Principal:
    if principal := await run_in_threadpool(context.authenticate_secret, _get_token(socket)):
        return principal.stream_principal
    raise WebSocketException(POLICY_VIOLATION, "The token is missing or wrong.")


async def _send_periodically(
    socket: WebSocket, context: Context, send: Callable[[int], Awaitable[bool]]
) -> None:
    """Call `send` once per tick, until it returns False or the client disconnects or is revoked."""

    async def wait_for_disconnect() -> None:
        while (await socket.receive())["type"] != "websocket.disconnect":
            pass

    await socket.accept(SUBPROTOCOL if SUBPROTOCOL in socket.scope["subprotocols"] else None)
    disconnected, tick_count = asyncio.ensure_future(wait_for_disconnect()), 0
    try:
        with suppress(WebSocketDisconnect, RuntimeError):  # RuntimeError: disconnected during a send
            while not disconnected.done():
                with suppress(ServiceUnavailableError):
                    if not await send(tick_count):
                        return await socket.close()
                    if (tick_count := tick_count + 1) % REAUTHENTICATION_TICKS == 0:
                        await _authenticate_socket(socket, context)
                await asyncio.wait(
                    [disconnected], timeout=TICK_SECONDS * 1.01 - time.monotonic() % TICK_SECONDS
                )
    finally:
        disconnected.cancel()


def _get_current_tick() -> int:
    return int(time.monotonic() // TICK_SECONDS)


def _read_events(context: Context, principal: Principal, job_id: str, cursor: Cursor) -> EventBatch:
    """Status events are read first and sent last, so that COMPLETED follows the last metric."""
    queries, messages = context.queries, []

    def add_message(event_type: str, event: dict[str, Any], **cursor_fields: int) -> None:
        nonlocal cursor
        cursor = cursor._replace(**cursor_fields)
        messages.append(json.dumps({"type": event_type, **event, "cursor": ".".join(map(str, cursor))}))

    has_ended = queries.get_job(job_id).status in FINAL_STATUSES
    status_events = queries.list_status_events(job_id, cursor.status_event_id)
    # An evaluation may finish after its iteration was sent, in which case the iteration is sent again.
    evaluations, last_sent_step = queries.list_evaluations(job_id, cursor.evaluated_step), cursor.step
    for point in (point for point in evaluations if point.step <= last_sent_step):
        add_message("metric", point.model_dump(), evaluated_step=point.step)
    page, evaluated_steps = (
        queries.list_metrics(job_id, last_sent_step + 1, MAX_STEP),
        {point.step for point in evaluations},
    )
    for point in page.items:
        add_message(
            "metric",
            point.model_dump(),
            step=point.step,
            evaluated_step=point.step if point.step in evaluated_steps else cursor.evaluated_step,
        )
    lines = context.log_store.read(job_id, cursor.line_id, MAX_ROWS)
    for line in lines:
        if principal.can_read_source(line.source):
            add_message("log", line.model_dump(mode="json"), line_id=line.id)
    cursor = cursor._replace(line_id=lines[-1].id) if lines else cursor
    has_more = bool(page.next) or len(lines) == MAX_ROWS
    for status_event in [] if has_more else status_events:
        add_message(
            "state",
            status_event.model_dump(mode="json", exclude={"id"})
            | ({"reason": ""} if principal.member else {}),
            status_event_id=status_event.id,
        )
    return EventBatch(messages, cursor, has_more, has_ended)


def _build_resource_message(context: Context, principal: Principal, job_id: str) -> str:
    job_workers = [
        worker.model_dump() for worker in list_worker_views(context, principal) if worker.job_id == job_id
    ]
    return json.dumps({"type": "resource", "workers": job_workers})


def _build_overview_message(context: Context, principal: Principal) -> str:
    jobs = context.queries.list_jobs(0, MAX_OVERVIEW_JOBS).items
    overview = {
        "type": "overview",
        "owner": principal.member is None,
        "jobs": [
            principal.redact_job(job).model_dump(mode="json", exclude={"spec", "workers"}) for job in jobs
        ],
        "workers": [worker.model_dump() for worker in list_worker_views(context, principal)],
        "resources": get_resources(context, principal).model_dump(),
        "members": [
            principal.redact_credit(row).model_dump(mode="json") for row in context.get_leaderboard()[:200]
        ],
    }
    return json.dumps(overview)
