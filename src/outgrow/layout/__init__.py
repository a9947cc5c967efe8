"""Pure geometry of meshes and boxes."""

from outgrow.layout.box import Box

__all__ = ["Box"]
