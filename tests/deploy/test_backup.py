"""A backup restores into a new home, and neither command overwrites anything."""

import json
import shutil
import signal
import stat
from contextlib import closing
from zipfile import ZipFile

from gradchord.config.invite import Invite
from gradchord.tasks.gateway import GatewayClient
from tests.support.service import ServiceProcess, get_loopback_flags, run_service


def test_restored_job_resumes_in_a_new_home(launch, tmp_path):
    file, flags = tmp_path / "cluster.backup", get_loopback_flags()
    (tmp_path / "old").mkdir()
    with run_service(*flags, directory=tmp_path / "old") as old:
        invite = old.create_invite("Ada", "--own")
        old.add_worker("-Q", "cpu")
        assert "is in use" in old.start_command("backup", file).wait(2).output
        assert not file.exists()
        fixed = {"batches_per_work_unit": 4, "num_workunits_per_update": 1}
        job = {"model": "mlp", "dataset": "synthetic", "distributed": fixed, "hyperparameters": {"epochs": 1}}
        before = old.wait_for_iterations(job_id := old.submit(job))
        old.up_process.send_signal(signal.SIGTERM)
        old.up_process.wait()

        old.start_command("backup", file).wait()
        content = file.read_bytes()
        assert stat.S_IMODE(file.stat().st_mode) == 0o600
        assert "exists" in old.start_command("backup", file).wait(2).output
        assert file.read_bytes() == content
        assert "holds a cluster already" in old.start_command("restore", file).wait(2).output
    shutil.rmtree(tmp_path / "old")

    with ZipFile(file) as archive:
        middle_of_last = archive.infolist()[-1].header_offset + 30 + len(archive.namelist()[-1]) + 10
    damaged = bytearray(content)
    damaged[middle_of_last] ^= 1
    for broken in content[:-100], damaged:
        (tmp_path / "broken").write_bytes(broken)
        assert "is damaged" in launch("coordinator", "restore", "broken").wait(2).output
        assert not [path for path in tmp_path.glob("home/*") if path.is_dir()]

    launch("coordinator", "restore", file).wait()
    with closing(ServiceProcess(tmp_path, *flags)) as new:
        restored = new.start().get_job(job_id)
        assert restored["iteration"] >= before["iteration"] and restored["status"] != "COMPLETED"
        assert "is in use" in new.start_command("restore", file).wait(2).output
        assert GatewayClient(Invite.parse(invite)).fetch_session().name == "Ada"
        new.add_worker("-Q", "cpu")
        new.wait_for_completion(job_id)
    [summary] = [json.loads(path.read_text()) for path in tmp_path.rglob("summary.json")]
    assert summary["samples_seen"] == summary["dataset_size"]


def test_invalid_input_is_rejected_with_its_cause(launch, tmp_path):
    assert "no cluster" in launch("coordinator", "backup", "new").wait(2).output
    assert "own tools" in launch("coordinator", "backup", "new", GRADCHORD_S3_BUCKET="mine").wait(2).output
    assert "No such file" in launch("coordinator", "restore", "new").wait(2).output
    ZipFile(tmp_path / "photos.zip", "w").close()
    assert "not a backup" in launch("coordinator", "restore", "photos.zip").wait(2).output
