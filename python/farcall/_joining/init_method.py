"""Reads an `init_method`. It needs no torch, so that `farcall status` refuses a bad one at once."""

import os
from typing import NamedTuple
from urllib.parse import ParseResult, urlparse

from farcall import _native

__all__ = ["TcpAddress", "malformed", "parse", "store_location"]


class TcpAddress(NamedTuple):
    host: str
    port: int


def malformed(init_method: str, cause: object) -> ValueError:
    return ValueError(f"init_method {init_method!r}: {cause}. Write env://, tcp://HOST:PORT or file:///PATH")


def parse(init_method: str) -> ParseResult:
    if not isinstance(init_method, str):
        raise TypeError(f"init_method must be a string, not {init_method!r}")
    try:
        return urlparse(init_method.strip())
    except ValueError as error:
        raise malformed(init_method, error) from None


def store_location(init_method: str) -> TcpAddress | str | None:
    """The address of a TCP store, the path of a file store, or None for a scheme that is not built in."""
    url = parse(init_method)
    if url.scheme == "env":
        return TcpAddress(*_native.store_address_from_env())
    if url.scheme == "file":
        if not url.path or os.path.isdir(url.path):
            raise malformed(init_method, "the absolute path of a file is missing")
        return url.path
    if url.scheme != "tcp":
        return None
    try:
        host, port = _native.parse_host(url.hostname or ""), url.port
    except ValueError:
        host, port = None, None
    if not host or not port:
        raise malformed(init_method, "host or port number missing. A port is from 1 to 65535, and IPv6 takes brackets")
    return TcpAddress(host, port)
