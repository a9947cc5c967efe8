"""`prepare`: each feature is one step, in the order in which they apply."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any, TypeVar, overload

import torch
from torch import nn

from outgrow import comm, system
from outgrow.devices import accelerator
from outgrow.engine.convert import Converter, check_values_exist, convert_state, has_16_bit_weights
from outgrow.engine.forward import ForwardContext
from outgrow.errors import InputError
from outgrow.formats import open_weights
from outgrow.memory import MARGIN_BYTES, Budget, DeviceStore, Store, trim_heap
from outgrow.memory.disk import Disk
from outgrow.memory.tracing import announce_model, announce_store
from outgrow.optim.optimizer import NativeOptimizer
from outgrow.parallel.layouts import made_whole
from outgrow.parallel.reducer import Reducer
from outgrow.parallel.team import Team
from outgrow.planning import inputs as planning
from outgrow.planning.options import DTYPES, Options
from outgrow.planning.plans import Plan
from outgrow.precision.scaler import LossScaler, Scale
from outgrow.step.optimizer import PreparedOptimizer, hyperparameters, parameters_of

M = TypeVar("M", bound=nn.Module)


@overload
def prepare(model: M, optimizer: torch.optim.Optimizer, **options: Any) -> tuple[M, PreparedOptimizer]: ...
@overload
def prepare(model: M, optimizer: None = None, **options: Any) -> tuple[M, None]: ...
def prepare(
    model: M, optimizer: torch.optim.Optimizer | None = None, **options: Any
) -> tuple[M, PreparedOptimizer | None]:
    """Makes `model` train in the given precision, budget and mesh, in place. Use the optimizer that comes back.

    With `optimizer=None` the model is frozen. The options are listed in docs/training.md.
    """
    mesh = planning.mesh_of(Options(mesh=options.get("mesh")))
    team = Team(mesh) if len(mesh.ranks) > 1 else None
    together = team.together if team else contextlib.nullcontext
    with contextlib.ExitStack() as stack:
        with together("og.prepare()"):
            checked = Options.parse(options)
            if model in planning.stores or isinstance(optimizer, PreparedOptimizer):
                raise InputError(
                    "og.prepare(): this model or optimizer is prepared already. Prepare each once, with one "
                    "optimizer that covers all parameters."
                )
            situation = planning.survey(model, optimizer, checked)
            plan = situation.plan()
            readers = {} if checked.weights is None else stack.enter_context(open_weights(checked.weights)).bind(model)
        if team is not None:
            team.check_same(_description(model, optimizer, checked))
            plan = situation.agreed(team).plan()
        with together("og.prepare()"):
            if plan.refusal is not None:
                raise plan.refusal
            check_values_exist(model, optimizer, readers)
        if team is not None:
            own = (*model.named_parameters(), *model.named_buffers())
            tensors = dict.fromkeys((*(tensor for _, tensor in own), *parameters_of(optimizer)))
            read = {tensor for name, tensor in own if name in readers}
            team.take_first_ranks([tensor for tensor in tensors if tensor not in read], "the initial weights")
        casts = plan.precision != "fp32" or has_16_bit_weights(model)
        store = _store_for(plan)
        announce_store(store)
        if optimizer is None:
            model.requires_grad_(False)
        with together("Loading the weights"), _loading(store, plan), _loading_device(store, plan):
            Converter(plan, store, readers, team.replicas if team else None, comm.rank()).convert(model)
    planning.stores[model] = store
    announce_model(model, optimizer)
    for layer in situation.summing:
        layer.register_forward_hook(lambda layer, inputs, output: made_whole(output), prepend=True)
    moves = checked.device is not None or plan.device.type != "cpu"
    dtype = DTYPES[plan.precision] if casts else None
    scope = ForwardContext(store, plan.activations, dtype, plan.device if moves else None, team)
    scope.install(model)
    if team is not None:
        team.adopt(model, plan.device)
    if optimizer is None:
        return model, None
    convert_state(optimizer)
    if team is not None:
        team.reducer = Reducer(team.replicas, team.everyone, store, plan.zero)
    scale = Scale.start(checked.scaler or (LossScaler() if plan.precision == "fp16" else None))
    own_norm = optimizer.max_grad_norm if isinstance(optimizer, NativeOptimizer) else None
    return model, PreparedOptimizer(optimizer, model, scope, plan, scale, checked.max_grad_norm or own_norm)


def _description(model: nn.Module, optimizer: torch.optim.Optimizer | None, options: Options) -> dict[str, str]:
    """What the ranks must have in common. Budgets and folders are each rank's own."""
    shared = ("precision", "keep_fp32", "scaler", "max_grad_norm", "zero", "mesh", "tensor_parallel")
    return {
        **{f"the option {name}": repr(getattr(options, name)) for name in shared},
        "whether weights= is given": repr(options.weights is not None),
        "the optimizer": f"{type(optimizer).__name__} with {hyperparameters(optimizer)}",
        **{
            f"the tensor {name}": f"{tensor.dtype} {tuple(tensor.shape)}{' trainable' * tensor.requires_grad}"
            for name, tensor in (*model.named_parameters(), *model.named_buffers())
        },
    }


def _store_for(plan: Plan) -> Store:
    gpu = accelerator.accelerator_for(plan.device)
    store = planning.budgeted_store() or (DeviceStore(gpu, plan.disk) if gpu else Store(plan.disk, device=plan.device))
    if store.disk is None and plan.disk is not None:  # an earlier model bounded only the GPU
        store.disk = Disk(plan.disk)
    caches = [cache for cache in (store.cache_bytes, plan.host_cache_bytes) if cache is not None]
    store.cache_bytes = min(caches, default=None)
    return store


@contextlib.contextmanager
def _loading(store: Store, plan: Plan) -> Iterator[None]:
    """A model built in memory may start above the ceiling, so the process is measured afresh once it has moved."""
    if plan.memory_bytes is None:
        yield
        return
    cache = store.cache_bytes
    if system.resident_bytes() - store.pool.nbytes + 2 * MARGIN_BYTES < plan.memory_bytes:
        store.budget = Budget(plan.memory_bytes, store.pool)
    else:
        store.budget, store.cache_bytes = None, 0
    try:
        store.settle()
        yield
    finally:
        trim_heap()
        store.budget, store.cache_bytes = Budget(plan.memory_bytes, store.pool), cache
    store.settle()
    store.make_room(MARGIN_BYTES, "The model, with all that can be on disk there,")


@contextlib.contextmanager
def _loading_device(store: Store, plan: Plan) -> Iterator[None]:
    """Likewise for a model that was built on the GPU: until it has moved, the limit counts from what is there."""
    if not isinstance(store, DeviceStore) or (limit := plan.device_memory_bytes) is None:
        yield
        return
    outside = store.accelerator.used_bytes() - store.device_pool.nbytes
    store.limit_device(limit if outside < limit // 2 else limit + outside).expect("loading", (1,))
    try:
        yield
    finally:
        store.limit_device(limit)
    store.make_compute_room(0, "The model, with all that can leave the GPU gone,")
