"""`plan`, `prepare` and `release`. Each feature of `prepare` is one step, in the order in which they apply."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any, TypeVar, overload

import torch
from torch import nn
from torch.optim import Optimizer

from outgrow import devices
from outgrow.comm import Group
from outgrow.engine import process
from outgrow.engine.base import BaseWeights
from outgrow.engine.convert import check_values_exist, convert_model, has_16_bit_weights
from outgrow.engine.engine import Engine
from outgrow.engine.exporting import stream_save_pretrained
from outgrow.engine.forward import ForwardContext
from outgrow.engine.stores import close_if_empty, loading, store_for
from outgrow.errors import InputError
from outgrow.formats.tensors import LazyTensor
from outgrow.formats.weights import PretrainedWeights, open_weights
from outgrow.fused import fuse_modules, native_replacements
from outgrow.memory.tracing import registry
from outgrow.parallel import ParallelState, made_whole
from outgrow.planning import inputs
from outgrow.planning.inventory import check_kinds
from outgrow.planning.options import DTYPES, Options
from outgrow.planning.plans import Plan
from outgrow.step.optimizer import PreparedOptimizer, hyperparameters, parameters_of
from outgrow.step.preparation import check_optimizers, prepare_optimizers

M = TypeVar("M", bound=nn.Module)
Optimizers = Optimizer | Sequence[Optimizer] | None


def plan(model: nn.Module, optimizer: Optimizers = None, **options: Any) -> Plan:
    """What `prepare` would do on this rank. Changes nothing; a budget that is too small shows in `.fits`."""
    optimizers = _as_list(optimizer)
    check_kinds(model, optimizers)
    store = process.budgeted_store()
    checked = inputs.within_container(Options.parse(options))
    checked = process.join_budget(checked, store, inputs.compute_device(model, checked))
    return inputs.plan_for(model, optimizers, checked, store)


@overload
def prepare(model: M, optimizer: Optimizer, **options: Any) -> tuple[M, PreparedOptimizer]: ...
@overload
def prepare(model: M, optimizer: Sequence[Optimizer], **options: Any) -> tuple[M, list[PreparedOptimizer]]: ...
@overload
def prepare(model: M, optimizer: None = None, **options: Any) -> tuple[M, None]: ...
def prepare(model: M, optimizer: Optimizers = None, **options: Any) -> tuple[M, Any]:
    """Makes `model` train in the given precision, budget and mesh, in place. Use the optimizer that comes back.

    A list of optimizers over separate parameters comes back as a list, and `None` freezes the model. The options are
    listed in docs/training.md; `plan=` takes what `og.plan` returned in their place.
    """
    optimizers = _as_list(optimizer)
    group = _group_for(options)
    plan = _agree_on_plan(model, optimizers, options, group)
    with ExitStack() as files:
        weights, sources = _open_weights(model, optimizers, plan, group, files)
        # Nothing has changed so far, so every refusal leaves the model as it was.
        _broadcast_initial_values(model, optimizers, sources, group)
        engine = _start_engine(model, plan, group)
        casts = plan.precision != "fp32" or has_16_bit_weights(model)
        _convert_parameters(engine, model, sources, frozen=not optimizers)
    if weights is not None and weights.files and plan.options.weights_in_place:
        engine.base = BaseWeights(weights, sources, model, plan)
    process.register(model, engine)
    stream_save_pretrained(model, engine.undo)
    fuse_modules(model, engine.undo, on_cpu=plan.device.type == "cpu")
    patches = _speed_up_cpu(engine, model)
    _sum_tensor_parallel_outputs(engine, model)
    context = _wrap_forward(engine, model, patches, casts=casts)
    engine.optimizers = prepared = _wrap_optimizers(engine, model, optimizers, context)
    if isinstance(optimizer, list | tuple):
        return model, prepared
    return model, next(iter(prepared), None)


def release(model: M) -> M:
    """Undoes `prepare`: plain parameters with the master values, plain optimizer state, and no patch left behind.

    The optimizer that was passed to `prepare` can go on, and both can be prepared again. Every rank must call it.
    """
    engine = process.engine_of(model) if isinstance(model, nn.Module) else None
    if engine is None or engine.model() is not model:
        raise InputError(f"og.release(): this {type(model).__name__} is not prepared. Pass what og.prepare() returned.")
    shares_store = any(other.store is engine.store for other in process.engines() - {engine})
    with engine.group.together("og.release()"):
        engine.check_release_fits(within_budget=shares_store)
    if not shares_store:
        engine.store.lift_limits()
    registry.remove_model(model)
    engine.release()
    if not shares_store:
        close_if_empty(engine.store)
    return model


def _as_list(optimizer: Any) -> list[Optimizer]:
    if isinstance(optimizer, list | tuple):
        return list(optimizer)
    return [] if optimizer is None else [optimizer]


def _group_for(options: Mapping[str, Any]) -> Group:
    """The ranks that prepare the model together, and fail together."""
    given = options.get("plan")
    mesh = given.options.mesh if isinstance(given, Plan) else options.get("mesh")
    return Group(inputs.mesh_of(Options(mesh=mesh)).ranks, name="og.prepare()")


def _agree_on_plan(model: nn.Module, optimizers: list[Optimizer], options: dict[str, Any], group: Group) -> Plan:
    given = options.pop("plan", None)
    with group.together():
        check_kinds(model, optimizers)
        if (earlier := process.engine_of(model)) is not None and earlier.model() is model:
            raise InputError(
                "og.prepare(): this model is prepared already. Prepare it once, with a list if it has several "
                "optimizers, or call og.release(model) first."
            )
        check_optimizers(optimizers)
        chosen = plan(model, optimizers, **options) if given is None else _given_plan(given, model, optimizers, options)
    if group.size > 1:
        asked = {"precision": options.get("precision", "fp32"), "zero": options.get("zero", "auto")}
        asked = asked if given is None else {"plan": "a plan"}
        group.check_same({f"the option {name}": repr(value) for name, value in asked.items()})
        group.check_same(_description(model, optimizers, chosen))
        if given is None:
            chosen = inputs.agreed(chosen)
        group.check_same({"the plan's precision": chosen.precision, "the plan's ZeRO stage": str(chosen.zero)})
    with group.together():
        if chosen.refusal is not None:
            raise chosen.refusal
    return chosen


def _given_plan(given: object, model: nn.Module, optimizers: list[Optimizer], options: dict[str, Any]) -> Plan:
    checked = inputs.checked_plan(given, model, optimizers, options)
    joined = process.join_budget(checked.options, process.budgeted_store(), checked.device)
    if (joined.memory, joined.device_memory) != (checked.options.memory, checked.options.device_memory):
        raise InputError(
            "og.prepare(): since this plan was made, another model has put the process under a budget. "
            "Call og.plan() again."
        )
    return checked


def _description(model: nn.Module, optimizers: list[Optimizer], plan: Plan) -> dict[str, str]:
    """What the ranks must have in common. Budgets and folders are each rank's own."""
    description = {"whether weights= is given": repr(plan.options.weights is not None)}
    for name in ("keep_fp32", "scaler", "max_grad_norm", "mesh", "tensor_parallel", "quantize", "weights_in_place"):
        description[f"the option {name}"] = repr(getattr(plan.options, name))
    description["the optimizer"] = "; ".join(f"{type(o).__name__} with {hyperparameters(o)}" for o in optimizers)
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        trainable = " trainable" if tensor.requires_grad else ""
        description[f"the tensor {name}"] = f"{tensor.dtype} {tuple(tensor.shape)}{trainable}"
    return description


