"""The listening socket. It is opened before any weights are loaded, so that a busy port is found at once."""

import ipaddress
import os
import socket

from gaudi_spec.errors import GaudiSpecError, InputError

BACKLOG = 2048


def listen(host: str, port: int) -> socket.socket:
    """Port 0 takes a free one."""
    try:
        found = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        raise InputError(f"--host {host!r} is not an address. Give one of this machine's, such as 127.0.0.1.") from None
    family, *_, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
    try:
        listener = socket.create_server(address, family=family, backlog=BACKLOG)
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno and os.name == "posix" else error
        raise GaudiSpecError(f"Cannot listen on {host} port {port}: {reason}. Try another --port or --host.") from None
    # Connections inherit this. Without it a streamed token can wait 40 ms for the last one's acknowledgement.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost" or host.endswith(".localhost")
