"""Pure geometry of meshes and boxes."""

from outgrow.layout.box import Box, chunk
from outgrow.layout.grid import Grid
from outgrow.layout.layout import Layout
from outgrow.layout.redistribution import Redistribution, Transfer, plan_redistribution

__all__ = ["Box", "Grid", "Layout", "Redistribution", "Transfer", "chunk", "plan_redistribution"]
