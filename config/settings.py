"""`GRADCHORD_*` environment variables. A server that is not configured defaults to the embedded one."""

import hmac
import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Self
from urllib.parse import parse_qs, urlsplit

from platformdirs import user_data_path
from pydantic import AfterValidator, Field, PositiveFloat, PositiveInt, ValidationError, model_validator
from pydantic_settings import BaseSettings, SettingsConfigDict

from gradchord.config.base import format_validation_error
from gradchord.config.embedded_servers import HOST, EmbeddedServerConfig
from gradchord.config.errors import UserError
from gradchord.config.invite import Invite

TLS_FILE_OPTIONS = ("ssl_ca_certs", "ssl_certfile", "ssl_keyfile")
TLS_OPTION_CHOICES = {"ssl_cert_reqs": ("required", "none"), "ssl_check_hostname": ("true", "false")}


def _check_url(url: str, schemes: tuple[str, ...]) -> str:
    try:
        is_valid = url.partition("://")[0] in schemes and urlsplit(url).port != 0
    except ValueError:
        is_valid = False
    if not is_valid:  # the message omits the URL, which may contain a password
        raise ValueError(f"should look like {schemes[0]}://HOST:PORT, with any password percent-encoded")
    return url


def _create_url_validator(*schemes: str) -> AfterValidator:
    return AfterValidator(lambda url: _check_url(url, schemes))


def check_broker_url(url: str) -> str:
    """Accept only URLs that kombu, Celery's result backend and redis-py all parse identically."""
    parts = urlsplit(_check_url(url, ("redis", "rediss")))
    if not re.fullmatch(r"/?\d*", parts.path, re.ASCII) or re.search("[;#]", url):
        raise ValueError("should look like redis://HOST:PORT/NUMBER, with any password percent-encoded")
    for name, values in parse_qs(parts.query, keep_blank_values=True).items():
        if parts.scheme != "rediss" or name not in (*TLS_FILE_OPTIONS, *TLS_OPTION_CHOICES):
            supported_options = ", ".join((*TLS_FILE_OPTIONS, *TLS_OPTION_CHOICES))
            raise ValueError(f"only rediss:// takes options after a '?', and only these: {supported_options}")
        if len(values) > 1:
            raise ValueError(f"{name} is specified more than once")
        if name in TLS_OPTION_CHOICES and values[0] not in TLS_OPTION_CHOICES[name]:
            raise ValueError(f"{name} should be {' or '.join(TLS_OPTION_CHOICES[name])}")
        if name in TLS_FILE_OPTIONS and not (Path(values[0]).is_absolute() and os.access(values[0], os.R_OK)):
            raise ValueError(f"{name} should be the absolute path of a readable file")
    return url


def _check_token(token: str) -> str:
    if not re.fullmatch(r"[\w-]{16,200}", token, re.ASCII):
        raise ValueError("should be 16 or more letters and digits")
    return token


def is_loopback(host: str | None) -> bool:
    return host in ("localhost", "::1") or bool(re.fullmatch(r"127(\.\d+){3}", host or ""))


def get_host_port(url: str) -> str:
    """Return the part of a URL that is safe to display, without password or signature."""
    return urlsplit(url).netloc.rpartition("@")[2]


