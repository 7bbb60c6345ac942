"""Selecting the account for PostgreSQL, which refuses to run as root or as a uid without a passwd entry."""

import os
import subprocess
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
lazy import pwd  # not on Windows

from gradchord.config.errors import UserError

NOBODY_ID = 65534

# Keeps CAP_DAC_OVERRIDE, to traverse root's private directories. Without the secure bit, access(2)
# would ignore the capability, and PostgreSQL would not find its own binaries.
SETPRIV_COMMAND = (
    "setpriv",
    f"--reuid={NOBODY_ID}",
    f"--regid={NOBODY_ID}",
    "--clear-groups",
    "--inh-caps=-all,+dac_override",
    "--ambient-caps=+dac_override",
    "--securebits=+no_setuid_fixup",
    "--no-new-privs",
)
# Maps the current user to nobody, which needs no privilege where user namespaces are allowed.
UNSHARE_COMMAND = ("unshare", "--user", f"--map-user={NOBODY_ID}", f"--map-group={NOBODY_ID}")


@dataclass(frozen=True)
class Account:
    launcher: tuple[str, ...]
    uid: int

    def take_ownership(self, directory: Path) -> None:
        """PostgreSQL must own its data directory, which may belong to root after a copy or a restore."""
        if directory.stat().st_uid != self.uid:
            # `directory` is last, so that the next call repeats an interrupted pass.
            for path in [*directory.rglob("*"), directory]:
                os.chown(path, self.uid, -1, follow_symlinks=False)


def find_postgres_account(directory: Path) -> Account:
    """Return an account that PostgreSQL accepts and that can write to the private `directory`."""
    if (uid := os.geteuid()) != 0:
        with suppress(KeyError):  # as under `docker run --user 1234`
            return Account((), pwd.getpwuid(uid).pw_uid)
    errors = []
    for account in Account(SETPRIV_COMMAND, NOBODY_ID), Account(UNSHARE_COMMAND, uid):
        try:
            result = subprocess.run(
                [*account.launcher, "test", "-w", directory], capture_output=True, text=True
            )
        except OSError as error:
            errors.append(f"{account.launcher[0]}: {error.strerror}")
            continue
        if result.returncode == 0:
            return account
        errors.append(result.stderr.strip().partition("\n")[0] or f"{account.launcher[0]}: no access")
    user = "root" if uid == 0 else f"uid {uid}, which has no name"
    raise UserError(
        f"PostgreSQL refuses to run as {user}, and changing user failed ({'; '.join(errors)}). "
        "Run as an ordinary user, install util-linux, or set GRADCHORD_DATABASE_URL."
    )
