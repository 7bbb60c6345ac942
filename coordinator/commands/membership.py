"""`invite`, `approve`, `revoke`, `pardon` and `members`."""

import json
import sys
from collections import Counter
from contextlib import closing, suppress
from datetime import datetime, timedelta
from pathlib import Path

from gradchord.config.errors import NotFoundError, ServiceUnavailableError, UserError
from gradchord.config.files import format_csv, write_atomically
from gradchord.config.settings import Settings
from gradchord.config.terminal import escape_line
from gradchord.coordinator.commands.database import open_database, print_status
from gradchord.coordinator.commands.display import print_table
from gradchord.coordinator.members.gateway_config import GatewayConfig
from gradchord.coordinator.members.roster_csv import read_roster
from gradchord.coordinator.postgres.database import Database
from gradchord.coordinator.postgres.join_requests import JoinRequestRepository
from gradchord.coordinator.postgres.members import Credit, MemberRepository, Person
lazy from gradchord.coordinator.members.redis_acl import RedisAclManager

CSV_COLUMNS = list(Credit.model_fields)

IssuedSecrets = list[tuple[Person, str]]


def invite_members(
    name: str | None, roster_path: Path | None, output: Path | None, *, trusted: bool, renew: bool
) -> None:
    if roster_path and name is None:
        _invite_roster(roster_path, output or Path("invites.csv"), trusted=trusted, renew=renew)
    elif name is not None and not (roster_path or output):
        _invite_person(name, trusted=trusted, renew=renew)
    else:
        raise UserError("Specify either a NAME, or --roster FILE with or without --output.")


def _invite_person(name: str, *, trusted: bool, renew: bool) -> None:
    if name.lower().endswith((".csv", ".tsv", ".xlsx")):
        raise UserError(f"{name} looks like a file. To invite a class, use --roster {name}")
    person, settings = Person(" ".join(name.split())), Settings.load()
    with open_database(settings) as database:
        gateway_config, members = _load_gateway_config(database), MemberRepository(database)
        with suppress(NotFoundError):
            person = members.find_member(person.name)

        def deliver_invites(secrets: IssuedSecrets) -> None:
            if not secrets:
                raise UserError(f"{person.name} is a member already. --renew replaces the invite.")
            print(gateway_config.build_invite(secrets[0][1]).text, flush=True)

        members.invite_people([person], deliver_invites, own=trusted, renew=renew)
        _sync_redis_users(settings, database)
    print_status(f"That is {person.name}'s secret, and is not shown again. To use it: gradchord join INVITE")


def _invite_roster(roster_path: Path, output: Path, *, trusted: bool, renew: bool) -> None:
    people, settings = read_roster(roster_path), Settings.load()
    if output.exists():
        raise UserError(
            f"{output} exists, and may hold invites that cannot be shown again. Choose another --output."
        )
    with open_database(settings) as database:
        gateway_config = _load_gateway_config(database)

        def deliver_invites(secrets: IssuedSecrets) -> None:
            if rows := [
                (person.name, person.student_id, person.email, gateway_config.build_invite(secret).text)
                for person, secret in secrets
            ]:
                write_atomically(
                    output, format_csv(("name", "student_id", "email", "invite"), rows), private=True
                )
                print(f"Wrote {len(rows):,} invites to {escape_line(output)}. Send each person their own.")
            if len(rows) < len(people):
                print(f"{len(people) - len(rows):,} were members already, and keep their invites.")

        MemberRepository(database).invite_people(people, deliver_invites, own=trusted, renew=renew)
        _sync_redis_users(settings, database)


def approve_request(code: str | None, name: str | None, *, trusted: bool) -> None:
    with open_database(settings := Settings.load()) as database:
        if code:
            handle = JoinRequestRepository(database).approve_request(code, name, own=trusted)
            print(f"Approved, as the member {handle}.")
            _sync_redis_users(settings, database)
        else:
            pending_requests = JoinRequestRepository(database).list_pending()
            print(
                "\n".join(f"{code}  {name}" for name, code in pending_requests)
                or "No worker is waiting to be approved."
            )


