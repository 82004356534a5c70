"""Classifies modules: activation functions, blocks, and containers that run no code of their own."""

import math
import re
from collections import Counter

from torch import nn

from torchember.model.tree import ModuleNode

MAX_BLOCKS = 128
_MAX_SIBLING_DISTANCE = 8

# Activation functions are matched by class name, because libraries define their own classes.
_ACTIVATION_PATTERNS = {
    "relu": re.compile(r"(?<!leaky)(?<!^p)(?<!^r)relu", re.I),
    "gated": re.compile(r"relu|gelu|silu|swish|mish|^[sc]?elu$", re.I),
    "tanh": re.compile(r"^tanh$", re.I),
    "sigmoid": re.compile(r"^(hard)?sigmoid$", re.I),
}


def classify_activation(node: ModuleNode) -> str | None:
    """Return "relu", "gated", "tanh" or "sigmoid", or None if the module is not an activation function.

    For negative inputs, a "relu" outputs exact zeros and a "gated" function outputs small values.
    """
    parameters = node.module._parameters.values()
    if node.children or any(type(parameter) is nn.Parameter and parameter.ndim > 1 for parameter in parameters):
        return None
    class_names = [cls.__name__ for cls in type(node.module).__mro__]
    return next((kind for kind, pattern in _ACTIVATION_PATTERNS.items() if any(map(pattern.search, class_names))), None)


def infer_unit_dim(node: ModuleNode, sibling_index: int) -> int | None:
    """Return the dimension of an activation function's units, from the nearest sibling layer with parameters."""
    siblings = node.parent.children if node.parent else []
    preceding = siblings[max(sibling_index - _MAX_SIBLING_DISTANCE, 0) : sibling_index]
    following = siblings[sibling_index + 1 : sibling_index + _MAX_SIBLING_DISTANCE]
    for sibling in [*reversed(preceding), *following]:
        for module in reversed(list(nn.Module.modules(sibling.module))):
            if isinstance(module, nn.modules.conv._ConvNd):
                return -1 - len(module.kernel_size)
            if isinstance(module, nn.modules.batchnorm._NormBase | nn.GroupNorm):
                return 1
            if isinstance(module, nn.Linear | nn.LayerNorm | nn.RNNBase | nn.Embedding):
                return -1
    return None


def find_blocks(root: ModuleNode) -> list[ModuleNode]:
    """Partition the model into consecutive blocks, and return at most `MAX_BLOCKS` of them, evenly spaced.

    A repeated module, such as a transformer layer, is one block. Any other module is split into its children.
    """
    blocks = []
    stack = _list_children(root)[::-1]
    while stack:
        node, is_repeated = stack.pop()
        is_splittable = node.children and not isinstance(node.module, nn.MultiheadAttention)
        if is_splittable and (not is_repeated or _contains_blocks(node)):
            stack += _list_children(node)[::-1]
        else:
            blocks.append(node)
    return blocks[:: math.ceil(len(blocks) / MAX_BLOCKS) or 1]


def is_builtin_layer(module: nn.Module) -> bool:
    """Return whether `module` is one of torch's own, with no attention or routing in its code."""
    # Parametrization replaces a user's class with a subclass in `torch.nn`, so `forward` is checked too.
    return (
        str(type(module).__module__).startswith("torch.nn.")
        and not isinstance(module, nn.MultiheadAttention)
        and str(getattr(module.forward, "__module__", "")).startswith("torch.nn.")
    )


def is_plain_sequential(module: nn.Module) -> bool:
    """Return whether only `nn.Sequential.forward` runs between the hooks of `module` and those of its children.

    Any other code could write to a tensor without incrementing its version, as `x.data.clamp_()` does.
    """
    return (
        type(module).forward is nn.Sequential.forward
        and "forward" not in module.__dict__
        and all(type(child).__call__ is nn.Module.__call__ for child in module._modules.values())
    )


def _list_children(node: ModuleNode) -> list[tuple[ModuleNode, bool]]:
    """Return each child, and whether it is repeated: it is in a `ModuleList`, or has a sibling of its class."""
    is_list = isinstance(node.module, nn.ModuleList)
    class_counts = Counter(type(child.module) for child in node.children)
    return [
        (child, is_list or class_counts[type(child.module)] > 1) for child in node.children if child.shared_with is None
    ]


def _contains_blocks(node: ModuleNode) -> bool:
    """Return whether a repeated module is a list of blocks, or contains one, like an encoder next to a decoder."""
    if isinstance(node.module, nn.ModuleList | nn.ModuleDict):
        return True
    if isinstance(node.module, nn.Sequential):
        return all(child.children for child in node.children)
    is_in_list = node.parent is not None and isinstance(node.parent.module, nn.ModuleList | nn.Sequential)
    return not is_in_list and any(isinstance(child.module, nn.ModuleList) for child in node.children)
