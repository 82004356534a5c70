"""Finds the modules, parameters and buffers of the recorded models, and detects when they change."""

import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from torchember.model import tree
from torchember.model.flatten import get_forward_signature
from torchember.model.tree import ModuleNode
from torchember.record.state import module_classification
from torchember.record.state.settings import Settings, resolve_labels, validate_selection
from torchember.record.state.tracked import TrackedModel, TrackedModule, TrackedTensor


class ModuleRegistry:
    """The tracked models, modules and tensors of one run. It does not keep the models alive."""

    def __init__(self, model: nn.Module | Mapping[str, nn.Module], settings: Settings, labels: Any) -> None:
        models_by_name = {"": model} if isinstance(model, nn.Module) else model
        self._root_refs = {name: weakref.ref(tree.unwrap_module(module)) for name, module in models_by_name.items()}
        self._has_named_models, self._settings = not isinstance(model, nn.Module), settings
        self.models: list[TrackedModel] = []
        self.modules: list[TrackedModule] = []
        self.structure: dict[str, Any] = {}  # the content of structure.json
        self._tensors: dict[tuple[TrackedModule, str], TrackedTensor] = {}
        self._fingerprint: tuple[list[int], list[Any]] = ([], [])
        root = self.build_tree()
        assert root is not None
        self._labels = resolve_labels(root, labels)
        validate_selection(root, self._labels, settings)
        self.scan_models()

    def build_tree(self) -> ModuleNode | None:
        """Return the current module tree, or None if all models have been garbage-collected."""
        roots = {name: module for name, ref in self._root_refs.items() if (module := ref()) is not None}
        return tree.build_tree(roots if self._has_named_models else roots[""]) if roots else None

    def get_root_modules(self) -> list[nn.Module]:
        """Return the models that have not been garbage-collected."""
        return [module for ref in self._root_refs.values() if (module := ref()) is not None]

    def list_modules(self) -> list[nn.Module]:
        """Return the tracked modules that have not been garbage-collected."""
        return [module for tracked in self.modules if (module := tracked.ref()) is not None]

    def iter_parameters(self) -> Iterator[TrackedTensor]:
        return (parameter for model in self.models for parameter in model.parameters)

    def is_any_model_training(self) -> bool:
        return any(module.training for module in self.get_root_modules())

    def has_changed(self) -> bool:
        """Return whether modules or tensors have been added, replaced or frozen since the last scan."""
        module_ids, tensor_states = self._compute_fingerprint()
        if module_ids != self._fingerprint[0]:
            return True
        return tensor_states != self._fingerprint[1] and not self._are_parameters_temporarily_swapped()

    def scan_models(self) -> None:
        """Update `models`, `modules` and `structure`. Objects that are already tracked keep their state."""
        root = self.build_tree()
        if root is None:
            return
        known_modules = {id(module): tracked for tracked in self.modules if (module := tracked.ref()) is not None}
        known_models = {model.root: model for model in self.models}
        self.modules, self.models = [], []
        for node in root.children if self._has_named_models else [root]:
            tracked = known_modules.setdefault(id(node.module), TrackedModule(weakref.ref(node.module)))
            if node.shared_with is None:
                tracked.is_entry_point = True
                scalar_suffix = f"/{node.path}" if self._has_named_models else ""
                self.models.append(known_models.get(tracked) or TrackedModel(tracked, scalar_suffix))
                self._scan_modules(node, self.models[-1], known_modules)
        self._scan_tensors()
        hooked_ids = {id(item.ref()) for item in self.modules if item.is_selected and not item.unhookable_reason}
        for tracked in self.modules:
            tracked.can_defer_measurement = not tracked.is_output_overwritten
            tracked.can_reuse_measurements = (
                (module := tracked.ref()) is not None
                and not tracked.unhookable_reason
                and module_classification.is_plain_sequential(module)
                and hooked_ids.issuperset(map(id, module._modules.values()))
            )
        self.structure = self._serialize_structure(root)
        self._fingerprint = self._compute_fingerprint()

    def _scan_modules(self, root: ModuleNode, model: TrackedModel, known_modules: dict[int, TrackedModule]) -> None:
        blocks = set(module_classification.find_blocks(root))
        blocks_and_ancestors = {node for block in blocks for node in _iter_path_to_root(block)}
        sibling_indices = {child: index for node in root.walk() for index, child in enumerate(node.children)}
        tracked_by_node: dict[ModuleNode, TrackedModule] = {}
        for node in root.walk():
            if node.shared_with is not None:
                continue
            tracked = known_modules.get(id(node.module)) or TrackedModule(weakref.ref(node.module))
            tracked_by_node[node], tracked.model = tracked, model
            parent = tracked_by_node.get(node.parent) if node.parent else None
            self._classify_module(tracked, node, sibling_indices.get(node, 0), parent)
            tracked.is_block = (
                tracked.is_selected and node in blocks and next(nn.Module.parameters(node.module), None) is not None
            )
            tracked.is_observed_in_cuda_graph = tracked.is_entry_point or self._settings.include is not None
            tracked.is_observed_when_compiled = tracked.is_observed_in_cuda_graph or node in blocks_and_ancestors
        self.modules += tracked_by_node.values()

    def _scan_tensors(self) -> None:
        """Assign each parameter and buffer to its model. A tied tensor belongs to the first module that has it."""
        known_tensors, self._tensors = self._tensors, {}
        seen_ids: set[int] = set()
        for model in self.models:
            model.parameters, model.buffers, model.series_lists = [], [], {}
        for owner in self.modules:
            module = owner.ref()
            for kind, name, tensor in tree.iter_registered_tensors(module) if module is not None else ():
                if id(tensor) not in seen_ids:
                    seen_ids.add(id(tensor))
                    tracked = known_tensors.get((owner, name)) or TrackedTensor(owner, name, kind == "buffer")
                    self._tensors[owner, name] = tracked
                    (owner.model.buffers if tracked.is_buffer else owner.model.parameters).append(tracked)

    def _classify_module(
        self, tracked: TrackedModule, node: ModuleNode, sibling_index: int, parent: TrackedModule | None
    ) -> None:
        module, activation = node.module, module_classification.classify_activation(node)
        if (tracked.path, tracked.activation) != (node.path, activation):
            tracked.series_cache.clear()
        tracked.path, tracked.name, tracked.activation = node.path, node.name, activation
        tracked.unit_dim = module_classification.infer_unit_dim(node, sibling_index) if activation else None
        tracked.is_selected = self._settings.is_selected(node, self._labels)
        tracked.unhookable_reason = (parent and parent.unhookable_reason) or _get_unhookable_reason(module)
        tracked.is_leaf, tracked.is_builtin = not node.children, module_classification.is_builtin_layer(module)
        tracked.is_builtin_leaf = tracked.is_builtin and tracked.is_leaf
        tracked.is_container = not tracked.unhookable_reason and type(module).forward is nn.Module.forward
        tracked.is_fusable = isinstance(module, nn.TransformerEncoderLayer) or bool(parent and parent.is_fusable)
        if not tracked.was_called and not tracked.unhookable_reason:
            tracked.signature = get_forward_signature(module)
        next_siblings = node.parent.children[sibling_index + 1 : sibling_index + 3] if node.parent else []
        tracked.is_output_overwritten = any(
            getattr(sibling.module, "inplace", False) is True for sibling in next_siblings
        )

    def _serialize_structure(self, root: ModuleNode) -> dict[str, Any]:
        labels = {node.path: self._labels[node.module] for node in root.walk() if node.module in self._labels}
        structure = tree.serialize_tree(root, labels)
        modules_by_path = {module.path: module for module in self.modules}
        stack = [structure]
        while stack:
            entry = stack.pop()
            stack += entry.get("children", [])
            if module := modules_by_path.get(entry["path"]):
                entry |= {"block": True} if module.is_block else {}
                entry |= {"activation": module.activation} if module.activation else {}
        return structure

    def _are_parameters_temporarily_swapped(self) -> bool:
        """Return whether parameters have been replaced by plain attributes, as TorchRL does during a call.

        Pruning replaces them permanently. It is distinguished by the new tensors that it registers.
        """
        swapped_modules = {
            parameter.module: module
            for parameter in self.iter_parameters()
            if (module := parameter.module.ref()) is not None and parameter.name in vars(module)
        }
        return bool(swapped_modules) and all(
            (tracked, name) in self._tensors
            for tracked, module in swapped_modules.items()
            for _, name, _ in tree.iter_registered_tensors(module)
        )

    def _compute_fingerprint(self) -> tuple[list[int], list[Any]]:
        """Return the ids of all submodules, and a list that changes when a tensor is added, frozen or initialized."""
        states = list(map(vars, self.list_modules()))  # `Module.__getattr__` disables Python's fast path for attributes
        module_ids = [id(child) for state in states for child in state["_modules"].values()]
        parameters = [parameter for state in states for parameter in state["_parameters"].values()]
        return module_ids, [
            [len(state["_buffers"]) for state in states],
            [len(state["_parameters"]) for state in states],
            [
                None if item is None or type(item) is nn.UninitializedParameter else item.requires_grad
                for item in parameters
            ],
        ]


def _iter_path_to_root(node: ModuleNode | None) -> Iterator[ModuleNode]:
    while node is not None:
        yield node
        node = node.parent


def _get_unhookable_reason(module: nn.Module) -> str | None:
    if isinstance(module, torch.jit.ScriptModule):
        return "TorchScript does not run Python hooks."
    if isinstance(module, nn.utils.parametrize.ParametrizationList):
        return "The module computes a parametrized weight on every access, so its calls are not part of a batch."
    return None
