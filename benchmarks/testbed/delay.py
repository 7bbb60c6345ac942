"""A delay line for kernels without netem: a script that echoes a TUN device's packets after a delay."""

import fcntl
import os
import select
import struct
import sys
import time
from collections import deque

TUNSETIFF = 0x400454CA
IFF_TUN, IFF_NO_PI = 0x0001, 0x1000


def echo_packets(device: str, delay_seconds: float) -> None:
    tun = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(tun, TUNSETIFF, struct.pack("16sH22x", device.encode(), IFF_TUN | IFF_NO_PI))
    pending: deque[tuple[float, bytes]] = deque()
    while True:
        timeout = max(0.0, pending[0][0] - time.monotonic()) if pending else None
        if select.select([tun], [], [], timeout)[0]:
            packet = os.read(tun, 65_536)
            pending.append((time.monotonic() + delay_seconds, packet))
        while pending and pending[0][0] <= time.monotonic():
            os.write(tun, pending.popleft()[1])


if __name__ == "__main__":
    echo_packets(sys.argv[1], float(sys.argv[2]))
