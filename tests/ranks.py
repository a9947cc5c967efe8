"""Runs test functions on worker processes that the whole suite shares, because starting a rank takes seconds."""

import atexit
import gc
import sys

from outgrow.comm import Ranks, init

_pools = {}
_frozen_modules = 0


def _call(fn, args):
    global _frozen_modules
    if len(sys.modules) > _frozen_modules + 100:  # as in conftest.py
        gc.collect()
        gc.freeze()
        _frozen_modules = len(sys.modules)
    init(timeout=120)  # also undoes a shorter one from the test before
    return fn(*args)


def run(world_size, fn, *args, env=None):
    """`fn(*args)` on each of `world_size` initialised ranks; the results by rank. `fn` is a module-level function.

    A failure is raised with its traceback, and the next call gets new workers. Each `env` has a pool of its own.
    """
    key = (world_size, *sorted((env or {}).items()))
    if key not in _pools:
        _pools[key] = Ranks(world_size, env)
    try:
        return _pools[key].run(_call, fn, args)
    except BaseException:
        _pools.pop(key).close()
        raise


@atexit.register
def close():
    while _pools:
        _pools.popitem()[1].close()
