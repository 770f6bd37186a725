"""A port forwarder, as a NAT or a container's runtime is, which also keeps what passes. It runs in a worker."""

import contextlib
import socket
import threading

__all__ = ["carried", "forward", "inject"]

_carried = bytearray()
_targets = []


def forward(outer, inner):
    """From now on, join each connection to the address `outer` with a new one to `inner`."""
    threading.Thread(target=_accept, args=(socket.create_server(outer), inner), daemon=True).start()


def carried():
    """All the bytes that have passed, in either direction."""
    return bytes(_carried)


def inject(data):
    """Add bytes to what the latest connection delivers to `inner`."""
    _targets[-1].sendall(data)


def _accept(listener, inner):
    while True:
        source, target = listener.accept()[0], socket.create_connection(inner)
        _targets.append(target)
        for ends in ((source, target), (target, source)):
            threading.Thread(target=_copy, args=ends, daemon=True).start()


def _copy(source, target):
    with contextlib.suppress(OSError):
        while data := source.recv(1 << 16):
            _carried.extend(data)
            target.sendall(data)
    with contextlib.suppress(OSError):
        target.shutdown(socket.SHUT_RDWR)
