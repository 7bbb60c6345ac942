"""`doctor`: check this machine as a member or as the owner, and suggest a fix for each failure."""

import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from tempfile import TemporaryFile

import psutil
from redis import RedisError
from sqlalchemy import text
lazy import torch

from gradchord.config.errors import GradchordError, UserError
from gradchord.config.invite import Invite, format_address
from gradchord.config.settings import Settings
from gradchord.coordinator.commands.join import load_invite
from gradchord.coordinator.members.gateway_config import GatewayConfig
from gradchord.coordinator.members.redis_acl import RedisAclManager
from gradchord.coordinator.postgres.database import Database
from gradchord.tasks.broker import connect_redis
from gradchord.tasks.discovery import discover_coordinators, fetch_fingerprint
from gradchord.tasks.gateway import STORE_PATH, GatewayClient
from gradchord.tasks.version import PROTOCOL, VERSION
lazy from gradchord.coordinator.bucket.object_store import ObjectStore
lazy from gradchord.models.devices import describe_devices, find_devices

MIN_FREE_GB = 1
MIN_MEMORY_GB = 0.9

Check = tuple[str, Callable[[], str], str]
"""A name, a function that returns a description or raises an error, and the fix to suggest on error."""


def run_diagnostics(invite_text: str | None) -> bool:
    """Return whether all checks passed."""
    settings = Settings.load()
    invite = Invite.parse(invite_text) if invite_text else load_invite(settings)
    print(f"gradchord {VERSION}, protocol {PROTOCOL}")
    machine_results = [_run_check(*check) for check in _list_machine_checks(settings)]
    passed = all(machine_results)
    # Each of these checks depends on the previous one, so they stop at the first failure.
    if invite:
        passed &= all(_run_check(*check) for check in _list_member_checks(invite))
    if not invite or (settings.home / "postgres").exists():
        passed &= all(_run_check(*check) for check in _list_owner_checks(settings))
    return passed


def _run_check(name: str, check: Callable[[], str], fix: str) -> bool:
    try:
        print(f"ok    {name}: {check()}", flush=True)
    except (GradchordError, RedisError, OSError) as error:
        print(f"FAIL  {name}: {str(error).rstrip('.')}.\n      {fix}".rstrip(), flush=True)
        return False
    return True


def _list_machine_checks(settings: Settings) -> Iterator[Check]:
    def check_disk() -> str:
        settings.home.mkdir(mode=0o700, parents=True, exist_ok=True)
        TemporaryFile(dir=settings.home).close()
        free_gb = shutil.disk_usage(settings.home).free / 1e9
        return _require_condition(free_gb >= MIN_FREE_GB, f"{free_gb:.1f} GB free in {settings.home}")

    def check_memory() -> str:
        total_gb = psutil.virtual_memory().total / 1e9
        return _require_condition(total_gb >= MIN_MEMORY_GB, f"{total_gb:.1f} GB")

    def check_devices() -> str:
        devices = find_devices(settings.devices, prefer_gpu=True)
        try:
            for device in devices:
                torch.ones(8, 8, device=device).mm(torch.ones(8, 8, device=device)).sum().item()
        except RuntimeError as error:
            raise UserError(str(error).splitlines()[0]) from None
        is_gpu_unusable = shutil.which("nvidia-smi") and not torch.cuda.is_available()
        description = f"{describe_devices(devices)}, with PyTorch {torch.__version__}"
        return _require_condition(
            not is_gpu_unusable,
            description + ", which cannot use this machine's NVIDIA GPU" * bool(is_gpu_unusable),
        )

    yield "disk", check_disk, f"Free {MIN_FREE_GB} GB, or set GRADCHORD_HOME to a directory on another disk."
    yield "memory", check_memory, "Importing PyTorch takes about 0.3 GB. Use a machine with 1 GB or more."
    yield (
        "device",
        check_devices,
        "Install the build of PyTorch for this GPU and its driver, from pytorch.org.",
    )


