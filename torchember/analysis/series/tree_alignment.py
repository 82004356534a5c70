"""Pairs the modules of two module trees, across insertions, removals, renames and regrouping.

Labels, and names that both trees share, are paired first. The leaves are then aligned as two sequences in call order,
and containers are paired by the leaves that they contain.
"""

import math
import re
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple

import numpy as np

from torchember.store.read.module_index import Node

# Leaves of different classes can be paired if their lowercase class names match the same pattern.
_FAMILY_PATTERNS = ("dropout|droppath|identity", "norm", "pool", "embed", "linear|dense", "conv")
_ACTIVATION_PATTERN = "elu|silu|swish|mish|tanh|sigmoid|softplus|activation"
_MIXTURE_PART_PATTERN = "expert|router|gate"  # the names of the siblings of a list of experts that belong to it
_BAND_SLACK = 256  # how far the alignment may drift from the diagonal, beyond the difference in leaf count


@dataclass(frozen=True)
class ModuleTree:
    """A module tree, and optional evidence for its alignment. All keys are module paths.

    Attributes:
        structure: The root node, as `serialize_tree` returns it.
        call_order: The paths in the order of their first call. Definition order is used unless both trees have it.
        output_shapes: Each module's output shape, in any hashable form that both trees share.
        fingerprints: A value that is equal for modules with equal weights. It tells repeated layers apart.
    """

    structure: Node
    call_order: Sequence[str] = ()
    output_shapes: Mapping[str, Hashable] = field(default_factory=dict)
    fingerprints: Mapping[str, Hashable] = field(default_factory=dict)


class _Features(NamedTuple):
    """The properties that two leaves are compared by. None equals nothing."""

    pair: Hashable
    family: Hashable
    weight_shape: Hashable
    name: Hashable
    type: Hashable
    settings: Hashable
    output_shape: Hashable
    fingerprint: Hashable
    path: Hashable


_FEATURE_WEIGHTS = np.array(_Features(1000, 8, 12, 4, 8, 2, 4, 16, 1), np.float32)
_QUALIFYING_FEATURE_COUNT = 3  # two leaves can be paired only if one of the first features is equal


def align_trees(reference: ModuleTree, candidate: ModuleTree) -> dict[str, str]:
    """Pair the modules of two trees one to one. The roots are always paired.

    Args:
        reference: The first tree.
        candidate: The second tree.

    Returns:
        The candidate's path for each paired path of the reference, in the reference's pre-order. Paired modules can
        differ in type and shape, as with a replaced activation or another width.
    """
    aligner = _Aligner(reference, candidate)
    aligner.pair_by_name(allow_replacement=False)
    if len(aligner.pairs) < min(len(aligner.reference_nodes), len(aligner.candidate_nodes)):
        aligner.pair_leaves()
        aligner.pair_containers()
        aligner.pair_by_name(allow_replacement=True)
    return {path: aligner.pairs[path] for path in aligner.reference_nodes if path in aligner.pairs}


def index_nodes(root: Node) -> dict[str, Node]:
    """Return the nodes of a tree by path, in pre-order."""
    nodes, stack = {}, [root]
    while stack:
        node = stack.pop()
        nodes[node["path"]] = node
        stack.extend(reversed(node.get("children", ())))
    return nodes


def sort_by_call_order(paths: Sequence[str], call_order: Sequence[str]) -> list[str]:
    """Sort `paths`, which are in pre-order. A module that is never called stays after its predecessor."""
    call_indices = {path: index for index, path in enumerate(call_order) if path}
    sort_keys, call_index = {}, -1
    for path in paths:
        sort_keys[path] = call_index = call_indices.get(path, call_index)
    return sorted(paths, key=sort_keys.__getitem__)


