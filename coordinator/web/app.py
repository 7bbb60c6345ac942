"""The FastAPI application: routes, request validation and error responses."""

import json
import mimetypes
from pathlib import Path
from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import FileResponse, JSONResponse, Response
from fastapi.staticfiles import StaticFiles
from pydantic import BaseModel
from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from gradchord.config.errors import ConflictError, GradchordError, NotFoundError, ServiceUnavailableError
from gradchord.config.loading import MAX_JOB_BYTES
from gradchord.coordinator.web import cluster, enrollment, experiments, jobs, prometheus, streams, sweeps
from gradchord.coordinator.web.context import Context, PrincipalDep
from gradchord.tasks.version import VERSION

STATIC_DIRECTORY = Path(__file__).with_name("static")
ERROR_STATUS_CODES = {NotFoundError: 404, ConflictError: 409, ServiceUnavailableError: 503}
SECURITY_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'self'; img-src 'self' blob: data:; style-src 'self' 'unsafe-inline'; "
        "frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache, private",
}


class ErrorResponse(BaseModel):
    detail: str


def create_app(context: Context) -> FastAPI:
    errors: Any = {status: {"model": ErrorResponse} for status in (400, 401, 403, 404, 409, 413, 422, 503)}
    # No /docs, which would load scripts from another origin.
    app = FastAPI(title="gradchord", version=VERSION, openapi_url=None, responses=errors)
    app.state.context = context
    app.state.tick_cache = streams.TickCache()
    for module in jobs, sweeps, experiments, cluster, prometheus, enrollment, streams:
        app.include_router(module.router)
    mimetypes.add_type("text/javascript", ".js")  # the Windows registry may map .js to another type
    app.mount("/plotly", StaticFiles(packages=[("plotly", "package_data")]))
    app.mount("/static", StaticFiles(directory=STATIC_DIRECTORY))
    app.add_middleware(RequestGuardMiddleware)

    @app.get("/", include_in_schema=False)
    async def get_dashboard() -> FileResponse:
        return FileResponse(STATIC_DIRECTORY / "index.html")

    @app.get("/healthz", include_in_schema=False)
    async def get_health() -> Response:
        return Response(b"ok\n", media_type="text/plain")

    @app.get("/openapi.json", include_in_schema=False)
    def get_openapi_schema(_: PrincipalDep) -> JSONResponse:
        return JSONResponse(app.openapi())

    @app.exception_handler(GradchordError)
    async def handle_gradchord_error(_: Request, error: GradchordError) -> Response:
        return _build_error_response(ERROR_STATUS_CODES.get(type(error), 422), str(error))

    @app.exception_handler(RequestValidationError)
    async def handle_validation_error(_: Request, error: RequestValidationError) -> Response:
        first_error = error.errors()[0]
        return _build_error_response(422, f"{'.'.join(map(str, first_error['loc']))}: {first_error['msg']}")

    return app


class RequestGuardMiddleware:
    """Adds security headers, and rejects cross-origin or oversized requests before reading their body."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(SECURITY_HEADERS)
            await send(message)

        await (_check_request_headers(Headers(scope=scope)) or self._app)(scope, receive, send_with_headers)


def _check_request_headers(headers: Headers) -> Response | None:
    if "origin" in headers and headers["origin"].partition("://")[2] != headers.get("host"):
        return _build_error_response(403, "Requests from other origins are refused.")
    if "transfer-encoding" in headers:
        return _build_error_response(411, "Send the body with a Content-Length.")
    if int(headers.get("content-length", 0)) > MAX_JOB_BYTES:
        return _build_error_response(
            413, f"The request body exceeds the limit of {MAX_JOB_BYTES // 1024} kB."
        )
    return None


def _build_error_response(status: int, detail: str) -> Response:
    return Response(json.dumps({"detail": detail}), status, media_type="application/json")