@dataclass(frozen=True)
class S3Config:
    """The object store's location. Unset keys or region fall back to boto3's default configuration."""

    name: str
    region: str | None
    endpoint_url: str | None = None
    public_url: str | None = None
    access_key_id: str | None = None
    secret_access_key: str | None = field(default=None, repr=False)
    index_path: Path | None = None
    """The embedded Garage syncs an object's blocks before it responds, but this file only periodically."""


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="GRADCHORD_", env_ignore_empty=True, frozen=True)

    home: Annotated[Path, AfterValidator(lambda path: path.expanduser().absolute())] = Field(
        default_factory=lambda: user_data_path("gradchord", appauthor=False)
    )
    broker_url: Annotated[str, AfterValidator(check_broker_url)] | None = None
    database_url: (
        Annotated[str, _create_url_validator("postgresql", "postgres", "postgresql+psycopg2")] | None
    ) = None
    s3_bucket: str | None = None
    s3_endpoint_url: Annotated[str, _create_url_validator("https", "http")] | None = None
    s3_public_url: Annotated[str, _create_url_validator("https", "http")] | None = None
    s3_region: str | None = None
    s3_access_key_id: str | None = None
    s3_secret_access_key: str | None = None
    api_token: Annotated[str, AfterValidator(_check_token)] | None = Field(None, repr=False)
    metrics_token: Annotated[str, AfterValidator(_check_token)] | None = Field(None, repr=False)
    web_port: Annotated[int, Field(gt=0, lt=2**16)] | None = None
    invite: Annotated[str, AfterValidator(lambda text: Invite.parse(text).text)] | None = Field(
        None, repr=False
    )
    exit_when_done: bool = False
    allow_code: bool | None = None
    devices: str | None = None
    threads: PositiveInt | None = None
    cache_gb: PositiveFloat = 5

    @classmethod
    def load(cls) -> Self:
        try:
            return cls()
        except ValidationError as error:
            name, colon, message = format_validation_error(error).partition(": ")
            raise UserError(f"GRADCHORD_{name.upper()}: {message}" if colon else name) from None

    @model_validator(mode="after")
    def _check_s3(self) -> Self:
        s3_fields = [name for name in self.model_fields_set if name.startswith("s3_")]
        if s3_fields and self.embeds_s3:
            raise ValueError(f"GRADCHORD_{min(s3_fields).upper()} needs GRADCHORD_S3_BUCKET as well.")
        if bool(self.s3_access_key_id) != bool(self.s3_secret_access_key):
            raise ValueError("Set both GRADCHORD_S3_ACCESS_KEY_ID and GRADCHORD_S3_SECRET_ACCESS_KEY.")
        return self

    @model_validator(mode="after")
    def _check_invite(self) -> Self:
        if self.invite and self.broker_url:
            raise ValueError(
                "GRADCHORD_INVITE and GRADCHORD_BROKER_URL both specify a cluster. Set only one."
            )
        return self

    @property
    def embeds_broker(self) -> bool:
        return not (self.broker_url or self.invite)

    @property
    def embeds_s3(self) -> bool:
        return self.s3_bucket is None

    @property
    def runs_code(self) -> bool:
        """A worker on the embedded servers has the same owner as its coordinator."""
        return self.embeds_broker if self.allow_code is None else self.allow_code

    def get_broker_url(self) -> str:
        if self.broker_url:
            return self.broker_url
        embedded = EmbeddedServerConfig.load(self.home)
        return f"redis://:{embedded.redis_password}@{HOST}:{embedded.redis_port}/0"

    def get_api_token(self) -> str:
        return self.api_token or EmbeddedServerConfig.load(self.home).api_token

    def get_metrics_token(self) -> str:
        """The default is a one-way function of the owner's token, so it is stable and needs no storage."""
        if self.metrics_token == (owner_token := self.get_api_token()):
            raise UserError("GRADCHORD_METRICS_TOKEN must differ from the owner's token, which can run code.")
        return self.metrics_token or hmac.digest(owner_token.encode(), b"metrics token", "sha256").hex()

    def get_web_url(self) -> str:
        return f"http://{HOST}:{self.web_port or EmbeddedServerConfig.load(self.home).web_port}"

    def get_database_url(self) -> str:
        if self.database_url:
            return self.database_url
        embedded = EmbeddedServerConfig.load(self.home)
        return f"postgresql://gradchord:{embedded.postgres_password}@{HOST}:{embedded.postgres_port}/postgres"

    def get_s3_config(self) -> S3Config:
        if self.s3_bucket:
            return S3Config(
                self.s3_bucket,
                self.s3_region,
                self.s3_endpoint_url,
                self.s3_public_url,
                self.s3_access_key_id,
                self.s3_secret_access_key,
            )
        embedded = EmbeddedServerConfig.load(self.home)
        return S3Config(
            "gradchord",
            "garage",
            endpoint_url=f"http://{HOST}:{embedded.s3_port}",
            access_key_id=embedded.s3_key_id,
            secret_access_key=embedded.s3_secret,
            index_path=self.home / "garage" / "meta" / "db.sqlite-wal",
        )
