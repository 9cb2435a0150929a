"""Chooses the network interface for a gloo group.

Left alone, gloo listens on whatever the host name resolves to, often 127.0.1.1, and it ignores
NCCL_SOCKET_IFNAME. So a job whose NCCL group works may be unable to open a gloo one.
"""
from __future__ import annotations

import contextlib
import fcntl
import ipaddress
import itertools
import os
import socket
import struct
from datetime import timedelta
from pathlib import Path
from typing import Any

_GET_ADDRESS = 0x8915  # Linux's SIOCGIFADDR
_meetings = itertools.count()


def _own_address_towards(host: str) -> str:
    """Empty if there is no route. Connecting a UDP socket sends nothing."""
    try:
        candidates = socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM)
    except (OSError, UnicodeError):
        return ''
    for family, kind, _, _, address in candidates:
        with contextlib.suppress(OSError), socket.socket(family, kind) as probe:
            probe.connect(address)
            return probe.getsockname()[0].partition('%')[0]
    return ''


def _interface_with(address: str) -> str | None:
    packed = ipaddress.ip_address(address).packed
    if len(packed) == 16:
        with contextlib.suppress(OSError):
            for line in Path('/proc/net/if_inet6').read_text().splitlines():
                if line.startswith(packed.hex()):
                    return line.split()[-1]
        return None
    with socket.socket() as probe:
        for _, name in socket.if_nameindex():
            with contextlib.suppress(OSError):  # it has no address
                request = struct.pack('256s', name.encode())
                if fcntl.ioctl(probe, _GET_ADDRESS, request)[20:24] == packed:
                    return name
    return None


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def choose_interface(store: Any, rank: int, size: int, timeout: timedelta) -> str | None:
    """The one that reaches MASTER_ADDR; None leaves the choice to gloo. Every rank must enter."""
    master = os.environ.get('MASTER_ADDR')
    own = _own_address_towards(master) if master else ''
    prefix = f'mm_trainhooks/address/{next(_meetings)}/'
    store.set(f'{prefix}{rank}', own or '-')
    if own and _is_loopback(own):
        # On the master's own node its name may mean loopback too. Face the other nodes, if any.
        for other in range(size):
            store.wait([f'{prefix}{other}'], timeout)
            address = store.get(f'{prefix}{other}').decode()
            if address == '-':
                return None
            if not _is_loopback(address):
                own = _own_address_towards(address)
                break
    return _interface_with(own) if own else None
