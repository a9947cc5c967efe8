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
    from outgrow.comm.launch import Ranks as Ranks
    from outgrow.comm.launch import spawn as spawn
    from outgrow.comm.mesh import Mesh as Mesh
    from outgrow.comm.thread import Work as Work
    from outgrow.comm.world import abort as abort
    from outgrow.comm.world import device as device
    from outgrow.comm.world import init as init
    from outgrow.comm.world import local_world_size as local_world_size
    from outgrow.comm.world import rank as rank
    from outgrow.comm.world import timeout as timeout
    from outgrow.comm.world import world_size as world_size

_NAMES = {
    "collectives": "Communicator bytes_sent communicator",
    "failure": "RankError",
    "group": "Group",
    "thread": "Work",
    "launch": "Ranks spawn",
    "mesh": "Mesh",
    "world": "abort device init local_world_size rank timeout world_size",
}

if not TYPE_CHECKING:
    __all__, __getattr__ = _lazy_names(__name__, _NAMES)
