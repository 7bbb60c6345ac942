"""TLS for Postgres. By default libpq verifies no certificate, and lets the server disable TLS."""

import os
import ssl
from pathlib import Path

from sqlalchemy import URL
lazy from botocore.httpsession import where

from gradchord.config.settings import is_loopback

TLS_ERROR_HINT = (
    "a server on another host must show a trusted certificate: add ?sslrootcert=FILE to the URL for its "
    "authority, or ?sslmode=disable on a network that you trust"
)


def get_tls_defaults(url: URL) -> dict[str, str]:
    """Require verified TLS for a remote host, unless the URL or PGSSLMODE sets a mode."""

    def get_option(option: str) -> str:
        return ",".join(url.normalized_query.get(option, ()))

    hosts = get_option("hostaddr") or get_option("host") or url.host or os.environ.get("PGHOST", "")
    is_local = all(not host or host[0] in "/@" or is_loopback(host) for host in hosts.split(","))
    if is_local or get_option("sslmode") or os.environ.get("PGSSLMODE"):
        return {}
    default_root_certificate = Path("~/.postgresql/root.crt").expanduser()
    if get_option("sslrootcert") or os.environ.get("PGSSLROOTCERT") or default_root_certificate.exists():
        return {"sslmode": "verify-full"}
    # Not `system`: the OpenSSL in psycopg2's wheel uses the certificate paths of its build machine.
    return {"sslmode": "verify-full", "sslrootcert": ssl.get_default_verify_paths().cafile or where()}
