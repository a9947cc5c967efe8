"""The optimizers as functions over pieces of parameters, for a caller that keeps weights and state itself.

A piece may start at any multiple of `QUANT_BLOCK` in its flattened parameter: the result is the same however it is cut.
"""

from outgrow.kernels.gradients import sum_squares
from outgrow.kernels.masters import join_master, master_dtype, round_stochastically, split_master
from outgrow.kernels.quantize import QUANT_BLOCK
from outgrow.kernels.rules import Piece
from outgrow.optim.algorithms import Algorithm, Settings, StateSpec
from outgrow.optim.classes import algorithm_for

__all__ = [
    "QUANT_BLOCK",
    "Algorithm",
    "Piece",
    "Settings",
    "StateSpec",
    "algorithm_for",
    "join_master",
    "master_dtype",
    "round_stochastically",
    "split_master",
    "sum_squares",
]
