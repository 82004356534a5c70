"""Builds the nodes and edges of one view of the data-flow graph, with modules expanded and repeats folded."""

from collections import Counter
from dataclasses import dataclass, field, replace
from itertools import batched, groupby
from typing import Literal

from torchember.errors import NotFound
from torchember.schema.trace import Shape, format_shape
from torchember.views.profile.event_index import EventIndex
from torchember.views.profile.graph_options import GraphOptions, resolve_expanded_calls
from torchember.views.profile.repeats import Repeat, split_repeats

TARGET_NODE_COUNT = 36  # the default depth is the largest with at most this many nodes
MIN_FOLDED_NODES = 8  # a repeat of fewer collapsed nodes is not folded
MAX_UNGROUPED_OPERATORS = 12  # a longer sequence of operators becomes one node

# The id of a group node is the id of its first member plus one of these.
_REPEAT_ID_SUFFIX = "*"
_OPERATOR_GROUP_ID_SUFFIX = "+"

# "cluster" is an expanded module, "ops" a group of operators, and "repeat" a folded repeat.
NodeKind = Literal["input", "output", "module", "cluster", "op", "ops", "repeat"]


@dataclass(frozen=True)
class GraphNode:
    id: str
    kind: NodeKind
    label: str
    detail: str = ""  # the second line of text
    path: str | None = None
    parent: str | None = None  # id of the enclosing cluster
    macs: int = 0
    paths: tuple[str, ...] = ()  # the modules in a folded repeat
    repetition_count: int = 1  # of a folded repeat
    opens: bool = False  # whether it can be expanded
    failed: bool = False
    call: int = 0  # zero-based index among the calls of the same module


@dataclass(frozen=True)
class GraphEdge:
    source: str
    target: str
    shape: Shape  # of the first tensor
    tensors: int = 1  # number of tensors passed from `source` to `target`

    @property
    def endpoints(self) -> tuple[str, str]:
        return self.source, self.target

    @property
    def label(self) -> str:
        return format_shape(self.shape) + (f" +{self.tensors - 1}" if self.tensors > 1 else "")


@dataclass
class GraphView:
    depth: int
    nodes: list[GraphNode] = field(default_factory=list)  # each cluster precedes its members
    edges: list[GraphEdge] = field(default_factory=list)
    error: str | None = None
    node_id_by_event: list[str | None] = field(default_factory=list)  # the collapsed node that contains each event


def build_graph_view(index: EventIndex, options: GraphOptions) -> GraphView:
    depth = _select_default_depth(index, options) if options.depth is None else options.depth
    builder = _GraphViewBuilder(index, options, depth)
    builder.add_nodes()
    builder.add_edges()
    return builder.view


def _select_default_depth(index: EventIndex, options: GraphOptions) -> int:
    base_options = GraphOptions(root_path=options.root_path, fold=options.fold)
    for depth in range(1, index.max_depth):
        builder = _GraphViewBuilder(index, base_options, depth + 1)
        builder.add_nodes()
        if len(builder.view.nodes) > TARGET_NODE_COUNT:
            return depth
    return index.max_depth


