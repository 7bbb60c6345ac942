"""An isolated LAN of network namespaces, whose members accept no inbound connections. Requires root."""

import socket
import subprocess
import time
from contextlib import ExitStack, contextmanager
from functools import partial

from benchmarks.testbed.namespaces import create_namespace
from gradchord.coordinator.servers import nginx
from gradchord.coordinator.servers.binaries import install_binaries
from tests.support.processes import BIN, ManagedProcess, build_environment, id_counter

HUB_ADDRESS = "10.78.0.1"
SO_SNDBUFFORCE = 32
FIREWALL = """
table inet filter {
    chain input {
        type filter hook input priority 0; policy drop;
        ct state established,related accept
        udp dport 5353 accept
    }
}
"""


class Lan:
    def __init__(self, hub, hosts):
        self.hub, self.hosts = hub, hosts

    def run_join_command(self, cluster, host, *arguments):
        """Run `gradchord join` in a new interpreter, with an empty home."""
        command = ["/usr/bin/env", "ip", "netns", "exec", self.hosts[host].name, BIN / "gradchord", "join"]
        home = cluster.directory / f"member-{next(id_counter)}"
        cluster.workers.append(
            ManagedProcess([*command, *arguments], cluster.directory, build_environment(home))
        )
        return cluster.workers[-1]

    def set_address(self, host, address):
        """Replace the host's IP address, as a change of Wi-Fi network does."""
        self.hosts[host].run("ip -4 address flush dev eth0", f"ip address add {address}/24 dev eth0")

    def simulate_outage(self, host, seconds):
        """Remove the host's IP address for `seconds`, as a Wi-Fi outage does."""
        self.hosts[host].run("ip -4 address flush dev eth0")
        time.sleep(seconds)
        self.set_address(host, _get_address(host))

    def saturate_uplink(self, host, seconds):
        """Saturate a 2 Mbit/s uplink, so that every other packet is queued for seconds."""
        self.hosts[host].run("tc qdisc add dev eth0 root tbf rate 2mbit burst 4k latency 10s")
        with self.hosts[host].inside(), socket.socket(type=socket.SOCK_DGRAM) as udp_socket:
            udp_socket.setsockopt(socket.SOL_SOCKET, SO_SNDBUFFORCE, 1_000_000)  # sets the queue's length
            for _ in range(seconds * 250_000 // 1400):
                udp_socket.sendto(bytes(1400), (HUB_ADDRESS, 9))
        self.hosts[host].run("tc qdisc del dev eth0 root")

    def list_local_ports(self, host):
        """The local port of each established TCP connection."""
        with self.hosts[host].inside():
            output = subprocess.check_output(["ss", "--tcp", "--numeric", "--no-header"], text=True)
        return {line.split()[3].rpartition(":")[2] for line in output.splitlines() if "ESTAB" in line}

    def blackhole_connections(self, host):
        """Drop the open connections' packets without closing them, as an expired NAT entry does."""
        ports = ",".join(self.list_local_ports(host))
        self.hosts[host].run(f"nft insert rule inet filter input tcp dport {{{ports}}} drop")

    def add_member(self, cluster, host, name, inject_fault=None):
        """Start a member's worker as a fork, which is faster than `gradchord join`."""
        return cluster.add_member(
            cluster.create_invite(name),
            inject_fault=partial(_enter_namespace, self.hosts[host], inject_fault),
        )


def _get_address(host):
    return f"10.78.0.{host + 10}"


def _enter_namespace(host, inject_fault):
    host.enter()
    if inject_fault:
        inject_fault()


@contextmanager
def open_local_network(members):
    """Move this thread to the hub's namespace. Enter before the first fork, so that forks inherit it."""
    for packages in (), (nginx.PACKAGES,):
        install_binaries(print, *packages)
    with ExitStack() as stack:
        hub = stack.enter_context(create_namespace("hub"))
        hub.run("ip link set lo up", "ip link add lan type bridge mcast_snooping 0", "ip link set lan up")
        hub.run(f"ip address add {HUB_ADDRESS}/24 dev lan")
        hosts = [stack.enter_context(create_namespace(f"member{index}")) for index in range(members)]
        for index, host in enumerate(hosts):
            hub.run(f"ip link add port{index} type veth peer name eth0 netns {host.name}")
            hub.run(f"ip link set port{index} master lan up")
            host.run(
                "ip link set lo up",
                f"ip address add {_get_address(index)}/24 dev eth0",
                "ip link set eth0 up",
            )
            with host.inside():
                subprocess.run(["nft", "-f", "-"], input=FIREWALL, text=True, check=True)
        with hub.inside():
            yield Lan(hub, hosts)