def _open_weights(
    model: nn.Module, optimizers: list[Optimizer], plan: Plan, group: Group, files: ExitStack
) -> tuple[PretrainedWeights | None, Mapping[str, LazyTensor]]:
    """What `weights=` names, and its source for each of the model's tensors that it holds."""
    weights = None
    sources = {}
    with group.together():
        if plan.options.weights is not None:
            weights = open_weights(plan.options.weights, in_place=plan.options.weights_in_place)
            # Files that are read in place stay open for as long as the engine, or any block, refers to them.
            if not (plan.options.weights_in_place and weights.files):
                files.enter_context(weights)
            sources = weights.sources(model)
        check_values_exist(model, optimizers, sources)
    return weights, sources


def _broadcast_initial_values(
    model: nn.Module, optimizers: list[Optimizer], sources: Mapping[str, LazyTensor], group: Group
) -> None:
    """Ranks that were seeded differently all begin with the first one's values."""
    named = [*model.named_parameters(), *model.named_buffers()]
    from_file = {tensor for name, tensor in named if name in sources}
    tensors = [tensor for _, tensor in named]
    tensors += [parameter for optimizer in optimizers for parameter in parameters_of(optimizer)]
    group.broadcast([tensor for tensor in dict.fromkeys(tensors) if tensor not in from_file], "the initial weights")


