"""The ports and secrets of the embedded servers, stored in the home directory.

The first process that needs them generates them, so a worker or Flower may start before the coordinator.
"""

import secrets
import socket
from pathlib import Path
from typing import Self

from filelock import FileLock
from pydantic import BaseModel, Field, ValidationError

from gradchord.config.errors import UserError
from gradchord.config.files import write_atomically

HOST = "127.0.0.1"


def is_port_free(port: int) -> bool:
    try:
        socket.create_server((HOST, port)).close()
    except OSError:
        return False
    return True


def find_free_port() -> int:
    """Pick a port below the ephemeral range, so that no outgoing connection takes it between runs."""
    while not is_port_free(port := 20_000 + secrets.randbelow(12_000)):
        pass
    return port


def generate_secret() -> str:
    return secrets.token_hex(32)


class EmbeddedServerConfig(BaseModel):
    redis_port: int = Field(default_factory=find_free_port)
    redis_password: str = Field(default_factory=generate_secret)
    postgres_port: int = Field(default_factory=find_free_port)
    postgres_password: str = Field(default_factory=generate_secret)
    s3_port: int = Field(default_factory=find_free_port)
    s3_key_id: str = Field(default_factory=lambda: f"GK{secrets.token_hex(12)}")
    s3_secret: str = Field(default_factory=generate_secret)
    garage_rpc_port: int = Field(default_factory=find_free_port)
    garage_rpc_secret: str = Field(default_factory=generate_secret)
    flower_port: int = Field(default_factory=find_free_port)
    flower_password: str = Field(default_factory=lambda: secrets.token_hex(10))
    web_port: int = Field(default_factory=find_free_port)
    api_token: str = Field(default_factory=lambda: secrets.token_hex(16))
    throttle_port: int = Field(default_factory=find_free_port)

    @classmethod
    def load(cls, home: Path) -> Self:
        path = home / "servers.json"
        try:
            home.mkdir(mode=0o700, parents=True, exist_ok=True)
            with FileLock(home / "servers.lock"):
                if not path.exists():
                    cls().save(home)
            return cls.model_validate_json(path.read_bytes())
        except OSError as error:
            raise UserError(f"Cannot use {home} as GRADCHORD_HOME: {error.strerror}.") from None
        except ValidationError:
            raise UserError(f"{path} is corrupt. Restore it, or set another GRADCHORD_HOME.") from None

    def save(self, home: Path) -> None:
        write_atomically(home / "servers.json", self.model_dump_json(indent=2).encode(), private=True)
