"""`join`: run a worker for a remote cluster, using an invite or local network discovery."""

import os
import sys
import time

lazy from celery.bin.celery import celery

from gradchord.config.errors import UserError
from gradchord.config.files import write_atomically
from gradchord.config.invite import INVITE_FILE_NAME, Invite, format_address
from gradchord.config.settings import Settings
from gradchord.tasks.gateway import GatewayClient
lazy from gradchord.tasks.discovery import discover_coordinators, request_membership


def join_cluster(
    invite_text: str | None,
    name: str | None,
    queue: str | None,
    variables: dict[str, object],
    *,
    ignore_saved_invite: bool,
) -> None:
    settings = Settings.load()
    if settings.broker_url:
        raise UserError("GRADCHORD_BROKER_URL names another cluster. Unset it to join by an invite.")
    if (invite_text or settings.invite) and (name or ignore_saved_invite):
        raise UserError(
            "--name and --anew apply only to a join request on the local network, without an invite."
        )
    invite = None if invite_text or ignore_saved_invite else load_invite(settings)
    if invite is None:
        invite = Invite.parse(invite_text) if invite_text else _request_invite(name)
        _save_invite(invite, settings)
    elif name:
        print("This machine is a member already. Add --anew to ask again under that name.")
    os.environ["GRADCHORD_INVITE"] = invite.text
    os.environ.update({f"GRADCHORD_{key}": str(value) for key, value in variables.items() if value})
    queue_arguments = ["-Q", queue] if queue else []
    # A worker that restarts itself reuses these arguments.
    sys.orig_argv[:] = [sys.executable, "-P", "-m", "gradchord.coordinator", "join", *queue_arguments]
    if invite_text and os.name == "posix":  # remove the secret from the arguments, which all users can read
        os.execv(sys.executable, sys.orig_argv)
    celery.main(["-A", "gradchord.tasks", "worker", *queue_arguments])


def load_invite(settings: Settings) -> Invite | None:
    """Return the invite in GRADCHORD_INVITE, or else the one that this machine last joined with."""
    invite_path = settings.home / INVITE_FILE_NAME
    text = settings.invite or (invite_path.read_text() if invite_path.exists() else None)
    return Invite.parse(text) if text else None


def _save_invite(invite: Invite, settings: Settings) -> None:
    """The saved invite may be the only copy, so replace it only after the new one has authenticated."""
    if (invite_path := settings.home / INVITE_FILE_NAME).exists() and invite_path.read_text() != invite.text:
        GatewayClient(invite).wait_for_session()
    write_atomically(invite_path, invite.text.encode(), private=True)


def _request_invite(name: str | None) -> Invite:
    print(
        "Looking for a coordinator on this network. Its owner starts it with `gradchord up --lan`.",
        flush=True,
    )
    while not (coordinators := discover_coordinators()):
        time.sleep(1)
    if len(coordinators) > 1:
        addresses = " and ".join(
            format_address(coordinator.host, coordinator.port) for coordinator in coordinators
        )
        raise UserError(f"There are coordinators at {addresses}. Ask your cluster's owner for an invite.")
    return request_membership(coordinators[0], name, lambda message: print(message, flush=True))
