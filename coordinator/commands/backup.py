"""`backup` and `restore`: the embedded database and bucket, in one file.

The archive contains a dump and the objects, not the servers' data directories, so it is portable.
"""

import os
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from zipfile import BadZipFile, ZipFile

from gradchord.config.embedded_servers import HOST, EmbeddedServerConfig
from gradchord.config.errors import ConflictError, GradchordError, UserError
from gradchord.config.files import sync_path, write_atomically
from gradchord.config.settings import Settings
from gradchord.config.terminal import escape_line
from gradchord.coordinator.bucket.object_store import ObjectStore
from gradchord.coordinator.commands.database import print_status
from gradchord.coordinator.postgres.database import Database
from gradchord.coordinator.servers.binaries import install_binaries
from gradchord.coordinator.servers.embedded import run_embedded_servers
from gradchord.coordinator.servers.postgres import ROLE
from gradchord.coordinator.servers.supervisor import supervise_home

BACKUP_FORMAT = b"gradchord backup 1"
DUMP_NAME = "database.dump"
OBJECTS_PREFIX = "objects/"
CODE_PREFIX = "code/"
DATA_DIRECTORIES = ("code", "garage", "postgres")
"""The subdirectories of GRADCHORD_HOME that cannot be regenerated."""


def create_backup(path: Path) -> None:
    """The home is locked throughout, so the database and the bucket are mutually consistent."""
    settings = _load_embedded_settings()
    if not (settings.home / "postgres").exists():
        raise UserError(f"{settings.home} holds no cluster to back up. Check GRADCHORD_HOME.")
    with ExitStack() as stack:
        archive = stack.enter_context(_create_archive(path))
        with _require_stopped_cluster(settings.home):
            stack.enter_context(run_embedded_servers(settings, print_status))
        temporary_path = Path(
            stack.enter_context(TemporaryDirectory(prefix="backup-", dir=settings.home)), "part"
        )
        _run_postgres_client(settings, "pg_dump", "--format=custom", f"--file={temporary_path}")
        archive.write(temporary_path, DUMP_NAME)
        store = ObjectStore(settings)
        for key in store.list_keys(""):
            store.get_file(key, temporary_path)
            archive.write(temporary_path, OBJECTS_PREFIX + key)
        for code_file in settings.home.glob("code/*"):
            archive.write(code_file, CODE_PREFIX + code_file.name)
    megabytes = path.stat().st_size / 1e6
    print(f"Wrote {escape_line(path)} ({megabytes:,.1f} MB). It holds secrets, so keep it private.")


def restore_backup(path: Path) -> None:
    """Restore into a staging directory first, so that a failure leaves GRADCHORD_HOME empty."""
    settings = _load_embedded_settings()
    home, staging_home = settings.home, settings.home / "restoring"
    with ExitStack() as stack:
        archive = stack.enter_context(_open_archive(path))
        with _require_stopped_cluster(home):
            stack.enter_context(supervise_home(home))
        if any((home / name).exists() for name in DATA_DIRECTORIES):
            raise UserError(f"{home} holds a cluster already. Restore into a new GRADCHORD_HOME.")
        _remove_staging_home(staging_home)
        stack.callback(_remove_staging_home, staging_home)
        staging_home.mkdir(mode=0o700)
        EmbeddedServerConfig.load(home).save(staging_home)
        _restore_archive(settings.model_copy(update={"home": staging_home}), archive)
        for name in filter(lambda name: (staging_home / name).exists(), DATA_DIRECTORIES):
            (staging_home / name).rename(home / name)
        sync_path(home)
    print(
        f"Restored {escape_line(path)} into {escape_line(home)}. "
        "`gradchord up` or `gradchord run --resume` continues its jobs."
    )


def _restore_archive(settings: Settings, archive: ZipFile) -> None:
    temporary_path = settings.home / "part"

    def extract_file(name: str) -> Path:
        with archive.open(name) as source, temporary_path.open("wb") as target:
            shutil.copyfileobj(source, target)
        return temporary_path

    with run_embedded_servers(settings, print_status):
        _run_postgres_client(
            settings, "pg_restore", "--single-transaction", "--no-owner", str(extract_file(DUMP_NAME))
        )
        with closing(Database(settings.get_database_url())) as database:
            database.migrate_schema()
        store = ObjectStore(settings)
        for name in archive.namelist():
            if name.startswith(OBJECTS_PREFIX):
                store.put_file(name.removeprefix(OBJECTS_PREFIX), extract_file(name))
            elif name.startswith(CODE_PREFIX):
                write_atomically(settings.home / "code" / Path(name).name, archive.read(name))
        store.flush()


def _remove_staging_home(staging_home: Path) -> None:
    if staging_home.exists():
        with supervise_home(staging_home):  # stops any servers left by a killed restore
            pass
        shutil.rmtree(staging_home)


def _load_embedded_settings() -> Settings:
    settings = Settings.load()
    if settings.database_url or not settings.embeds_s3:
        raise UserError(
            "Backups cover only the embedded database and bucket, but GRADCHORD_DATABASE_URL or "
            "GRADCHORD_S3_BUCKET is set. Unset it, or use that server's own tools."
        )
    return settings


@contextmanager
def _require_stopped_cluster(home: Path) -> Iterator[None]:
    try:
        yield
    except ConflictError:
        raise UserError(f"{home} is in use. Stop its `up` or `run` first; the jobs continue later.") from None


@contextmanager
def _create_archive(path: Path) -> Iterator[ZipFile]:
    """A ZIP index is written last, so an archive truncated by a power loss is detected as damaged."""
    try:
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    except FileExistsError:
        raise UserError(f"{path} exists. Choose another name.") from None
    try:
        with os.fdopen(descriptor, "wb") as file, ZipFile(file, "w", strict_timestamps=False) as archive:
            yield archive
            archive.comment = BACKUP_FORMAT
        sync_path(path)
    except BaseException as error:
        path.unlink()
        if isinstance(error, OSError):
            raise GradchordError(f"Cannot write the backup {path}: {error.strerror}.") from error
        raise


@contextmanager
def _open_archive(path: Path) -> Iterator[ZipFile]:
    try:
        with ZipFile(path) as archive:
            if archive.comment != BACKUP_FORMAT or DUMP_NAME not in archive.namelist():
                raise UserError(f"{path} is not a backup that this version of gradchord can read.")
            yield archive
    except BadZipFile as error:
        raise UserError(f"{path} is damaged, or is not a backup: {error}.") from None


def _run_postgres_client(settings: Settings, program: str, *arguments: str) -> None:
    embedded = EmbeddedServerConfig.load(settings.home)
    connection_options = (
        f"--host={HOST}",
        f"--port={embedded.postgres_port}",
        f"--username={ROLE}",
        "--dbname=postgres",
    )
    result = subprocess.run(
        [install_binaries(print_status) / program, *connection_options, *arguments],
        env={"PGPASSWORD": embedded.postgres_password},
        capture_output=True,
        text=True,
    )
    if result.returncode != 0:
        raise GradchordError(f"{program} failed: {' '.join(result.stderr.split())[:500]}")
