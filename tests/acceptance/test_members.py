"""Inviting members, joining through the gateway on loopback, credit, and revocation."""

import csv
import io
import json
import signal
import sys
from contextlib import closing

import psutil
import pytest
import redis

from gradchord.config.invite import Invite
from gradchord.coordinator.servers.pid_file import PidFile
from gradchord.tasks import broker
from gradchord.tasks.gateway import GatewayClient
from tests.acceptance.job_specs import ENDLESS_JOB, SYNTHETIC_SAMPLE_COUNT
from tests.acceptance.member_credit import get_credit, wait_for_more_credit
from tests.support.processes import ROOT, ManagedProcess, build_environment
from tests.support.service import ServiceProcess, get_loopback_flags

JOB = {"model": {"name": "mlp", "width": 32}, "dataset": "synthetic", "hyperparameters": {"epochs": 3}}
TOTAL_SAMPLES = 3 * SYNTHETIC_SAMPLE_COUNT


@pytest.fixture
def service(gateway_service):
    return gateway_service


def parse_csv(text):
    return list(csv.DictReader(io.StringIO(text.removeprefix("\ufeff"))))


def test_roster_members_join_and_earn_credit(service):
    roster_path, invites_path = service.directory / "class.csv", service.directory / "invites.csv"
    roster_path.write_text('Student,ID\n    Points Possible,\n"Ünal, Zoë",7\n=1+1,8\n', encoding="utf-8-sig")
    service.start_command("invite", "--roster", roster_path).wait()
    invite, other_invite = (row["invite"] for row in parse_csv(invites_path.read_text("utf-8")))
    assert "exists" in service.start_command("invite", "--roster", roster_path).wait(2).output
    repeated_output = (
        service.start_command("invite", "--roster", roster_path, "--output=again.csv").wait().output
    )
    assert "2 were members already" in repeated_output
    assert invites_path.stat().st_mode & 0o077 == 0

    home = service.directory / "zoe"
    worker = service.start_command(
        "join", "--exit-when-done", "--threads=1", home=home, GRADCHORD_INVITE=invite
    )
    service.workers.append(worker)
    service.add_member(other_invite)
    service.wait_for_workers(2)
    pasted_invite = f"“{invite[:50]}\n{invite[50:]}”."
    assert "FAIL" not in service.start_command("doctor", pasted_invite, home=home).wait().output
    assert "FAIL" not in service.start_command("doctor").wait().output
    job = service.wait_for_completion(service.submit(JOB))
    worker.wait()

    rows = parse_csv(service.start_command("members", "--csv").wait().output)
    assert {row["name"] for row in rows} == {"Ünal, Zoë", "'=1+1"}
    assert sum(int(row["samples"]) for row in rows) == TOTAL_SAMPLES
    assert {(row["active_days"], row["rejected_units"], row["status"]) for row in rows} == {
        ("1", "0", "active")
    }
    assert f"Credit of Ünal, Zoë: {get_credit(service, 'unal-zoe').units} units" in worker.output
    assert job["metrics"]["accuracy"] > 0.8 and job["metrics"]["loss"] > 0
    for file_name, exit_status in ("grades.csv", 0), ("grades.csv", 0), ("invites.csv", 2):
        service.start_command("members", "--csv", "--output", file_name).wait(exit_status)
    assert "--roster" in service.start_command("invite", roster_path).wait(2).output
    assert "Ünal, Zoë" in service.start_command("members").wait().output
    secret = Invite.parse(invite).secret
    assert secret not in worker.output + service.up_process.output + str(
        service.execute_sql("SELECT * FROM members")
    )

    job_path = f"/api/jobs/{job['id']}"
    assert service.send_request("GET", job_path, token=secret).json()["output"] == ""
    leaderboard = service.send_request("GET", "/api/members", token=secret).json()["items"]
    assert sorted(row["student_id"] for row in leaderboard) == ["", "7"]
    log_entries = service.send_request("GET", f"{job_path}/logs", token=secret).json()["items"]
    assert {entry["source"].partition("+")[0] for entry in log_entries} == {"unal-zoe"}
    for method, path in ("POST", "/api/jobs"), ("DELETE", job_path), ("POST", "/api/sweeps"):
        assert service.send_request(method, path, JOB, token=secret).status == 403


def test_member_survives_server_restarts_until_revoked(service):
    invite, home = service.create_invite("Bo"), service.directory / "bo"
    service.workers.append(worker := service.start_command("join", home=home, GRADCHORD_INVITE=invite))
    service.submit(ENDLESS_JOB)
    for server in "redis", "nginx":
        wait_for_more_credit(service, "bo")
        psutil.Process(PidFile.load(service.settings.home).entries[server].pid).kill()
        service.up_process.wait_for_output(f"Restarted {server}")
    wait_for_more_credit(service, "bo")

    gateway = GatewayClient(Invite.parse(invite))
    with broker.connect_redis(gateway.fetch_session().broker_url, gateway) as member_redis:
        member_redis.ping()
        service.start_command("revoke", "bo").wait()
        with pytest.raises(redis.AuthenticationError):
            member_redis.ping()
    assert "revoked" in worker.wait(2).output
    assert "FAIL  member" in service.start_command("doctor", invite, home=home).wait(1).output
    assert "member already" in service.start_command("invite", "Bo").wait(2).output
    renewed_worker = service.add_member(service.create_invite("Bo", "--renew"))
    wait_for_more_credit(service, "bo")
    renewed_worker.send_signal(signal.SIGTERM)
    assert "RESTORE" not in renewed_worker.wait().output  # kombu's failure to requeue unacknowledged messages


def test_example_notebook_worker_appears_in_documented_query(service):
    cells = json.loads((ROOT / "examples" / "worker.ipynb").read_text())["cells"]
    code = "\n".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code")
    env = build_environment(service.directory / "notebook", GRADCHORD_INVITE=service.create_invite("Jo"))
    service.workers.append(notebook := ManagedProcess([sys.executable, "-c", code], service.directory, env))
    service.wait_for_completion(service.submit(JOB))
    assert f"{TOTAL_SAMPLES:,} samples" in notebook.wait().output.splitlines()[-1]
    query = (ROOT / "docs" / "instructors.md").read_text().partition("```sql")[2].partition("```")[0]
    assert "Jo" in dict(service.execute_sql(query))


def test_redis_without_acl_requires_shared_login(local_cluster, tmp_path):
    local_cluster.redis.execute_command("ACL SETUSER hosted on >hosted ~* &* +@all -acl")
    address = local_cluster.settings.get_broker_url().partition("@")[2].removesuffix("/0")
    broker_url, flags = f"redis://hosted:hosted@{address}/3", get_loopback_flags()
    with closing(
        ServiceProcess(tmp_path, *flags, "--shared-login", GRADCHORD_BROKER_URL=broker_url)
    ) as service:
        assert "With --shared-login" in service.start_command("up", "--no-flower", *flags).wait(2).output
        service.start().add_member(service.create_invite("Flo"), GRADCHORD_BROKER_URL="")
        service.wait_for_completion(service.submit(JOB))
        assert get_credit(service, "flo").samples == TOTAL_SAMPLES
