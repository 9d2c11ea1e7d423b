"""Two network namespaces, joined by a veth pair, that stand for two machines with a shared disk."""

import shutil
import socket
import subprocess
import uuid
from contextlib import ExitStack, contextmanager

import pytest

from ranks import running

ADDRESSES = ("10.77.0.1", "10.77.0.2")
FIRST = "first-machine"
"""The name of the first machine, which on that one stands for loopback, as on Debian."""


def ip(*arguments):
    subprocess.run(["ip", *arguments], check=True, capture_output=True, text=True)


class Machines:
    def __init__(self, folder):
        self.folder = folder
        self.names = [f"unified-trainer-{uuid.uuid4().hex[:8]}" for _ in ADDRESSES]
        self.logs = [folder / f"machine-{number}.log" for number in range(2)]

    @contextmanager
    def running(self, *commands):
        """Run a command on each machine, which has a /etc/hosts of its own."""
        with ExitStack() as stack:
            processes = []
            for number, command in enumerate(commands):
                first = ADDRESSES[0] if number else "127.0.1.1"
                hosts = self.folder / f"hosts-{number}"
                hosts.write_text(f"127.0.0.1 localhost\n127.0.1.1 {socket.gethostname()}\n{first} {FIRST}\n")
                # `ip netns exec` gives the command mounts of its own.
                script = 'mount --bind "$0" /etc/hosts && exec "$@"'
                inside = ["ip", "netns", "exec", self.names[number], "sh", "-c", script, hosts, *command]
                processes.append(stack.enter_context(running(inside, self.logs[number])))
            yield processes

    def cut_the_link(self):
        ip("-n", self.names[1], "link", "set", "wire", "down")

    def bytes_sent(self):
        command = ["ip", "netns", "exec", self.names[1], "cat", "/sys/class/net/wire/statistics/tx_bytes"]
        return int(subprocess.check_output(command))

    def output(self):
        return "\n".join(log.read_text() for log in self.logs)


@contextmanager
def two_machines(folder):
    if not shutil.which("ip"):
        pytest.skip("needs iproute2")
    machines = Machines(folder)
    one, other = machines.names
    with ExitStack() as stack:
        try:
            for name in machines.names:
                ip("netns", "add", name)
                stack.callback(ip, "netns", "delete", name)
            ip("-n", one, "link", "add", "wire", "type", "veth", "peer", "name", "wire", "netns", other)
        except subprocess.CalledProcessError as error:
            pytest.skip(f"needs the right to make network namespaces and a veth pair: {error.stderr.strip()}")
        for name, address in zip(machines.names, ADDRESSES, strict=True):
            ip("-n", name, "address", "add", f"{address}/24", "dev", "wire")
            for link in ("lo", "wire"):
                ip("-n", name, "link", "set", link, "up")
        yield machines
