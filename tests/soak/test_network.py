"""Discovery, reconnection and encryption between network namespaces. Needs root, nftables and tcpdump."""

import re
import signal
import sys
import time

import psutil
import pytest

from gradchord.config.embedded_servers import EmbeddedServerConfig
from gradchord.config.invite import Invite
from tests.support.lan import HUB_ADDRESS, open_local_network
from tests.support.processes import ROOT, ManagedProcess, build_environment, wait_until
from tests.support.service import run_service

ENDLESS_JOB = {"model": "mlp", "dataset": "synthetic", "hyperparameters": {"epochs": 100_000}}


@pytest.mark.soak
@pytest.mark.timeout(600)
def test_workers_survive_network_changes_and_traffic_is_encrypted(tmp_path):
    """It runs in a separate process, so that the fork server starts in the hub's namespace."""
    environment = build_environment(tmp_path, PYTHONPATH=str(ROOT))
    print(ManagedProcess([sys.executable, "-m", __name__], tmp_path, environment).wait(0, 500).output)


def wait_for_more_credit(service, workers, event_description):
    """Three more units for each member, since a result may have been in transit during the event."""
    query, started_at = "SELECT handle, units FROM leaderboard", time.monotonic()
    initial_counts = dict(service.execute_sql(query))
    try:
        wait_until(
            lambda: all(units >= initial_counts[handle] + 3 for handle, units in service.execute_sql(query))
        )
    except AssertionError:
        print(
            *(process.output for process in (*workers, service.up_process)),
            service.call_api("/api/cluster/workers"),
        )
        raise
    print(f"Both members earned credit {time.monotonic() - started_at:.1f} s after {event_description}.")


def approve_join_request(service, worker):
    worker.wait_for_output("gradchord approve")
    code = re.search(r"approve (\d+-\d+)", worker.output)[1]
    service.up_process.wait_for_output(f"'shelf' asks to join. If its screen shows {code}")
    assert f"{code}  shelf" in service.start_command("approve").wait().output
    wrong_code = f"{(int(code.replace('-', '')) + 1) % 10**6:06}"
    service.start_command("approve", wrong_code).wait(2)
    assert service.execute_sql("SELECT handle FROM members") == [("ada",)]
    service.start_command("approve", code).wait()


def assert_traffic_is_encrypted(service, invite, traffic):
    server_config = EmbeddedServerConfig.load(service.settings.home).model_dump()
    saved_invites = [path.read_text() for path in service.directory.glob("member-*/invite")]
    secrets = [value for value in server_config.values() if isinstance(value, str)]
    secrets += [Invite.parse(text).secret for text in (invite, *saved_invites)]
    assert len(traffic) > 10**6 and len(secrets) > 8
    for plaintext in *secrets, "X-Amz", "BRPOP", "Bearer", "job_id":
        assert plaintext.encode() not in traffic, plaintext


def main():
    with open_local_network(2) as lan, run_service("--lan") as service:
        tcpdump_command = ["/usr/bin/env", "tcpdump", "-i", "lan", "-U", "-Z", "root", "-w", "capture"]
        tcpdump = ManagedProcess(tcpdump_command, service.directory, build_environment(service.directory))
        service.workers.append(tcpdump)
        tcpdump.wait_for_output("listening on")
        service.submit(ENDLESS_JOB)

        invited_worker = lan.run_join_command(
            service, 0, invite := service.create_invite("Ada"), "--threads=1"
        )
        discovering_worker = lan.run_join_command(service, 1, "--name=shelf", "--threads=1")
        workers = invited_worker, discovering_worker
        approve_join_request(service, discovering_worker)
        wait_for_more_credit(service, workers, "the approval")
        command_line = psutil.Process(invited_worker.process.pid).cmdline()
        assert not any("gradchord+lan" in argument for argument in command_line)
        assert "FAIL" not in service.start_command("doctor").wait().output

        connections = psutil.net_connections("tcp")
        listening_addresses = {each.laddr for each in connections if each.status == psutil.CONN_LISTEN}
        assert [port for host, port in listening_addresses if host != "127.0.0.1"] == [7443]

        initial_ports = lan.list_local_ports(0)
        lan.saturate_uplink(0, seconds=20)
        lan.simulate_outage(0, seconds=5)
        wait_for_more_credit(service, workers, "congestion and an outage")
        assert initial_ports <= lan.list_local_ports(0), invited_worker.output
        assert "Aborted a unit" not in invited_worker.output

        lan.hub.run(f"ip address del {HUB_ADDRESS}/24 dev lan", "ip address add 10.78.0.2/24 dev lan")
        wait_for_more_credit(service, workers, "the coordinator's address changed")
        assert all("The coordinator is now at 10.78.0.2" in worker.output for worker in workers)

        lan.set_address(0, "10.78.0.99")
        wait_for_more_credit(service, workers, "a member's address changed")
        invited_worker.send_signal(signal.SIGSTOP)
        lan.blackhole_connections(0)
        time.sleep(5)
        invited_worker.send_signal(signal.SIGCONT)
        wait_for_more_credit(service, workers, "a member resumed from suspension")
        assert "@10.78.0.2:" in service.create_invite("Bo")
        assert not any("Traceback" in worker.output for worker in workers)

        tcpdump.send_signal(signal.SIGINT)
        tcpdump.wait()
        assert_traffic_is_encrypted(service, invite, (service.directory / "capture").read_bytes())


if __name__ == "__main__":
    main()
