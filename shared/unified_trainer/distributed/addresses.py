"""Finds the addresses at which the machines of a run reach each other.

A machine's own name is no guide to that: Debian and Ubuntu resolve it to 127.0.1.1.
"""

import ipaddress
import os
import socket
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress

from unified_trainer.utils.errors import InputError

LOOPBACK = "127.0.0.1"
_ALL_INTERFACES = "[::]"
_SIOCGIFADDR = 0x8915
"""Linux's request for the IPv4 address of an interface."""


def is_loopback(host: str) -> bool:
    """Return whether a name or an address stands for the loopback interface on this machine."""
    try:
        return ipaddress.ip_address(_resolve(host)).is_loopback
    except OSError:
        return False


def listening_host(host: str, environment: Mapping[str, str] = os.environ) -> str:
    """Return where rank 0 listens for those that call `host`: only there, unless they could not reach it."""
    if not is_loopback(host):
        return host
    if "LOCAL_WORLD_SIZE" in environment:
        is_one_machine = environment["LOCAL_WORLD_SIZE"] == environment.get("WORLD_SIZE")
    elif "SLURM_STEP_NUM_NODES" in environment:
        is_one_machine = environment["SLURM_STEP_NUM_NODES"] == "1"
    else:
        is_one_machine = host in ("localhost", _resolve(host))
    return host if is_one_machine else _ALL_INTERFACES


def find_own_address(
    host: str, rank: int, processes: int, put: Callable[[str, str], object], get: Callable[[str], str]
) -> str:
    """Return this machine's address on the way to rank 0's `host`. All ranks call it, with a common store.

    Where that name stands for the loopback interface, another machine tells what it means there.
    """
    key = "unified_trainer/address_of_rank_0/{}".format
    try:
        target = _resolve(host)
        put(key(rank), target)
        if is_loopback(target):
            seen_by_others = (get(key(other)) for other in reversed(range(processes)))
            target = next((address for address in seen_by_others if not is_loopback(address)), LOOPBACK)
        with socket.socket(family_of(target), socket.SOCK_DGRAM) as probe:
            probe.connect((target, 1))  # This chooses a route, and sends nothing.
            return str(probe.getsockname()[0])
    except OSError as error:
        raise InputError(
            f"MASTER_ADDR is {host}, to which rank {rank} finds no way ({error}). Set it to an address of "
            "rank 0's machine that all machines reach."
        ) from None


def interface_with(address: str) -> str | None:
    """Return the name of the interface whose first IPv4 address this is. Only Linux is asked."""
    if sys.platform == "linux":
        import fcntl

        with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
            for _, name in socket.if_nameindex():
                with suppress(OSError):  # It has no such address.
                    answer = fcntl.ioctl(probe, _SIOCGIFADDR, os.fsencode(name).ljust(40, b"\0"))
                    if socket.inet_ntoa(answer[20:24]) == address:
                        return name
    return None


def family_of(address: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in address else socket.AF_INET


def _resolve(host: str) -> str:
    """Return an address of a host, in IPv4 if it has one."""
    found = socket.getaddrinfo(host.strip("[]"), None, type=socket.SOCK_DGRAM)
    return str(min(found, key=lambda entry: entry[0] != socket.AF_INET)[4][0])
