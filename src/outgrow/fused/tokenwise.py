"""Finds out whether a module treats each token by itself, so that it gives the same on any part of them.

Some layers are known to. For any other, `forward` runs on a symbol, and may use only operators that work on each
element or along the last dim, and children that pass this test too. Whatever is in doubt does not pass.
"""

import copy
import dis
import functools
import math
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx, nn

from outgrow.fused.tracing import is_observed

_LAYERS = (nn.Linear, nn.Identity, nn.GELU, nn.SiLU, nn.ReLU, nn.Tanh, nn.Sigmoid)
_ARITHMETIC = ("add", "sub", "mul", "truediv", "neg", "pow", "square", "sqrt", "rsqrt", "exp", "clamp")
_ACTIVATIONS = ("tanh", "sigmoid", "silu", "gelu", "relu")
_ELEMENTWISE = frozenset((*_ARITHMETIC, *_ACTIVATIONS, "float", "to", "type_as", "contiguous", "child"))
_MAKES_STATE = ("STORE_ATTR", "STORE_GLOBAL", "STORE_DEREF", "STORE_SUBSCR", "DELETE_ATTR", "IMPORT_", "PUSH_EXC_INFO")
_SETTINGS = (bool, int, float, str, type(None), torch.dtype)


def is_tokenwise(module: nn.Module) -> bool:
    """Whether each row of `module(x)` depends on that row of `x` alone, with no random draw, hook or side effect."""
    kind = type(module)
    if is_observed(module):
        return False
    if kind in _LAYERS or kind.__module__ == "transformers.activations":
        return not getattr(module, "inplace", False)
    if isinstance(module, nn.Dropout):
        return kind is nn.Dropout and not (module.training and module.p)
    if kind is nn.LayerNorm or kind is nn.RMSNorm:
        return len(module.normalized_shape) == 1  # type: ignore[arg-type]
    if kind is nn.Sequential or kind is nn.ModuleDict:
        return all(map(is_tokenwise, module.children()))
    if (kind.__module__, kind.__name__) == ("peft.tuners.lora.layer", "Linear"):
        layers = [child for child in module.children() if not isinstance(child, nn.ParameterDict)]
        return not (getattr(module, "lora_variant", None) or module.merged) and all(map(is_tokenwise, layers))
    return _traces_as_tokenwise(module)


def _traces_as_tokenwise(module: nn.Module) -> bool:
    forward = type(module).forward
    if not _keeps_no_state(forward, type(module)) or any(p.dim() != 1 for p in module.parameters(recurse=False)):
        return False
    graph = fx.Graph()
    tracer = fx.proxy.GraphAppendingTracer(graph)
    x = tracer.proxy(graph.placeholder("x"))

    def call(child: nn.Module, operand: Any) -> Any:
        if not is_tokenwise(child):
            raise NotImplementedError
        return tracer.create_proxy("call_method", "child", (operand,), {})

    # The copy has only settings and symbols, so code that reaches for a list or a buffer fails.
    symbolic = copy.copy(module)
    attributes: dict[str, Any] = {name: value for name, value in vars(module).items() if isinstance(value, _SETTINGS)}
    for name, parameter in module._parameters.items():
        attributes[name] = None if parameter is None else tracer.proxy(graph.placeholder(name))
    attributes |= {name: functools.partial(call, child) for name, child in module._modules.items() if child is not None}
    object.__setattr__(symbolic, "__dict__", attributes)
    try:
        result = forward(symbolic, x)
    except Exception:  # However it fails, the code still runs on all tokens at once.
        return False
    return isinstance(result, fx.Proxy) and bool(x.node.users) and all(map(_is_tokenwise_node, graph.nodes))


def _keeps_no_state(function: Callable[..., Any], owner: type) -> bool:
    """Whether `function`, and the methods that it names, store nothing and reach only PyTorch and `math`."""
    todo = [function]
    for each in todo:
        if type(each) is not FunctionType or each.__closure__:
            return False
        for step in dis.get_instructions(each):
            if step.opname.startswith(_MAKES_STATE) or (step.opname == "BINARY_OP" and step.argrepr.endswith("=")):
                return False
            if step.opname == "LOAD_GLOBAL":
                if not any(each.__globals__.get(step.argval) is known for known in (torch, nn, F, math)):
                    return False
            elif step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
                if step.argval.startswith(("rand", "normal", "bernoulli")):  # a draw on constants leaves no node
                    return False
                method = getattr(owner, step.argval, None)
                if method is not getattr(nn.Module, step.argval, None) and method not in todo:
                    todo.append(method)  # type: ignore[arg-type]
    return True


def _is_tokenwise_node(node: fx.Node) -> bool:
    if node.op == "placeholder":
        return True
    name = node.target if isinstance(node.target, str) else node.target.__name__
    rest = (*node.args[1:], *node.kwargs.values())
    if name in _ELEMENTWISE:
        # A constant tensor may have a row for each token.
        return not any(isinstance(value, torch.Tensor) for value in (*node.args, *rest)) and "out" not in node.kwargs
    if name == "getattr":
        return rest in (("dtype",), ("device",))
    if name == "mean":
        return rest == (-1, True)
    if name == "chunk":
        return rest[1:] == (-1,)
    source = node.args[0] if node.args else None
    return name == "getitem" and isinstance(source, fx.Node) and source.target in ("chunk", torch.chunk)
