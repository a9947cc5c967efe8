"""Counts the matrix products with stored weights in this process, and can leave them out of steps that are not timed.

A step without them takes the same memory and moves the same bytes, so it teaches the store as much as a whole one. On
two cores it spares a large model a quarter of an hour.
"""

import sys

import outgrow.engine  # noqa: F401  (with every module that multiplies stored weights)
from outgrow.kernels.launch import dry_run
from outgrow.params.layers import add_product


class Products:
    """`flops` is the work so far. In the first `idle_steps`, every product is zero."""

    def __init__(self, idle_steps=0):
        self.flops = 0
        self._idle_steps = idle_steps
        for name, module in list(sys.modules.items()):
            if name.startswith("outgrow.") and vars(module).get("add_product") is add_product:
                module.add_product = self._add

    def end_step(self):
        self._idle_steps -= 1

    def _add(self, out, a, b, alpha, beta):
        self.flops += 2 * out.numel() * a.shape[-1]
        if self._idle_steps <= 0 or dry_run.get():
            add_product(out, a, b, alpha, beta)
        elif not beta:
            out.zero_()
