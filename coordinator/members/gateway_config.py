"""The gateway's configuration, stored in the database together with the pinned certificate."""

import hashlib
import re
import ssl
from dataclasses import asdict, dataclass, field, replace
from datetime import UTC, datetime
from typing import Self

from sqlalchemy import select
from sqlalchemy.dialects.postgresql import insert
lazy from cryptography import x509
lazy from cryptography.hazmat.primitives import hashes, serialization
lazy from cryptography.hazmat.primitives.asymmetric import ec

from gradchord.config.errors import UserError
from gradchord.config.invite import Invite
from gradchord.config.settings import is_loopback
from gradchord.coordinator.postgres.database import Database
from gradchord.coordinator.postgres.tables import gateway_config

DEFAULT_PORT = 7443
WILDCARD_ADDRESSES = ("0.0.0.0", "::")


@dataclass(frozen=True)
class GatewayConfig:
    host: str
    """The address in invites. With `--lan` alone, it tracks the machine's current address."""
    port: int
    lan: bool
    shared_login: bool
    certificate: str = ""
    key: str = field(default="", repr=False)

    @classmethod
    def from_options(
        cls, public: str | None, port: int | None, *, lan: bool, shared_login: bool
    ) -> Self | None:
        if not (public or lan):
            if port or shared_login:
                raise UserError("--port and --shared-login need --public HOST or --lan.")
            return None
        host = (public or "").strip().strip("[]").lower()
        if public and (
            not re.fullmatch(r"[\w.-]+|[0-9a-f.]*(:[0-9a-f.]*){2,}", host, re.ASCII)
            or host in WILDCARD_ADDRESSES
        ):
            raise UserError(
                "--public takes the name or the address by which others reach this machine, such as "
                "lab.example.org. The port goes in --port."
            )
        return cls(host, port or DEFAULT_PORT, lan, shared_login)

    @classmethod
    def load(cls, database: Database) -> Self | None:
        with database.transaction() as connection:
            row = connection.execute(select(gateway_config)).mappings().first()
        return cls(**{name: value for name, value in row.items() if name != "id"}) if row else None

    def save(self, database: Database) -> Self:
        """The certificate is generated only once, because every invite pins it."""
        previous = self.load(database)
        certificate, key = (previous.certificate, previous.key) if previous else _generate_certificate()
        values = asdict(saved := replace(self, certificate=certificate, key=key))
        with database.transaction() as connection:
            connection.execute(
                insert(gateway_config)
                .values(id=1, **values)
                .on_conflict_do_update(index_elements=["id"], set_=values)
            )
        return saved

    @property
    def is_local(self) -> bool:
        """Whether the gateway is reachable only from this machine."""
        return is_loopback(self.host) and not self.lan

    @property
    def fingerprint(self) -> str:
        return hashlib.sha256(ssl.PEM_cert_to_DER_cert(self.certificate)).hexdigest()

    def build_invite(self, secret: str) -> Invite:
        return Invite(secret, self.host, self.port, self.fingerprint, self.lan)


def _generate_certificate() -> tuple[str, str]:
    key, pem = ec.generate_private_key(ec.SECP256R1()), serialization.Encoding.PEM
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "gradchord")])
    # Clients check only the fingerprint, and a Raspberry Pi has no real-time clock, so it never expires.
    validity_period = datetime(2000, 1, 1, tzinfo=UTC), datetime(9999, 12, 31, tzinfo=UTC)
    builder = x509.CertificateBuilder(
        name, name, key.public_key(), x509.random_serial_number(), *validity_period
    )
    private_key = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return builder.sign(key, hashes.SHA256()).public_bytes(pem).decode(), private_key.decode()
