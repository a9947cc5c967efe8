"""Process start-up, meshes and collectives.

Names load on first use, so that a process which only starts ranks need not import PyTorch.
"""

from typing import TYPE_CHECKING

from outgrow._lazy import lazy_names as _lazy_names

if TYPE_CHECKING:
    from outgrow.comm.collectives import Communicator as Communicator
    from outgrow.comm.collectives import bytes_sent as bytes_sent
    from outgrow.comm.collectives import communicator as communicator
    from outgrow.comm.failure import RankError as RankError
    from outgrow.comm.group import Group as Group
    from outgrow.comm.lane import Pending as Pending
    from outgrow.comm.launch import Ranks as Ranks
    from outgrow.comm.launch import spawn as spawn
    from outgrow.comm.mesh import Mesh as Mesh
    from outgrow.comm.world import device as device
    from outgrow.comm.world import init as init
    from outgrow.comm.world import local_world_size as local_world_size
    from outgrow.comm.world import rank as rank
    from outgrow.comm.world import shared_memory_bytes as shared_memory_bytes
    from outgrow.comm.world import world_size as world_size

_NAMES = {
    "collectives": "Communicator bytes_sent communicator",
    "failure": "RankError",
    "group": "Group",
    "lane": "Pending",
    "launch": "Ranks spawn",
    "mesh": "Mesh",
    "world": "device init local_world_size rank shared_memory_bytes world_size",
}

if not TYPE_CHECKING:
    __all__, __getattr__ = _lazy_names(__name__, _NAMES)
