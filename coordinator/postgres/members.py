"""Members, their verification findings, and their credit."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import asdict, dataclass, fields
from datetime import datetime
from functools import cached_property
from itertools import count
from typing import Any, Literal

from pydantic import BaseModel
from sqlalchemy import Connection, Row, func, select, text

from gradchord.config.errors import ConflictError, NotFoundError, UserError, suggest_name
from gradchord.config.invite import generate_member_secret, hash_secret
from gradchord.coordinator.postgres.database import Database
from gradchord.coordinator.postgres.tables import build_retention_delete, findings, members, work_units

MAX_STRIKES = 3
MAX_MEMBERS = 5000
MAX_NAME_LENGTH = 200
MAX_RETAINED_FINDINGS = 100
"""Per kind, member and job. Rejections are always retained, because the leaderboard counts them."""

FindingKind = Literal["passed", "outlier", "doubted", "mismatch", "rejected"]


@dataclass(frozen=True)
class Person:
    name: str
    student_id: str = ""
    email: str = ""

    def __post_init__(self) -> None:
        for value in self.name, self.student_id, self.email:
            if len(value) > MAX_NAME_LENGTH or any(
                unicodedata.category(char) in ("Cc", "Cs") for char in value
            ):
                raise UserError(
                    f"{value!r:.60} is too long (over {MAX_NAME_LENGTH} characters) "
                    f"or contains a control character."
                )
        if not self.name.strip():
            raise UserError("A member needs a name.")

    def is_same_as(self, other: Person) -> bool:
        """Compare the first identifier that both have: student ID, then email, then name."""
        return next(
            identifier == other_identifier
            for identifier, other_identifier in zip(self.identifiers, other.identifiers, strict=True)
            if identifier and other_identifier
        )

    @cached_property
    def identifiers(self) -> tuple[str, ...]:
        # A spreadsheet drops an ID's leading zeros.
        return (
            _normalize_identifier(self.student_id).lstrip("0"),
            _normalize_identifier(self.email),
            _normalize_identifier(self.name),
        )


@dataclass(frozen=True, kw_only=True)
class Member(Person):
    handle: str
    """A short unique ID. It prefixes the names of the member's workers, queues and channels."""
    digest: str
    own: bool
    """Whether this is one of the cluster owner's machines, whose updates are trusted."""
    status: Literal["active", "quarantined", "revoked"] = "active"
    reason: str = ""
    strikes: int = 0


@dataclass(frozen=True)
class Finding:
    member: str
    job_id: str
    iteration: int
    kind: FindingKind
    reason: str = ""


class Credit(BaseModel):
    """A row of the view `leaderboard`."""

    name: str
    handle: str
    student_id: str
    email: str
    units: int
    samples: int
    compute_seconds: float
    first_at: datetime | None
    last_at: datetime | None
    active_days: int
    rejected_units: int
    status: str
    reason: str


class MemberRepository:
    def __init__(self, database: Database) -> None:
        self._database = database

    def get_all(self) -> dict[str, Member]:
        with self._database.transaction() as connection:
            return {member.handle: member for member in _select_members(connection)}

    def get_version(self) -> str:
        """Return a value that changes with every write: a row's `xmin` is its last writer's transaction."""
        with self._database.transaction() as connection:
            return str(connection.scalar(text("SELECT sum(xmin::text::bigint) FROM members")))

    def find_by_secret(self, secret: str) -> Member | None:
        query = select(members).where(members.c.digest == hash_secret(secret), members.c.status != "revoked")
        with self._database.transaction() as connection:
            return _parse_member_row(row) if (row := connection.execute(query).first()) else None

    def find_member(self, identifier: str) -> Member:
        members_by_handle = self.get_all()
        if identifier in members_by_handle:
            return members_by_handle[identifier]
        matches = [
            member
            for member in members_by_handle.values()
            if _normalize_identifier(identifier)
            in map(_normalize_identifier, (member.name, member.email, member.student_id))
        ]
        if not matches or not identifier.strip():
            hint = (
                suggest_name(identifier, members_by_handle)
                if 0 < len(members_by_handle) <= 20
                else "`gradchord members` lists them."
            )
            raise NotFoundError(f"There is no member '{identifier}'. {hint}")
        if len(matches) > 1:
            handles = " or ".join(member.handle for member in matches)
            raise ConflictError(f"'{identifier}' may be {handles}. Specify the handle.")
        return matches[0]

    def invite_people(
        self,
        people: Sequence[Person],
        deliver: Callable[[list[tuple[Person, str]]], None],
        *,
        own: bool,
        renew: bool,
    ) -> None:
        """Create a secret for each new person, or with `renew` for all. Commit only if `deliver` returns."""
        with self._database.transaction() as connection:
            existing_members, secrets = lock_members(connection), []
            handles = {member.handle for member in existing_members}
            index = index_people(existing_members)
            for person in people:
                matches = [person] if isinstance(person, Member) else find_matches(person, index)
                if len(matches) > 1:
                    raise ConflictError(
                        f"There are {len(matches)} members like {person.name}. Specify a handle or an ID."
                    )
                if matches and not renew:
                    continue
                secrets.append((person, secret := generate_member_secret()))
                if matches:
                    _renew_member(connection, matches[0], hash_secret(secret), own)
                else:
                    handles.add(insert_member(connection, person, hash_secret(secret), own, handles))
            deliver(secrets)

    def revoke_member(self, handle: str, reason: str) -> None:
        with self._database.transaction() as connection:
            connection.execute(
                members.update().filter_by(handle=handle).values(status="revoked", reason=reason)
            )

    def pardon_member(self, member: Member, *, credit: bool) -> None:
        if member.status == "revoked":
            raise ConflictError(
                f"{member.name} is revoked. Restore access with `gradchord invite --renew {member.handle}`."
            )
        with self._database.transaction() as connection:
            update = members.update().filter_by(handle=member.handle)
            connection.execute(update.values(status="active", reason="", strikes=0))
            mismatches = findings.update().filter_by(member=member.handle, kind="mismatch")
            connection.execute(mismatches.values(kind="pardoned"))
            if credit:
                forfeited_units = work_units.update().filter_by(member=member.handle, forfeited=True)
                connection.execute(forfeited_units.values(forfeited=False))

    def record_findings(self, new_findings: Sequence[Finding]) -> list[Member]:
        """Store the findings, and return the members whose strike count they affect."""
        changed_members = []
        with self._database.transaction() as connection:
            connection.execute(findings.insert(), list(map(asdict, new_findings)))
            for finding in new_findings:
                if strike_delta := {"passed": -1, "mismatch": 1, "rejected": 1}.get(finding.kind):
                    changed_members.append(_update_strikes(connection, finding, strike_delta))
            for member, job_id, kind in {
                (finding.member, finding.job_id, finding.kind)
                for finding in new_findings
                if finding.kind != "rejected"
            }:
                filters = findings.c.member == member, findings.c.job_id == job_id, findings.c.kind == kind
                connection.execute(build_retention_delete(findings, MAX_RETAINED_FINDINGS, *filters))
        return changed_members

    def get_leaderboard(self, handle: str | None = None) -> list[Credit]:
        where_clause = "WHERE handle = :handle" if handle else ""
        query = f"SELECT * FROM leaderboard {where_clause} ORDER BY samples DESC, name"
        with self._database.transaction() as connection:
            return [Credit(**row) for row in connection.execute(text(query), {"handle": handle}).mappings()]