class _Aligner:
    def __init__(self, reference: ModuleTree, candidate: ModuleTree) -> None:
        self._reference, self._candidate = reference, candidate
        self.reference_nodes, self.candidate_nodes = index_nodes(reference.structure), index_nodes(candidate.structure)
        labeled_paths = {
            node["label"]: path for path, node in self.candidate_nodes.items() if node.get("label") and path
        }
        self.pairs = {"": ""} | {
            path: labeled_paths[node["label"]]
            for path, node in self.reference_nodes.items()
            if path and node.get("label") in labeled_paths
        }
        self._inverse_pairs = {candidate_path: path for path, candidate_path in self.pairs.items()}
        self._labeled_paths = set(self.pairs)

    def _add_pair(self, path: str, candidate_path: str) -> None:
        """Pair two modules and dissolve their previous pairs, unless a label made one of those."""
        previous_path = self._inverse_pairs.get(candidate_path)
        if path in self._labeled_paths or previous_path in self._labeled_paths:
            return
        if previous_path is not None:
            del self.pairs[previous_path]
        if path in self.pairs:
            del self._inverse_pairs[self.pairs[path]]
        self.pairs[path], self._inverse_pairs[candidate_path] = candidate_path, path

    def pair_by_name(self, allow_replacement: bool) -> None:
        """Pair the equally named children of paired modules, from the root down.

        Args:
            allow_replacement: Also pair two children that are both unpaired, whatever their types.
        """
        for path, node in self.reference_nodes.items():
            if path not in self.pairs or "children" not in node:
                continue
            children, candidates = _index_children(node), _index_children(self.candidate_nodes[self.pairs[path]])
            signatures = {name: _get_signature(self._reference, child) for name, child in children.items()}
            candidate_signatures = {name: _get_signature(self._candidate, child) for name, child in candidates.items()}
            types = [{name: child.get("type") for name, child in side.items()} for side in (children, candidates)]
            has_same_children = types[0] == types[1]
            common_signatures = set(signatures.values()) & set(candidate_signatures.values())
            for name in filter(candidates.__contains__, children):
                # An insertion shifts indices, and can shift names such as "fc2" to a sibling with other weights.
                pair_signatures = {signatures[name], candidate_signatures[name]}
                has_moved = len(pair_signatures) > 1 and not pair_signatures.isdisjoint(common_signatures)
                is_same = has_same_children or (
                    types[0][name] == types[1][name] and not name.isdigit() and not has_moved
                )
                child_path, candidate_path = children[name]["path"], candidates[name]["path"]
                is_unpaired = child_path not in self.pairs and candidate_path not in self._inverse_pairs
                if is_same or (allow_replacement and is_unpaired):
                    self._add_pair(child_path, candidate_path)

    def pair_leaves(self) -> None:
        """Align the two sequences of leaves. The existing pairs anchor the alignment."""
        use_call_order = bool(self._reference.call_order and self._candidate.call_order)
        feature_ids: dict[Hashable, int] = {}

        def encode_leaves(
            tree: ModuleTree, nodes: dict[str, Node], pair_keys: Mapping[str, str], missing_id: int
        ) -> tuple[list[str], np.ndarray]:
            paths = sort_by_call_order(list(nodes), tree.call_order if use_call_order else ())
            leaves = [path for path in paths if path and not nodes[path].get("children")]
            mixture_paths = _find_mixture_paths(nodes)
            rows = [_extract_features(tree, nodes[path], pair_keys.get(path), path in mixture_paths) for path in leaves]
            ids = [
                missing_id if value is None else feature_ids.setdefault(value, len(feature_ids))
                for row in rows
                for value in row
            ]
            return leaves, np.array(ids, np.int32).reshape(-1, len(_FEATURE_WEIGHTS))

        leaves, features = encode_leaves(self._reference, self.reference_nodes, {path: path for path in self.pairs}, -1)
        candidates, candidate_features = encode_leaves(self._candidate, self.candidate_nodes, self._inverse_pairs, -2)
        for index, candidate_index in _align_sequences(features, candidate_features):
            self._add_pair(leaves[index], candidates[candidate_index])

    def pair_containers(self) -> None:
        """Pair the containers that hold the same paired leaves with parameters, or else the same paired leaves."""
        for needs_parameters in (True, False):
            leaf_pairs = [
                (path, candidate_path)
                for path, candidate_path in self.pairs.items()
                if not (node := self.reference_nodes[path]).get("children")
                and (node.get("params") or not needs_parameters)
            ]
            groups = _group_containers(self.reference_nodes, [pair[0] for pair in leaf_pairs])
            candidate_groups = _group_containers(self.candidate_nodes, [pair[1] for pair in leaf_pairs])
            for leaf_indices, paths in groups.items():
                # Nested containers can hold the same leaves. Those of equal type are paired first, then the outermost.
                for needs_same_type in (True, False):
                    for path in paths:
                        for candidate_path in candidate_groups.get(leaf_indices, ()):
                            types = (
                                self.reference_nodes[path].get("type"),
                                self.candidate_nodes[candidate_path].get("type"),
                            )
                            is_unpaired = path not in self.pairs and candidate_path not in self._inverse_pairs
                            if is_unpaired and (types[0] == types[1] or not needs_same_type):
                                self._add_pair(path, candidate_path)


def _index_children(node: Node) -> dict[str, Node]:
    prefix_length = len(node["path"]) + 1 if node["path"] else 0
    return {child["path"][prefix_length:]: child for child in node.get("children", ())}


