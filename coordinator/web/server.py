"""Serving the application on loopback, in a coordinator thread. Remote clients use the gateway."""

import logging
import socket
import sys
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from urllib.parse import urlsplit

import uvicorn

from gradchord.config.embedded_servers import HOST, EmbeddedServerConfig
from gradchord.config.errors import UserError
from gradchord.config.settings import Settings
from gradchord.coordinator.postgres.database import Database
from gradchord.coordinator.web.app import create_app
from gradchord.coordinator.web.context import Context
from gradchord.coordinator.workers.registry import WorkerRegistry

log = logging.getLogger("gradchord")


@contextmanager
def serve_web(settings: Settings, registry: WorkerRegistry, *, flower: bool) -> Iterator[None]:
    try:
        listener = socket.create_server((HOST, urlsplit(settings.get_web_url()).port or 0), backlog=1024)
    except OSError as error:
        raise UserError(
            f"Cannot listen at {settings.get_web_url()}: {error.strerror}. Check GRADCHORD_WEB_PORT."
        ) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    flower_url = f"http://{HOST}:{EmbeddedServerConfig.load(settings.home).flower_port}" if flower else None
    # A separate connection pool, so that API clients can never delay a commit.
    with listener, closing(Database(settings.get_database_url())) as database:
        config = uvicorn.Config(
            create_app(Context(database, registry, settings, flower_url)),
            log_config=None,
            log_level="warning",  # lower levels log each WebSocket's URL and headers, and so its token
            access_log=False,
            server_header=False,
            lifespan="off",
            ws_max_size=1024,
            ws_per_message_deflate=False,
        )
        server = uvicorn.Server(config)
        thread = threading.Thread(target=server.run, args=([listener],), name="web", daemon=True)
        thread.start()
        # Redirected output is often stored and shared, so print the token only to a terminal.
        token = (
            f"#token={settings.get_api_token()}"
            if sys.stdout.isatty()
            else " (`gradchord token` prints its token)"
        )
        log.info("  Dashboard:    %s/%s", settings.get_web_url(), token, extra={"private": True})
        try:
            yield
        finally:
            server.should_exit = server.force_exit = True
            thread.join(2)
