// Renders the module tree as a virtualized ARIA tree: only the rows near the viewport have elements.
import {
  createDiv,
  createElement,
  createSpan,
  reconcileChildren,
  renderIfChanged,
  setAttributes,
} from "../dom/elements.js";
import { formatCompact, formatLayerPath, formatNumber } from "../dom/format.js";
import {
  createEmptyState,
  createIcon,
  createSeverityBadge,
  createSparkline,
  createTextTruncator,
} from "../dom/widgets.js";
import { createExpansionState } from "../state/expansion.js";
import { urlState } from "../state/url-state.js";
import { SEARCH_ID_PREFIX, walkToRoot } from "./tree-state.js";

const ROW_HEIGHT_PX = 24;
const OVERSCAN_ROWS = 8;

const expansion = createExpansionState("unfold", "fold");

const getQuery = () => urlState.get("q")?.trim() ?? "";
const getName = (node) => node.label ?? node.key;

/** Create the tree. `onSelect(path, isPin)` is called when a row is selected; `isPin` is true with Ctrl or Cmd. */
export function createTreeView(page, onSelect) {
  const { tree } = page;
  const rowContainer = createDiv();
  const element = createElement(
    "div",
    { class: "tree", role: "tree", "aria-label": "Layers", tabindex: 0, onscroll: renderRows, onkeydown: onKeyDown },
    rowContainer,
  );
  const noMatchesMessage = createEmptyState("No layer's path, label or type matches the search.");
  let rows = [];
  let elementsByRowId = new Map();
  let activeRowId = null; // the row with the keyboard focus
  let previousLayer; // undefined until the first update
  let previousQuery = getQuery();
  let trendsByPath = new Map();
  let trendsVersion = 0;
  new ResizeObserver(renderRows).observe(element);

  function createGroupContent({ group, isExpanded, hiddenCount }) {
    const text = isExpanded ? "collapse repeats" : `show ${hiddenCount} more`;
    return [createSpan("expander"), createSpan("chip", `×${group.length}`), createSpan("name", text)];
  }

  function createNodeContent({ node, repeatCount }) {
    const trend = trendsByPath.get(node.path);
    return [
      createSpan("expander", node.children.length > 0 && createIcon("chevron")),
      createSpan("name", createTextTruncator(node.parent?.children.map(getName) ?? [])(getName(node))),
      repeatCount && createSpan("chip", `×${repeatCount}`),
      node.only &&
        createElement(
          "span",
          { class: "chip warning", title: `Only in ${node.only.join(", ")}` },
          `${node.only.length}/${page.runs.length}`,
        ),
      createSpan("type", node.type),
      node.severity && createSeverityBadge(node.severity, `${node.severity} in this layer or its children`),
      node.params > 0 && createSpan("params", formatCompact(node.params)),
      trendsByPath.size > 0 && createSpan("trend", trend && createSparkline([...trend], 40, 12)),
    ];
  }

  /** A row keeps its element while it is near the viewport, so that a live update cannot cancel a click on it. */
  function createRowElement({ id, group }) {
    function onclick(event) {
      const row = rows.find((candidate) => candidate.id === id);
      activeRowId = id;
      if (row.node?.children.length && event.target.closest(".expander")) setExpanded(row, !row.isExpanded);
      else selectRow(row, event.ctrlKey || event.metaKey);
    }
    return createElement("div", { class: `tree-row${group ? " repeat-toggle" : ""}`, role: "treeitem", onclick });
  }

  function renderRow(rowElement, row, index) {
    const { node } = row;
    setAttributes(rowElement, {
      id: `tree-row-${index}`,
      "data-path": node?.path,
      "aria-level": row.depth + 1,
      "aria-posinset": row.siblingIndex + 1,
      "aria-setsize": row.siblingCount,
      "aria-expanded": node?.children.length ? row.isExpanded : null,
      "aria-selected": !!node && node.path === page.layer,
      title: node && `${formatLayerPath(node.path)}: ${node.type}, ${formatNumber(node.params)} parameters`,
      style: `top:${index * ROW_HEIGHT_PX}px;--depth:${row.depth}`,
    });
    rowElement.classList.toggle("active", row.id === activeRowId);
    if (row.group)
      renderIfChanged(rowElement, [row.isExpanded, row.hiddenCount, row.group.length], () => createGroupContent(row));
    else {
      const { structureId, label, type, params, severity } = node;
      const inputs = [structureId, label, type, params, severity, trendsVersion];
      renderIfChanged(rowElement, inputs, () => createNodeContent(row));
    }
  }

  function renderRows() {
    const start = Math.max(Math.floor(element.scrollTop / ROW_HEIGHT_PX) - OVERSCAN_ROWS, 0);
    const end = Math.min(start + Math.ceil(element.clientHeight / ROW_HEIGHT_PX) + 2 * OVERSCAN_ROWS, rows.length);
    const rowElements = new Map();
    element.removeAttribute("aria-activedescendant");
    for (let index = start; index < end; index++) {
      const row = rows[index];
      const rowElement = elementsByRowId.get(row.id) ?? createRowElement(row);
      renderRow(rowElement, row, index);
      rowElements.set(row.id, rowElement);
      if (row.id === activeRowId) element.setAttribute("aria-activedescendant", rowElement.id);
    }
    elementsByRowId = rowElements;
    reconcileChildren(rowContainer, [...rowElements.values()]);
  }

  /** Move the keyboard focus to `row` and scroll it into view. */
  function activateRow(row) {
    if (!row) return;
    activeRowId = row.id;
    const top = rows.indexOf(row) * ROW_HEIGHT_PX;
    element.scrollTop = Math.min(Math.max(element.scrollTop, top + ROW_HEIGHT_PX - element.clientHeight), top);
    renderRows();
  }

  function setExpanded({ id, defaultExpanded, containsSelection }, isExpanded) {
    expansion.setExpanded([id], isExpanded, () => isExpanded === defaultExpanded && (isExpanded || !containsSelection));
  }

  /** List the rows that only the selection expands, so that they do not collapse when `node` is selected instead. */
  function keepExpandedRows(node) {
    const ancestors = new Set(walkToRoot(node.parent));
    const keptRows = rows.filter((row) => row.isExpanded && row.containsSelection && !row.defaultExpanded);
    const ids = keptRows.filter((row) => !ancestors.has(row.node)).map(({ id }) => id);
    expansion.setExpanded(ids, true, () => false);
  }

  function selectRow(row, isPin) {
    if (row.group) return setExpanded(row, !row.isExpanded);
    // Selecting a container expands it, and selecting it again toggles it.
    if (!isPin && row.node.children.length) setExpanded(row, row.node.path !== page.layer || !row.isExpanded);
    if (!isPin) keepExpandedRows(row.node);
    onSelect(row.node.path, isPin);
  }

  function onKeyDown(event) {
    const index = Math.max(
      rows.findIndex((row) => row.id === activeRowId),
      0,
    );
    const row = rows[index];
    const rowsPerPage = Math.floor(element.clientHeight / ROW_HEIGHT_PX);
    const moveFocus = (offset) => activateRow(rows[Math.min(Math.max(index + offset, 0), rows.length - 1)]);
    const handleKey = {
      ArrowDown: () => moveFocus(1),
      ArrowUp: () => moveFocus(-1),
      PageDown: () => moveFocus(rowsPerPage),
      PageUp: () => moveFocus(-rowsPerPage),
      Home: () => moveFocus(-rows.length),
      End: () => moveFocus(rows.length),
      ArrowRight: () => (row.isExpanded === false ? setExpanded(row, true) : row.isExpanded && moveFocus(1)),
      ArrowLeft: () => (row.isExpanded ? setExpanded(row, false) : activateRow(row.parent)),
      Enter: () => selectRow(row, event.ctrlKey || event.metaKey),
      " ": () => selectRow(row),
    }[event.key];
    if (!handleKey || !row || event.altKey) return;
    event.preventDefault();
    activeRowId = row.id;
    handleKey();
  }

  function update() {
    const selectedNode = tree.nodes.get(page.layer);
    const isNewSelection = selectedNode && page.layer !== previousLayer;
    const isLinkedSelection = previousLayer === undefined; // a link opens as it was copied
    const isNewQuery = getQuery() !== previousQuery;
    [previousLayer, previousQuery] = [page.layer, getQuery()];
    if (isNewQuery) expansion.reset((id) => id.startsWith(SEARCH_ID_PREFIX));
    if (isNewSelection && !isLinkedSelection) {
      const overrides = expansion.getOverrides();
      const ancestorPaths = [...walkToRoot(selectedNode.parent)].map(({ path }) => path);
      expansion.reset((id) => ancestorPaths.includes(id) && !overrides.get(id));
    }
    rows = tree.getRows(getQuery(), selectedNode, expansion.getOverrides());
    if (!rows.some((row) => row.id === activeRowId)) activeRowId = rows[0]?.id;
    rowContainer.style.height = `${rows.length * ROW_HEIGHT_PX}px`;
    noMatchesMessage.hidden = rows.length > 0;
    renderRows();
    if (isNewSelection) activateRow(rows.find((row) => row.node === selectedNode));
  }

  /** Set the sparklines from a Map of layer path to values. */
  function setTrends(trends) {
    trendsByPath = trends;
    trendsVersion++;
    renderRows();
  }

  return { element, noMatchesMessage, update, setTrends };
}