def _start_engine(model: nn.Module, plan: Plan, group: Group) -> Engine:
    store = store_for(plan, process.budgeted_store())
    registry.add_store(store)
    parallel = ParallelState(inputs.mesh_of(plan.options), plan.device) if group.size > 1 else None
    engine = Engine(model, plan, store, group, parallel)
    if parallel is not None:
        engine.undo.callback(parallel.close)
    return engine


def _convert_parameters(engine: Engine, model: nn.Module, sources: Mapping[str, LazyTensor], *, frozen: bool) -> None:
    """Puts each parameter where the plan says, in the plan's dtype."""
    if frozen:
        trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
        model.requires_grad_(False)
        for parameter in trainable:
            engine.undo.callback(parameter.requires_grad_)
    replicas = engine.parallel.replicas if engine.parallel else None
    with engine.group.together("Loading the weights"), loading(engine.store, engine.plan):
        convert_model(model, engine.plan, engine.store, sources, replicas, engine.undo)


def _speed_up_cpu(engine: Engine, model: nn.Module) -> process.CpuPatches | None:
    """Takes up the process-wide patches."""
    if engine.plan.device.type != "cpu":
        return None
    dtype = DTYPES[engine.plan.precision]
    if engine.group.size > 1:  # kernels differ in their last bits, so the ranks of a machine choose them alike
        for choices in reversed(engine.group.gather(devices.get_choices(torch.float32, dtype))):
            devices.set_choices(choices)
    patches = process.CpuPatches(dtype, native_replacements(model))
    engine.undo.callback(patches.close)
    return patches


def _sum_tensor_parallel_outputs(engine: Engine, model: nn.Module) -> None:
    for name in engine.plan.inventory.summing_layers:
        hook = model.get_submodule(name).register_forward_hook(lambda _, inputs, out: made_whole(out), prepend=True)
        engine.undo.enter_context(hook)


def _wrap_forward(engine: Engine, model: nn.Module, patches: object, *, casts: bool) -> ForwardContext:
    plan = engine.plan
    moves_inputs = plan.options.device is not None or plan.device.type != "cpu"
    context = ForwardContext(
        engine.store,
        plan.activations,
        dtype=DTYPES[plan.precision] if casts else None,
        device=plan.device if moves_inputs else None,
        parallel=engine.parallel,
        patches=patches,
        kept_blocks=plan.kept_blocks,
    )
    context.install(model, engine.undo)
    return context


def _wrap_optimizers(
    engine: Engine, model: nn.Module, optimizers: list[Optimizer], context: ForwardContext
) -> list[PreparedOptimizer]:
    registry.add_model(model, optimizers)
    return prepare_optimizers(
        optimizers,
        model,
        store=engine.store,
        parallel=engine.parallel,
        plan=engine.plan,
        scaler=engine.plan.options.scaler,
        max_grad_norm=engine.plan.options.max_grad_norm,
        after_step=context.after_step,
    )