def _group_containers(nodes: dict[str, Node], leaves: Sequence[str]) -> dict[tuple[int, ...], list[str]]:
    """Group the containers, in pre-order, by the indices of the `leaves` that they contain."""
    leaf_indices: dict[str, list[int]] = {}
    for index, path in enumerate(leaves):
        while path := path.rpartition(".")[0]:
            leaf_indices.setdefault(path, []).append(index)
    groups: dict[tuple[int, ...], list[str]] = {}
    for path in filter(leaf_indices.__contains__, nodes):
        groups.setdefault(tuple(leaf_indices[path]), []).append(path)
    return groups


def _find_mixture_paths(nodes: dict[str, Node]) -> set[str]:
    """Return the modules in the experts and routers of mixtures. No single one of them corresponds to a dense layer."""
    paths: set[str] = set()
    for node in nodes.values():
        children = {name.lower(): child for name, child in _index_children(node).items()}
        if any(name.endswith("experts") for name in children):
            for name, child in children.items():
                if re.search(_MIXTURE_PART_PATTERN, name):
                    paths.update(index_nodes(child))
    return paths


def _get_weight_shape(node: Node) -> tuple[int, ...] | None:
    """Return the sorted dimensions of the node's largest parameter, so that a transposed weight has the same shape."""
    shapes = [tensor["shape"] for tensor in node.get("tensors", ()) if tensor.get("kind") == "parameter"]
    shape = max(filter(None, shapes), key=math.prod, default=None)
    return shape and tuple(sorted(shape))


def _get_signature(tree: ModuleTree, node: Node) -> Hashable:
    return node.get("type"), _get_weight_shape(node), tree.fingerprints.get(node["path"])


@cache
def _classify_type(type_name: str, has_parameters: bool) -> str:
    """Return the pattern of the type's family. Unknown types without parameters count as activations."""
    patterns = (*_FAMILY_PATTERNS, _ACTIVATION_PATTERN, "flatten")
    family = next((pattern for pattern in patterns if re.search(pattern, type_name.lower())), None)
    return family or (type_name if has_parameters else _ACTIVATION_PATTERN)


def _extract_features(tree: ModuleTree, node: Node, pair_key: str | None, is_in_mixture: bool) -> _Features:
    if pair_key is not None:
        return _Features(pair_key, *[None] * (len(_FEATURE_WEIGHTS) - 1))
    path, type_name, weight_shape = node["path"], node.get("type", ""), _get_weight_shape(node)
    name = path.rpartition(".")[2]
    return _Features(
        pair=None,
        family=(is_in_mixture, _classify_type(type_name, weight_shape is not None)),
        weight_shape=weight_shape and (is_in_mixture, weight_shape),
        name=None if name.isdigit() else name,
        type=type_name,
        settings=node.get("settings") or None,
        output_shape=tree.output_shapes.get(path),
        fingerprint=tree.fingerprints.get(path),
        path=path,
    )


def _align_sequences(features: np.ndarray, candidate_features: np.ndarray) -> list[tuple[int, int]]:
    """Return the order-preserving index pairs with the highest total score (banded Needleman-Wunsch, free gaps)."""
    row_count, column_count = len(features), len(candidate_features)
    totals = np.zeros(column_count + 1, np.float64)  # totals[j]: the best score with the first j candidates
    moves = []  # per row: (first column of the band, whether a cell skips its column, whether it pairs)
    for row in range(row_count):
        start = max(row - max(row_count - column_count, 0) - _BAND_SLACK, 0)
        stop = min(row + max(column_count - row_count, 0) + _BAND_SLACK, column_count)
        is_equal = candidate_features[start:stop] == features[row]
        scores = np.where(is_equal[:, :_QUALIFYING_FEATURE_COUNT].any(axis=1), is_equal @ _FEATURE_WEIGHTS, -np.inf)
        paired, skipped = totals[start:stop] + scores, totals[start + 1 : stop + 1]
        best = np.maximum.accumulate(np.append(totals[start], np.maximum(paired, skipped)))
        # Ties prefer skipping, so that of two equal layers the later one counts as inserted.
        moves.append((start, best[1:] == best[:-1], paired > skipped))
        totals[start : stop + 1] = best
        totals[stop + 1 : stop + 2] = best[-1]
    pairs, column = [], column_count - 1
    for row in reversed(range(row_count)):
        start, skips_column, is_paired = moves[row]
        column = min(column, start + len(is_paired) - 1)
        while column >= start and skips_column[column - start]:
            column -= 1
        if column >= start and is_paired[column - start]:
            pairs.append((row, column))
            column -= 1
    return pairs[::-1]
