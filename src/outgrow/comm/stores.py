"""The key-value stores through which ranks find each other."""

import socket
from datetime import timedelta

from outgrow import system
from outgrow._torch import HashStore, Store, TCPStore

DEFAULT_TIMEOUT = 600.0


def open_store(
    host: str,
    port: int,
    *,
    serves: bool,
    listener: int | None = None,
    world_size: int | None = None,
    timeout: float = DEFAULT_TIMEOUT,
) -> Store:
    """Connects to the job's store, or `serves` it: on the bound socket `listener`, if that is given."""
    return TCPStore(
        host,
        port,
        world_size,
        is_master=serves,
        timeout=timedelta(seconds=timeout),
        wait_for_workers=False,
        master_listen_fd=listener,
        use_libuv=not system.WINDOWS,  # PyTorch for Windows is built without that server
    )


def private_store() -> Store:
    """A store for a world of one."""
    if not system.WINDOWS:
        return HashStore()
    # PyTorch for Windows has no HashStore.
    listener = socket.create_server(("127.0.0.1", 0))
    host, port = listener.getsockname()
    return open_store(host, port, serves=True, listener=listener.detach())