class _GraphViewBuilder:
    """Events are identified by their index in the trace, and `level` is the number of enclosing expanded calls."""

    def __init__(self, index: EventIndex, options: GraphOptions, depth: int) -> None:
        self.view = GraphView(depth, error=index.trace.error, node_id_by_event=[None] * len(index.events))
        self._index, self._options = index, options
        self._expanded_calls, self._pinned_calls = resolve_expanded_calls(index, options)
        root_calls = [event_index for event_index in index.children[None] if index.events[event_index].kind == "call"]
        self._single_root_call = root_calls[0] if len(root_calls) == 1 else None  # drawn without a cluster

    def add_nodes(self) -> None:
        index, root_path = self._index, self._options.root_path
        if not root_path:
            self._add_siblings(index.children[None], None, 0)
            return
        outermost_calls = [
            call
            for call, event in enumerate(index.events)
            if event.kind == "call"
            and f"{index.get_path(call)}.".startswith(f"{root_path}.")
            and not f"{index.get_caller_path(call)}.".startswith(f"{root_path}.")
        ]
        if not outermost_calls:
            raise NotFound(f"Module {root_path!r} was never called, so it has no data flow.")
        self._add_siblings(outermost_calls, None, 0 if index.get_path(outermost_calls[0]) == root_path else 1)

    def add_edges(self) -> None:
        """Connect the nodes. A tensor that crosses the boundary of `root_path` gets an input or output node."""
        index = self._index
        shapes_by_edge: dict[tuple[str, str], dict[int, Shape]] = {}  # inner key: the producing event
        boundary_nodes: dict[str, GraphNode] = {}
        for consumer, event in enumerate(index.events):
            for producer, shape in event.reads if index.is_visible[consumer] else ():
                source, target = self.view.node_id_by_event[producer], self.view.node_id_by_event[consumer]
                if source == target or not index.is_visible[producer]:
                    continue
                if source is None:
                    source = f"from:{index.node_ids[producer]}"
                    label = index.get_path(producer) or index.get_label(producer)
                    boundary_nodes[source] = GraphNode(source, "input", label)
                if target is None:
                    target = f"to:{source}"
                    boundary_nodes[target] = GraphNode(target, "output", "output")
                shapes_by_edge.setdefault((source, target), {}).setdefault(producer, shape)
        self.view.nodes += boundary_nodes.values()
        self.view.edges = [
            GraphEdge(*endpoints, next(iter(shapes.values())), len(shapes))
            for endpoints, shapes in shapes_by_edge.items()
        ]

    def _is_expanded(self, event_index: int, level: int) -> bool:
        index = self._index
        if event_index not in index.children or index.node_ids[event_index] in self._options.collapsed_ids:
            return False
        is_view_root = level == 0 and (event_index == self._single_root_call or index.is_expandable(event_index))
        is_expanded_by_depth = level < self.view.depth and (index.has_child_calls[event_index] or is_view_root)
        return is_expanded_by_depth or event_index in self._expanded_calls

    def _add_siblings(self, siblings: list[int], cluster_id: str | None, level: int) -> None:
        """Add the nodes for `siblings`, which are in execution order, and recurse into expanded calls."""
        index, nodes = self._index, self.view.nodes
        for item in self._group_siblings(siblings, level):
            if isinstance(item, GraphNode):
                nodes.append(replace(item, parent=cluster_id))
            elif not self._is_expanded(item, level):
                nodes.append(self._create_event_node(item, cluster_id))
                self._assign_to_node([item], index.node_ids[item])
            elif item == self._single_root_call:
                self._add_siblings(index.children[item], cluster_id, level + 1)
            else:
                nodes.append(replace(self._create_event_node(item, cluster_id), kind="cluster", opens=False))
                self._add_siblings(index.children[item], index.node_ids[item], level + 1)

    def _group_siblings(self, siblings: list[int], level: int) -> list[int | GraphNode]:
        """Return `siblings` with each folded repeat and each long sequence of operators replaced by a node."""
        if not self._options.fold:
            return list(siblings)
        folded_items: list[int | GraphNode] = []
        for repeat in split_repeats([self._index.signatures[sibling] for sibling in siblings], min_repetitions=3):
            folded_items += self._fold_repeat(siblings, repeat, level)
        grouped_items: list[int | GraphNode] = []
        for is_groupable, group in groupby(folded_items, self._is_groupable_operator):
            items = list(group)
            operators = [item for item in items if isinstance(item, int)]
            if is_groupable and len(items) > MAX_UNGROUPED_OPERATORS and not self._is_group_expanded(operators[0]):
                grouped_items.append(self._create_operator_group_node(operators))
            else:
                grouped_items += items
        return grouped_items

    def _is_groupable_operator(self, item: int | GraphNode) -> bool:
        return isinstance(item, int) and self._index.events[item].kind == "op" and not self._index.events[item].failed

    def _is_group_expanded(self, first_operator: int) -> bool:
        """Return whether the user expanded this operator group, or the small leaf module that contains it."""
        index = self._index
        call = index.events[first_operator].parent
        if call is not None and not index.has_child_calls[call] and len(index.children[call]) <= TARGET_NODE_COUNT:
            return True
        return index.node_ids[first_operator] + _OPERATOR_GROUP_ID_SUFFIX in self._options.expanded_ids

    def _fold_repeat(self, siblings: list[int], repeat: Repeat, level: int) -> list[int | GraphNode]:
        """Replace consecutive repetitions with one node.

        Pinned repetitions stay separate. So does the first one if it is expanded, as an example of the others.
        """
        index, members = self._index, siblings[repeat.start : repeat.stop]
        repetitions = list(batched(members, repeat.window_size, strict=True))
        has_expanded = any(self._is_expanded(member, level) for member in members)
        has_modules = any(index.events[member].kind == "call" for member in repetitions[0])
        if repeat.repetition_count == 1 or not has_modules or not (has_expanded or len(members) >= MIN_FOLDED_NODES):
            return list(members)
        stays_separate = [not self._pinned_calls.isdisjoint(repetition) for repetition in repetitions]
        stays_separate[0] |= any(self._is_expanded(member, level) for member in repetitions[0])
        items: list[int | GraphNode] = []
        for is_separate, group in groupby(zip(stays_separate, repetitions, strict=True), lambda pair: pair[0]):
            group_members = [member for _, repetition in group for member in repetition]
            repetition_count = len(group_members) // repeat.window_size
            is_unfolded = any(
                index.node_ids[first_member] + _REPEAT_ID_SUFFIX in self._options.expanded_ids
                for first_member in (group_members[0], members[0])
            )
            if is_separate or is_unfolded or repetition_count == 1:
                items += group_members
            else:
                items.append(self._create_repeat_node(group_members, repetition_count))
        return items

    def _create_event_node(self, event_index: int, cluster_id: str | None) -> GraphNode:
        index = self._index
        event, occurrence = index.events[event_index], index.occurrences[event_index]
        kind: NodeKind = "module" if event.kind == "call" else event.kind
        detail = index.get_module_type(event_index) or ", ".join(dict.fromkeys(event.parameters))
        if kind == "module" and occurrence > 1:
            detail += f", call {occurrence}"
        if event.layer is not None and index.trace.layers[event.layer].compiled:
            detail += ", compiled"
        return GraphNode(
            id=index.node_ids[event_index],
            kind=kind,
            label=index.get_label(event_index),
            detail=detail,
            path=index.get_path(event_index),
            parent=cluster_id,
            macs=index.inclusive_macs[event_index],
            opens=index.is_expandable(event_index),
            failed=event.failed,
            call=occurrence - 1 if kind == "module" else 0,
        )

    def _create_repeat_node(self, members: list[int], repetition_count: int) -> GraphNode:
        index = self._index
        calls = [member for member in members if index.events[member].kind == "call"]
        label = " … ".join(dict.fromkeys([index.get_label(calls[0]), index.get_label(calls[-1])]))
        module_types = [index.get_module_type(call) for call in calls[: len(calls) // repetition_count]]
        detail = f"{_join_truncated(module_types)} ×{repetition_count}"
        paths = tuple(dict.fromkeys(index.get_path(call) or "" for call in calls))
        node = self._create_group_node(members, _REPEAT_ID_SUFFIX, "repeat", label, detail, paths)
        return replace(node, repetition_count=repetition_count)

    def _create_operator_group_node(self, operators: list[int]) -> GraphNode:
        """The node's detail lists the operators with the most MACs, then the most frequent ones."""
        index, macs = self._index, self._index.inclusive_macs
        by_macs = sorted((operator for operator in operators if macs[operator]), key=lambda operator: -macs[operator])
        by_frequency = [name for name, _ in Counter(map(index.get_label, operators)).most_common()]
        names = list(dict.fromkeys([*map(index.get_label, by_macs), *by_frequency]))
        label = f"{len(operators)} operators"
        return self._create_group_node(operators, _OPERATOR_GROUP_ID_SUFFIX, "ops", label, _join_truncated(names))

    def _create_group_node(
        self, members: list[int], id_suffix: str, kind: NodeKind, label: str, detail: str, paths: tuple[str, ...] = ()
    ) -> GraphNode:
        index = self._index
        node_id = index.node_ids[members[0]] + id_suffix
        self._assign_to_node(members, node_id)
        macs = sum(index.inclusive_macs[member] for member in members)
        path = None if paths else index.get_path(members[0])
        return GraphNode(node_id, kind, label, detail, path, macs=macs, paths=paths, opens=True)

    def _assign_to_node(self, members: list[int], node_id: str) -> None:
        """Map `members`, and all events nested in them, to `node_id`."""
        for member in members:
            end = self._index.subtree_ends[member]
            self.view.node_id_by_event[member:end] = [node_id] * (end - member)


def _join_truncated(names: list[str]) -> str:
    return ", ".join(names[:3]) + (", …" if len(names) > 3 else "")
