"""One Redis user per member. Redis loses them on restart, so they are recreated from the database."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import urlsplit

from redis import RedisError, ResponseError

from gradchord.config.errors import ServiceUnavailableError, UserError
from gradchord.config.job import QUEUES
from gradchord.config.settings import get_host_port
from gradchord.coordinator.postgres.members import Member
from gradchord.tasks import broker
from gradchord.tasks.gateway import TUNNEL_HOST

ACL_UNSUPPORTED_MESSAGE = (
    "Redis at {address} does not let gradchord make a user for each member ({cause}). With --shared-login, "
    "members use the coordinator's own login instead. Any of them can then stop workers, flush Redis, "
    "and read or answer others' units; and `revoke` keeps nobody out until you change Redis's password."
)


def is_tunnelled(url: str) -> bool:
    """A Redis server with its own TLS is reached directly, not through the gateway."""
    return urlsplit(url).scheme == "redis"


def build_member_url(url: str, member: Member, secret: str, *, shared: bool) -> str:
    parts = urlsplit(url)
    credentials = (
        parts.netloc.rpartition("@")[0] if shared else f"{_get_user_prefix(url)}{member.handle}:{secret}"
    )
    address = TUNNEL_HOST if is_tunnelled(url) else get_host_port(url)
    return f"{parts.scheme}://{credentials}@{address}/{broker.get_database_number(url)}"


class RedisAclManager:
    def __init__(self, url: str) -> None:
        self._url = url
        self._redis = broker.connect_redis(url)

    def check_acl_support(self) -> None:
        """Test the ACL commands on a disabled user."""
        test_member = Member("trial", handle=".trial", digest="0" * 64, own=False)
        try:
            self._redis.execute_command("ACL SETUSER", *self._build_rules(test_member), "off")
            self._redis.acl_getuser(_get_user_prefix(self._url) + test_member.handle)
            self._redis.acl_deluser(_get_user_prefix(self._url) + test_member.handle)
            users: Any = self._redis.acl_list()
        except ResponseError as error:
            raise UserError(
                ACL_UNSUPPORTED_MESSAGE.format(address=get_host_port(self._url), cause=str(error)[:60])
            ) from None
        if any({"on", "nopass"} <= set(user.split()) for user in users):
            raise UserError(
                f"Redis at {get_host_port(self._url)} accepts connections without a password. Set one first."
            )

    def sync_users(self, members: Iterable[Member]) -> None:
        """Deleting a user also closes its connections."""
        prefix = _get_user_prefix(self._url)
        missing_users = {prefix + member.handle: member for member in members if member.status != "revoked"}
        with self._translate_errors():
            users: Any = self._redis.acl_list()
            with self._redis.pipeline(transaction=False) as pipeline:
                for _, user, *rules in map(str.split, users):
                    if user in missing_users and f"#{missing_users[user].digest}" in rules:
                        del missing_users[user]
                    elif user.startswith(prefix):
                        pipeline.execute_command("ACL DELUSER", user)
                for member in missing_users.values():
                    pipeline.execute_command("ACL SETUSER", *self._build_rules(member))
                pipeline.execute()

    def has_users(self, members: Iterable[Member]) -> bool:
        """Redis loses all users at once, so checking one is sufficient."""
        active_member = next((member for member in members if member.status != "revoked"), None)
        with self._translate_errors():
            return not active_member or bool(
                self._redis.acl_getuser(_get_user_prefix(self._url) + active_member.handle)
            )

    def close(self) -> None:
        self._redis.close()

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except RedisError as error:
            raise ServiceUnavailableError(
                f"cannot use Redis at {get_host_port(self._url)} ({error})"
            ) from None

    def _build_rules(self, member: Member) -> list[str]:
        """The rules allow no command that stores data, runs a script or lists keys."""
        url, worker_pattern = self._url, f"{member.handle}{broker.MEMBER_SEPARATOR}*"
        channel_getters = broker.get_heartbeat_channel, broker.get_result_channel, broker.get_control_channel
        return [
            _get_user_prefix(url) + member.handle,
            *("reset", "resetchannels", "on", f"#{member.digest}"),
            *(f"~{broker.get_worker_queue(hardware, worker_pattern)}" for hardware in QUEUES),
            f"%R~{broker.get_active_unit_key('*')}",
            *(f"&{get_channel(url, worker_pattern)}" for get_channel in channel_getters),
            *(
                "+brpop",
                "+exists",
                "+publish",
                "+subscribe",
                "+ping",
                f"+select|{broker.get_database_number(url)}",
            ),
        ]


def _get_user_prefix(url: str) -> str:
    return f"gradchord-{broker.get_database_number(url)}-"
