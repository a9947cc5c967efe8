"""`prepare` and what stands behind it: handles, gradient flow, precision, the step and the planner."""

from outgrow.training.access import export, gradients, state_dict
from outgrow.training.convert import empty
from outgrow.training.loss import linear_cross_entropy
from outgrow.training.planning import plan
from outgrow.training.preparation import prepare
from outgrow.training.scaler import LossScaler

__all__ = ["LossScaler", "empty", "export", "gradients", "linear_cross_entropy", "plan", "prepare", "state_dict"]
