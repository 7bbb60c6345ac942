"""Join requests from workers that discovered the coordinator on the local network and await approval."""

import re
import secrets
from datetime import timedelta

from sqlalchemy import func, select
from sqlalchemy.dialects.postgresql import insert

from gradchord.config.errors import ConflictError, NotFoundError
from gradchord.config.invite import derive_approval_code, hash_secret
from gradchord.coordinator.postgres.database import Database
from gradchord.coordinator.postgres.members import Person, insert_member, lock_members
from gradchord.coordinator.postgres.tables import join_requests

MAX_JOIN_REQUESTS = 200
IS_UNEXPIRED = join_requests.c.asked_at > func.now() - timedelta(minutes=15)


class JoinRequestRepository:
    def __init__(self, database: Database) -> None:
        self._database = database

    def add_request(self, person: Person, digest: str) -> str:
        """Return the nonce from which the approval code is derived."""
        nonce = secrets.token_hex(16)
        with self._database.transaction() as connection:
            connection.execute(join_requests.delete().where(~IS_UNEXPIRED))
            request_count = connection.execute(select(func.count()).select_from(join_requests)).scalar_one()
            if request_count >= MAX_JOIN_REQUESTS:
                raise ConflictError(
                    f"Too many join requests await approval; the limit is {MAX_JOIN_REQUESTS}."
                )
            statement = insert(join_requests).values(digest=digest, name=person.name, nonce=nonce)
            if not connection.execute(
                statement.on_conflict_do_nothing().returning(join_requests.c.nonce)
            ).first():
                raise ConflictError("A join request with this secret already exists.")
        return nonce

    def get_approval_code(self, secret: str, fingerprint: str) -> tuple[str, str] | None:
        """Return the requester's name and approval code on the first call with `secret`, then None."""
        request_filter = join_requests.c.digest == hash_secret(secret)
        with self._database.transaction() as connection:
            row = connection.execute(select(join_requests).where(request_filter, IS_UNEXPIRED)).first()
            if row is None:
                raise NotFoundError("No pending join request matches this secret.")
            if row.code:
                return None
            code = derive_approval_code(fingerprint, secret, row.nonce)
            connection.execute(join_requests.update().where(request_filter).values(code=code))
        return row.name, code

    def list_pending(self) -> list[tuple[str, str]]:
        query = select(join_requests.c.name, join_requests.c.code).where(
            IS_UNEXPIRED, join_requests.c.code.is_not(None)
        )
        with self._database.transaction() as connection:
            return [(row.name, row.code) for row in connection.execute(query.order_by("asked_at"))]

    def approve_request(self, code: str, name: str | None, *, own: bool) -> str:
        """Return the new member's handle."""
        digits = re.sub(r"\D", "", code)
        statement = join_requests.delete().where(
            IS_UNEXPIRED, join_requests.c.code == f"{digits[:3]}-{digits[3:]}"
        )
        with self._database.transaction() as connection:
            existing_members = lock_members(connection)
            rows = connection.execute(statement.returning(join_requests)).all()
            if len(rows) != 1 or any(member.digest == rows[0].digest for member in existing_members):
                raise NotFoundError(
                    f"The code {code} matches no single pending join request. `gradchord approve` lists them."
                )
            handles = {member.handle for member in existing_members}
            return insert_member(connection, Person(name or rows[0].name), rows[0].digest, own, handles)
