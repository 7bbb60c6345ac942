"""An invite: the coordinator's address, its certificate fingerprint and one member's secret."""

import hashlib
import re
import secrets
from dataclasses import dataclass, field
from typing import Self

from gradchord.config.errors import UserError

INVITE_PATTERN = re.compile(
    r"gradchord(?P<lan>\+lan)?://(?P<secret>[0-9a-f]{32})@(?P<host>[\w.-]+|\[[0-9a-f:.]+\]):(?P<port>\d{1,5})"
    r"/(?P<fingerprint>[0-9a-f]{64})(?![0-9a-f])",
    re.ASCII,
)
INVITE_FILE_NAME = "invite"
"""The file in a member's home directory that stores the most recently used invite."""


@dataclass(frozen=True)
class Invite:
    secret: str = field(repr=False)
    host: str
    port: int
    fingerprint: str
    """The SHA-256 of the coordinator's certificate."""
    lan: bool
    """Whether to fall back to LAN discovery when the coordinator is unreachable at `host`."""

    @classmethod
    def parse(cls, text: str) -> Self:
        """Ignore the line breaks, quotes and punctuation that mail and chat clients add."""
        matches = list(INVITE_PATTERN.finditer(re.sub(r"[\s\u00ad\u200b-\u200d]", "", text).lower()))
        # The errors omit `text`, because it contains a secret.
        if len(matches) > 1:
            raise UserError("the text contains several invites. Pass only your own.")
        if not matches or not 0 < int(matches[0]["port"]) < 2**16:
            raise UserError(
                "the invite is incomplete or invalid. Copy all of it, from 'gradchord' to the end."
            )
        [match] = matches
        host = match["host"].strip("[]")
        return cls(match["secret"], host, int(match["port"]), match["fingerprint"], bool(match["lan"]))

    @property
    def text(self) -> str:
        scheme = "gradchord+lan" if self.lan else "gradchord"
        return f"{scheme}://{self.secret}@{format_address(self.host, self.port)}/{self.fingerprint}"


def format_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def generate_member_secret() -> str:
    return secrets.token_hex(16)


def hash_secret(secret: str) -> str:
    """The coordinator stores only this hash. Redis accepts a password in the same form."""
    return hashlib.sha256(secret.encode()).hexdigest()


def derive_approval_code(fingerprint: str, secret: str, nonce: str) -> str:
    """Derive the code that both sides display for a join request.

    The worker commits to its secret before it receives the nonce, so a man in the middle, who has a different
    certificate, cannot search for values that give both sides the same code.
    """
    code = int(hash_secret(f"{fingerprint} {secret} {nonce}"), 16) % 10**6
    return f"{code // 1000:03}-{code % 1000:03}"