def revoke_member(name: str) -> None:
    with open_database(settings := Settings.load()) as database:
        member = (members := MemberRepository(database)).find_member(name)
        members.revoke_member(member.handle, "the owner revoked it")
        _sync_redis_users(settings, database)
        print(f"{member.name} ({member.handle}) is revoked, and keeps the credit earned so far.")
        if _load_gateway_config(database).shared_login:
            print_status(
                "The member receives no more work units, but may still know the shared login. "
                "Change Redis's password."
            )


def pardon_member(name: str, *, restore_credit: bool) -> None:
    with open_database(Settings.load()) as database:
        member = (members := MemberRepository(database)).find_member(name)
        members.pardon_member(member, credit=restore_credit)
    state = (
        "receives work units again"
        if member.status == "quarantined"
        else "was not quarantined, and now has no strikes"
    )
    print(f"{member.name} ({member.handle}) {state}{', and its credit is restored' * restore_credit}.")


def show_members(*, as_csv: bool, as_json: bool, output: Path | None) -> None:
    if as_json and (as_csv or output):
        raise UserError("Choose either --json or --csv.")
    if output and output.exists() and not output.read_bytes().startswith(format_csv(CSV_COLUMNS, [])):
        raise UserError(f"{output} exists, and is not an earlier list of members. Choose another --output.")
    with open_database(Settings.load()) as database:
        leaderboard = MemberRepository(database).get_leaderboard()
    if as_json:
        print(json.dumps([row.model_dump(mode="json") for row in leaderboard], indent=2))
    elif as_csv or output:
        content = format_csv(
            CSV_COLUMNS, ([_format_csv_value(value) for _, value in row] for row in leaderboard)
        )
        if output:
            write_atomically(output, content)
            print(f"Wrote {escape_line(output)}")
        elif sys.stdout.isatty():
            print(content.decode("utf-8-sig").replace("\r\n", "\n"), end="")
        else:  # a file or a pipe gets the exact bytes
            sys.stdout.buffer.write(content)
    elif leaderboard:
        _print_leaderboard(leaderboard)
    else:
        print("There are no members yet. `gradchord invite NAME` adds one.")


def _print_leaderboard(leaderboard: list[Credit]) -> None:
    name_counts = Counter(row.name for row in leaderboard)

    def format_row(row: Credit) -> tuple[object, ...]:
        name = row.name if name_counts[row.name] == 1 else f"{row.name} ({row.handle})"
        first, last = (
            f"{timestamp.astimezone():%b %d}" if timestamp else ""
            for timestamp in (row.first_at, row.last_at)
        )
        compute_time = timedelta(seconds=round(row.compute_seconds))
        totals = f"{row.units:,}", f"{row.samples:,}", compute_time
        return name, *totals, first, last, row.active_days, row.rejected_units

    headers = "member", "units", "samples", "computing", "first", "last", "days", "rejected"
    print_table(headers, map(format_row, leaderboard), align_right=True)
    for row in leaderboard:
        if row.status != "active":
            print(escape_line(f"{row.name} ({row.handle}) is {row.status}: {row.reason}."))


def _format_csv_value(value: object) -> object:
    """Use integer seconds and local times, which spreadsheets parse the same way in every locale."""
    if isinstance(value, datetime):
        return f"{value.astimezone():%Y-%m-%d %H:%M:%S}"
    return round(value) if isinstance(value, float) else value


def _load_gateway_config(database: Database) -> GatewayConfig:
    if gateway_config := GatewayConfig.load(database):
        return gateway_config
    raise UserError(
        "The cluster has never been opened to members. Run `gradchord up --public HOST` or `up --lan` first."
    )


def _sync_redis_users(settings: Settings, database: Database) -> None:
    """Apply the change without waiting for the coordinator. A stopped Redis has no users to update."""
    if not _load_gateway_config(database).shared_login:
        with (
            suppress(ServiceUnavailableError),
            closing(RedisAclManager(settings.get_broker_url())) as acl_manager,
        ):
            acl_manager.sync_users(MemberRepository(database).get_all().values())