def index_people[PersonT: Person](people: Iterable[PersonT]) -> dict[str, list[PersonT]]:
    index = defaultdict(list)
    for person in people:
        for identifier in filter(None, set(person.identifiers)):
            index[identifier].append(person)
    return index


def find_matches[PersonT: Person](person: Person, index: dict[str, list[PersonT]]) -> list[PersonT]:
    candidates = {
        id(other): other for identifier in person.identifiers for other in index.get(identifier, ())
    }
    return list(filter(person.is_same_as, candidates.values()))


def lock_members(connection: Connection) -> list[Member]:
    """Block other writers until the transaction ends, and return all members."""
    connection.execute(text("LOCK members IN SHARE ROW EXCLUSIVE MODE"))
    return _select_members(connection)


def insert_member(
    connection: Connection, person: Person, digest: str, own: bool, existing_handles: Collection[str]
) -> str:
    if len(existing_handles) >= MAX_MEMBERS:
        raise ConflictError(f"A cluster has at most {MAX_MEMBERS:,} members.")
    ascii_name = unicodedata.normalize("NFKD", person.name).encode("ascii", "ignore").decode().lower()
    stem = "-".join(re.findall(r"[a-z0-9]+", ascii_name))[:24].strip("-") or "member"
    handle = next(
        handle
        for suffix in count(1)
        if (handle := stem if suffix == 1 else f"{stem}-{suffix}") not in existing_handles
    )
    connection.execute(members.insert().values(handle=handle, digest=digest, own=own, **asdict(person)))
    return handle


def _renew_member(connection: Connection, member: Member, digest: str, own: bool) -> None:
    """Replace the member's secret. This reverses a revocation, but not a quarantine."""
    changes: dict[str, object] = {"digest": digest, "own": own or member.own}
    if member.status == "revoked" and member.strikes >= MAX_STRIKES:
        changes |= {"status": "quarantined", "reason": "its updates failed the checks"}
    elif member.status == "revoked":
        changes |= {"status": "active", "reason": ""}
    connection.execute(members.update().filter_by(handle=member.handle).values(**changes))


def _update_strikes(connection: Connection, finding: Finding, strike_delta: int) -> Member:
    update = members.update().filter_by(handle=finding.member).returning(members)
    member = _parse_member_row(
        connection.execute(update.values(strikes=func.greatest(members.c.strikes + strike_delta, 0))).one()
    )
    if member.strikes < MAX_STRIKES or member.status != "active":
        return member
    filters = findings.c.member == finding.member, findings.c.job_id == finding.job_id
    last_passed_query = select(func.coalesce(func.max(findings.c.iteration), 0)).where(
        *filters, findings.c.kind == "passed"
    )
    last_passed_iteration = connection.execute(last_passed_query).scalar_one()
    mismatches = select(func.count()).where(
        *filters, findings.c.kind == "mismatch", findings.c.iteration > last_passed_iteration
    )
    if connection.execute(mismatches).scalar_one() > 1:
        unverified_units = work_units.update().filter_by(member=finding.member, job_id=finding.job_id)
        unverified_units = unverified_units.where(
            work_units.c.iteration > last_passed_iteration, work_units.c.worker.is_not(None)
        )
        connection.execute(unverified_units.values(forfeited=True))
    reason = f"{member.strikes} of its updates failed the checks, the last because {finding.reason}"
    return _parse_member_row(connection.execute(update.values(status="quarantined", reason=reason)).one())


def _select_members(connection: Connection) -> list[Member]:
    return list(map(_parse_member_row, connection.execute(select(members))))


def _parse_member_row(row: Row[Any]) -> Member:
    return Member(**{field.name: getattr(row, field.name) for field in fields(Member)})


def _normalize_identifier(value: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", value).casefold().replace("\u2019", "'").split())