def _list_member_checks(invite: Invite) -> Iterator[Check]:
    gateway = GatewayClient(invite)

    def check_connection() -> str:
        try:
            fetch_fingerprint(invite.host, invite.port)
        except OSError:
            if not gateway.rediscover_address():
                raise
        return f"{gateway.address} is reachable"

    def check_certificate() -> str:
        gateway.send_request("GET", "/healthz")
        return "it matches the invite's fingerprint"

    def check_membership() -> str:
        session = gateway.fetch_session()
        return _require_condition(
            not session.quarantine,
            f"{session.name} ({session.handle})"
            + f", quarantined: {session.quarantine}" * bool(session.quarantine),
        )

    def check_version() -> str:
        session = gateway.fetch_session()
        return _require_condition(
            session.protocol == PROTOCOL,
            f"the coordinator has {session.version}, with protocol {session.protocol}",
        )

    def check_store() -> str:
        status = gateway.send_request("GET", f"{STORE_PATH}/?X-Amz-Signature=").status
        if status >= 500:
            raise UserError(f"the gateway cannot reach it (HTTP {status})")
        return "not behind the gateway, so not checked" if status == 404 else "it is reachable"

    yield (
        "gateway",
        check_connection,
        f"Ask whether `gradchord up` is running, and whether a firewall blocks port {invite.port}.",
    )
    yield "certificate", check_certificate, "Try another network, or ask for a new invite."
    yield "member", check_membership, "Only the coordinator's owner can change that."
    yield "version", check_version, "Install the coordinator's version of gradchord."
    yield (
        "Redis",
        lambda: _ping_redis(gateway.fetch_session().broker_url, gateway),
        "Ask the owner to run `gradchord doctor`.",
    )
    yield "S3", check_store, "Ask the owner to run `gradchord doctor`."


def _list_owner_checks(settings: Settings) -> Iterator[Check]:
    def suggest_fix(variable: str, is_external: object) -> str:
        return (
            f"Check {variable}."
            if is_external
            else "Start `gradchord up`. A member runs `gradchord doctor INVITE`."
        )

    def check_store() -> str:
        store = ObjectStore(settings)
        store.get("doctor", store.put("doctor", b"ok"))
        store.check_connection()
        store.delete_objects(["doctor"])
        return "write, read, list and delete succeeded"

    def check_postgres() -> str:
        with database.transaction() as connection:
            version = int(connection.execute(text("SHOW server_version_num")).scalar_one()) // 10_000
        return _require_condition(version >= 14, f"version {version}")

    yield (
        "Redis",
        partial(_ping_redis, settings.get_broker_url()),
        suggest_fix("GRADCHORD_BROKER_URL", settings.broker_url),
    )
    if settings.broker_url and settings.embeds_s3 and not settings.database_url:
        return  # this machine runs only the owner's workers
    yield (
        "S3",
        check_store,
        suggest_fix("the GRADCHORD_S3_* variables, and this machine's clock", not settings.embeds_s3),
    )
    with closing(Database(settings.get_database_url())) as database:
        yield (
            "Postgres",
            check_postgres,
            suggest_fix("GRADCHORD_DATABASE_URL; it needs version 14", settings.database_url),
        )
        database.migrate_schema()
        if gateway_config := GatewayConfig.load(database):
            yield from _list_gateway_checks(gateway_config, settings)


def _list_gateway_checks(gateway_config: GatewayConfig, settings: Settings) -> Iterator[Check]:
    address = format_address(gateway_config.host, gateway_config.port)

    def check_redis_users() -> str:
        if gateway_config.shared_login:
            return "members share the coordinator's login, so they have to be trusted"
        with closing(RedisAclManager(settings.get_broker_url())) as acl_manager:
            acl_manager.check_acl_support()
        return "each member has its own user"

    def check_gateway() -> str:
        is_match = fetch_fingerprint(gateway_config.host, gateway_config.port) == gateway_config.fingerprint
        return _require_condition(
            is_match,
            f"the certificate at {address} {'matches' if is_match else 'does not match'} the invites",
        )

    def check_discovery() -> str:
        found = bool(discover_coordinators(gateway_config.fingerprint))
        return _require_condition(found, f"the coordinator {'is' if found else 'is not'} found by mDNS")

    yield "Redis users", check_redis_users, ""
    yield (
        "gateway",
        check_gateway,
        f"Start `gradchord up` with --public or --lan, and allow connections to {address}.",
    )
    if gateway_config.lan:
        yield "discovery", check_discovery, "Allow UDP port 5353 in the firewall, or distribute invites."


def _ping_redis(url: str, gateway: GatewayClient | None = None) -> str:
    with connect_redis(url, gateway) as redis:
        redis.ping()
        started_at = time.perf_counter()
        redis.ping()
    return f"a round trip takes {(time.perf_counter() - started_at) * 1000:.0f} ms"


def _require_condition(passed: bool, description: str) -> str:
    if not passed:
        raise UserError(description)
    return description
