"""Process start-up, meshes and collectives."""

from outgrow.comm.communicator import Communicator, bytes_sent, communicator
from outgrow.comm.failure import RankError
from outgrow.comm.lane import Pending
from outgrow.comm.launch import Ranks, spawn
from outgrow.comm.mesh import Mesh
from outgrow.comm.world import device, init, local_world_size, rank, shared_memory_bytes, world_size

__all__ = [
    "Communicator",
    "Mesh",
    "Pending",
    "RankError",
    "Ranks",
    "bytes_sent",
    "communicator",
    "device",
    "init",
    "local_world_size",
    "rank",
    "shared_memory_bytes",
    "spawn",
    "world_size",
]
