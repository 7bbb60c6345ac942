"""The gateway: one TLS port in front of the web server, the object store and, through CONNECT, Redis."""

import os
import socket
from dataclasses import dataclass
from pathlib import Path
lazy import grp  # not on Windows
lazy import pwd

from gradchord.config.embedded_servers import HOST
from gradchord.config.errors import UserError
from gradchord.config.files import write_atomically
from gradchord.config.invite import format_address
from gradchord.coordinator.servers.binaries import Package
from gradchord.coordinator.servers.supervisor import ProcessSupervisor
from gradchord.tasks.gateway import STORE_PATH

PACKAGES = (Package("nginx", "1.31.1", "1.32"),)
"""1.31 is the first with `tunnel_pass`. Its patch releases are allowed, as they carry the security fixes."""

CONFIG_TEMPLATE = """\
load_module "{modules}/ngx_stream_module.so";
daemon off;
{user}
pid nginx.pid;
worker_rlimit_nofile 16384;
events {{ worker_connections 16000; }}

http {{
    access_log off;
    server_tokens off;
    {temp_paths}
    client_header_timeout 10s;
    client_max_body_size 128k;
    keepalive_timeout 600s;
    keepalive_requests 100000;
    proxy_http_version 1.1;
    proxy_buffering off;
    proxy_buffer_size 64k;
    proxy_busy_buffers_size 64k;
    proxy_buffers 4 64k;
    proxy_request_buffering off;

    # Many members may share one address behind NAT.
    limit_conn_zone $binary_remote_addr zone=connections:1m;
    limit_conn connections 1024;
    limit_req_zone $binary_remote_addr zone=requests:1m rate=50r/s;
    map $request_method $join_client {{ POST $binary_remote_addr; }}
    limit_req_zone $join_client zone=join_requests:1m rate=6r/m;
    # A presigned URL is reusable, and the store frees overwritten objects only after a delay.
    map $request_method $upload {{ PUT $uri; }}
    limit_req_zone $upload zone=uploads:16m rate=1r/m;
    limit_req_status 429;
    limit_req_log_level info;
    limit_conn_log_level info;

    server {{
        {listen}
        # An error about a request includes its URL, which may contain a token or a signature.
        error_log stderr emerg;
        ssl_certificate certificate.pem;
        ssl_certificate_key key.pem;
        ssl_protocols TLSv1.3;
        ssl_session_tickets off;

        if ($request_method = CONNECT) {{ rewrite ^ /tunnel last; }}
        location = /tunnel {{
            internal;
            limit_conn connections 512;
            {tunnel}
        }}
        location {store_path}/ {{
            {store}
        }}
        location = /api/join {{
            limit_req zone=requests burst=500 nodelay;
            limit_req zone=join_requests burst=10 nodelay;
            proxy_set_header Host $http_host;
            proxy_pass {web};
        }}
        location / {{
            gzip on;
            gzip_types text/javascript;
            limit_req zone=requests burst=500 nodelay;
            proxy_set_header Host $http_host;
            proxy_set_header Upgrade $http_upgrade;
            proxy_set_header Connection $http_connection;
            proxy_pass {web};
        }}
    }}
}}
{throttle}
"""
TUNNEL_TEMPLATE = "tunnel_pass {host}:{port}; tunnel_read_timeout 120s;"
THROTTLE_TEMPLATE = (
    "stream {{ server {{ listen {host}:{port}; proxy_pass {redis}; proxy_upload_rate 2m; }} }}"
)
# Request headers are not forwarded, because x-amz-copy-source would turn a PUT into a copy.
STORE_TEMPLATE = """limit_except GET PUT {{ deny all; }}
            limit_req zone=uploads burst=3 nodelay;
            client_max_body_size 0;
            if ($args !~ X-Amz-Signature=) {{ return 403; }}
            proxy_pass_request_headers off;
            proxy_set_header Host {address};
            proxy_set_header Connection close;
            proxy_pass http://{address}/;"""


@dataclass(frozen=True)
class Routes:
    """Upstream addresses as HOST:PORT. Members connect directly to a server whose address is None."""

    web: str
    redis: str | None
    store: str | None
    throttle_port: int


def start(
    supervisor: ProcessSupervisor,
    bin_directory: Path,
    directory: Path,
    listen: tuple[str, int],
    routes: Routes,
    pem: tuple[str, str],
) -> None:
    host, port = listen
    try:
        socket.create_server(listen, family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()
    except OSError as error:
        raise UserError(
            f"Cannot listen on port {port}: {error.strerror}. Choose another with --port."
        ) from None
    directory.mkdir(mode=0o700, exist_ok=True)
    (directory / "nginx.pid").unlink(missing_ok=True)
    throttle = {"host": HOST, "port": routes.throttle_port}
    config = CONFIG_TEMPLATE.format(
        user=_get_user_directive(),
        modules=bin_directory.parent / "lib" / "nginx" / "modules",
        temp_paths=" ".join(
            f"{kind}_temp_path temp;" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
        ),
        listen=f"listen {format_address(host, port)} ssl{' ipv6only=off' if host == '::' else ''};",
        web=f"http://{routes.web}",
        tunnel=TUNNEL_TEMPLATE.format(**throttle) if routes.redis else "return 404;",
        throttle=THROTTLE_TEMPLATE.format(redis=routes.redis, **throttle) if routes.redis else "",
        store_path=STORE_PATH,
        store=STORE_TEMPLATE.format(address=routes.store) if routes.store else "return 404;",
    )
    for name, content in ("certificate.pem", pem[0]), ("key.pem", pem[1]), ("nginx.conf", config):
        write_atomically(directory / name, content.encode(), private=True)
    command = [bin_directory.parent / "sbin" / "nginx", "-p", directory, "-c", "nginx.conf", "-e", "stderr"]
    supervisor.start("nginx", list(map(str, command)), cwd=directory, server=True)
    supervisor.wait_until("nginx", (directory / "nginx.pid").exists)  # written once nginx listens


def _get_user_directive() -> str:
    """Under root, nginx's workers run as nobody, whose group has another name on Debian."""
    return f"user nobody {grp.getgrgid(pwd.getpwnam('nobody').pw_gid).gr_name};" if os.geteuid() == 0 else ""
