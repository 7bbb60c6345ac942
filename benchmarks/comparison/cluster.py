"""A hub and its workers, connected by a router. No host has an external route."""

import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from benchmarks.comparison.environment import ROOT
from benchmarks.comparison.results import Usage
from benchmarks.comparison.scenarios import Scenario
from benchmarks.testbed import delay
from benchmarks.testbed.cgroups import Cgroup, create_cgroup
from benchmarks.testbed.namespaces import Namespace, create_namespace

SUBNET = "10.77"
INTERFACE = "eth0"


@dataclass(frozen=True)
class Host:
    name: str
    address: str
    namespace: Namespace
    cgroup: Cgroup

    def start(
        self, command: Sequence[str | Path], env: Mapping[str, str], log: Path
    ) -> subprocess.Popen[bytes]:
        with self.namespace.inside(), log.open("wb") as output:
            process = subprocess.Popen(
                command, env=env, cwd=ROOT, stdin=subprocess.DEVNULL, stdout=output, stderr=output
            )
        self.cgroup.add_process(process.pid)
        return process

    def get_usage(self) -> Usage:
        """Return the cumulative usage. Byte counts include packet headers."""
        with self.namespace.inside():
            lines = Path("/proc/thread-self/net/dev").read_text().splitlines()
        fields = next(process for process in lines if f"{INTERFACE}:" in process).partition(":")[2].split()
        return Usage(self.cgroup.get_cpu_seconds(), int(fields[8]), int(fields[0]))


@dataclass(frozen=True)
class Cluster:
    scenario: Scenario
    hub: Host
    workers: list[Host]

    def apply_cpu_limits(self) -> None:
        """Apply the workers' CPU quotas. Until then they are unlimited, to shorten startup."""
        for worker, cores in zip(self.workers, self.scenario.worker_cores, strict=True):
            worker.cgroup.set_cpu_limit(cores)

    def kill_processes(self) -> None:
        for host in (*self.workers, self.hub):
            host.cgroup.kill_processes()


@contextmanager
def build_cluster(scenario: Scenario) -> Iterator[Cluster]:
    with ExitStack() as stack:
        router = stack.enter_context(create_namespace("router"))
        for devices in "all", "default":  # delayed packets re-enter through another device
            router.set_sysctl(f"ipv4/conf/{devices}/rp_filter", 0)
        router.set_sysctl("ipv4/ip_forward", 1)
        hosts = []
        for index in range(1 + len(scenario.worker_cores)):
            name = f"worker{index}" if index else "hub"
            host_namespace, group = (
                stack.enter_context(create_namespace(name)),
                stack.enter_context(create_cgroup(name)),
            )
            hosts.append(Host(name, f"{SUBNET}.{index}.2", host_namespace, group))
            _connect_host(hosts[-1], router, gateway=f"{SUBNET}.{index}.1")
        hub, *workers = hosts

        for worker in workers:
            if scenario.mbits:
                _limit_bandwidth(worker.namespace, INTERFACE, scenario.mbits[0])
                _limit_bandwidth(router, worker.name, scenario.mbits[1])
        if scenario.round_trip_ms:
            stack.enter_context(_delay_packets(router, hosts, scenario.round_trip_ms / 2000))
        yield Cluster(scenario, hub, workers)


def _connect_host(host: Host, router: Namespace, gateway: str) -> None:
    router.run(
        f"ip link add {host.name} type veth peer name {INTERFACE} netns {host.namespace.name}",
        f"ip address add {gateway}/24 dev {host.name}",
        f"ip link set {host.name} up",
    )
    host.namespace.run(
        "ip link set lo up",
        f"ip address add {host.address}/24 dev {INTERFACE}",
        f"ip link set {INTERFACE} up",
        f"ip route add {SUBNET}.0.0/16 via {gateway}",
    )


def _limit_bandwidth(host_namespace: Namespace, device: str, mbits: float) -> None:
    burst = max(3200, round(mbits * 500))  # 4 ms at this rate, and at least two packets
    host_namespace.run(f"tc qdisc add dev {device} root tbf rate {mbits}mbit burst {burst} latency 100ms")


@contextmanager
def _delay_packets(router: Namespace, hosts: list[Host], seconds: float) -> Iterator[None]:
    """Route all forwarded packets through a delay line."""
    router.run(
        "ip tuntap add delay mode tun",
        "ip link set delay txqueuelen 10000 up",
        "ip route add default dev delay table 100",
        *(f"ip rule add iif {host.name} lookup 100" for host in hosts),
    )
    with router.inside():
        process = subprocess.Popen([sys.executable, delay.__file__, "delay", str(seconds)])
    try:
        yield
    finally:
        process.kill()
        process.wait()
