// The tree table of layer costs. Sorting reorders siblings and keeps each layer under its parent.
// The URL parameter `rest` lists a parent once for each time that more of its children were requested.
import { formatCost } from "../../components/trace.js";
import { createElement, createSpan, setChildren } from "../../dom/elements.js";
import { formatLayerPath, formatNumber } from "../../dom/format.js";
import { createIcon, createTableContainer } from "../../dom/widgets.js";
import { createExpansionState } from "../../state/expansion.js";
import { urlState } from "../../state/url-state.js";

const MAX_INITIAL_ROWS = 40;
const INITIAL_CHILD_LIMIT = 50;
const INDENT_PX = 16;
const SCROLL_MARGIN_PX = 32;

const expansion = createExpansionState("expand", "collapse");

/** Sort by the URL parameter `by`: a column name, with a leading "-" for descending order. */
function sortLayers(layers, columns) {
  const [, minusSign, name] = (urlState.get("by") ?? "").match(/^(-?)(.*)$/s);
  if (!columns.some((column) => column.name === name)) return layers;
  const compareValues = (a, b) =>
    typeof a === "string" || typeof b === "string" ? `${a}`.localeCompare(`${b}`, "en", { numeric: true }) : a - b;
  return layers.toSorted((a, b) => (minusSign ? -1 : 1) * compareValues(a[name] ?? -1, b[name] ?? -1));
}

/** Create a header cell. Clicks cycle through descending, ascending and unsorted. */
function createColumnHeader({ name, title, numeric }) {
  const sort = urlState.get("by");
  const direction = sort === name ? "ascending" : sort === `-${name}` ? "descending" : null;
  const nextSort = direction ? { descending: name, ascending: null }[direction] : `-${name}`;
  const button = createElement(
    "button",
    { "data-focus-key": name, onclick: () => urlState.set({ by: nextSort }) },
    title,
  );
  return createElement("th", { class: numeric ? "numeric" : null, "aria-sort": direction }, button);
}

export function createCostCell(layer, { name, numeric }) {
  const value = name === "calls" && !layer.calls ? null : layer[name];
  const isFraction = name.endsWith("_share");
  const attributes = {
    class: [numeric && "numeric", !value && "muted", isFraction && "fraction"].filter(Boolean).join(" "),
    title: Number.isInteger(value) ? value.toLocaleString("en-US") : typeof value === "string" ? value : null,
    style: isFraction ? `--fraction:${Math.min(value ?? 0, 1)}` : null,
  };
  return createElement("td", attributes, createSpan(numeric ? null : "truncate", formatCost(name, value)));
}

const createIndentedLabel = (depth, ...children) =>
  createElement("span", { class: "name", style: `padding-left:${depth * INDENT_PX}px` }, children);

const createExpanderSpacer = () => createElement("i");

/** Return the paths of the layers to expand so that at most MAX_INITIAL_ROWS rows are visible. */
function selectInitialPaths(root) {
  const paths = new Set();
  let rowCount = 1;
  for (let level = [root]; level.length; level = level.flatMap((layer) => layer.children)) {
    const previousRowCount = rowCount;
    rowCount += level.reduce((sum, layer) => sum + layer.children.length, 0);
    // Wrappers with one child are always expanded, and so is the first level that branches.
    if (rowCount > MAX_INITIAL_ROWS && previousRowCount > paths.size + 1) break;
    for (const layer of level) paths.add(layer.path);
  }
  return paths;
}

export function createCostTable(page) {
  const element = createTableContainer("Costs by layer");
  let initialPaths = null; // the layers that are expanded by default
  let overrides = null;
  let content = null; // { root, selectedLayer, columns }
  let previousLayer;

  function setExpanded(paths, isExpanded) {
    // A collapsed ancestor of the selected layer is listed too, or a link would expand it.
    const isDefault = (path) => initialPaths.has(path) === isExpanded && (isExpanded || !containsSelection(path));
    expansion.setExpanded(paths, isExpanded, isDefault);
  }

  const isLayerExpanded = (path) => overrides.get(path) ?? initialPaths.has(path);
  const containsSelection = (path) => `${content.selectedLayer?.path}.`.startsWith(`${path}.`);

  function createExpander({ path }) {
    const isExpanded = isLayerExpanded(path);
    const onclick = () => setExpanded([path], !isExpanded);
    const attributes = {
      "aria-expanded": isExpanded,
      "aria-label": `Layers in ${formatLayerPath(path)}`,
      "data-focus-key": `expand ${path}`,
      onclick,
    };
    return createElement("button", attributes, createIcon("chevron"));
  }

  function createLayerRow(layer, depth) {
    const { path } = layer;
    const linkAttributes = {
      ...urlState.getLinkAttributes({ layer: path }),
      "data-focus-key": `layer ${path}`,
      title: formatLayerPath(path),
    };
    const label = createIndentedLabel(
      depth,
      layer.children.length ? createExpander(layer) : createExpanderSpacer(),
      createElement("a", linkAttributes, layer.name),
      createSpan("muted", layer.type),
      layer.note && createSpan("chip", layer.note),
    );
    const costCells = content.columns.map((column) => createCostCell(layer, column));
    return createElement(
      "tr",
      { class: layer === content.selectedLayer ? "selected" : null, "data-path": path },
      createElement("td", {}, label),
      costCells,
    );
  }

  function createShowMoreRow(parentPath, depth, hiddenCount) {
    const onclick = () => urlState.set({ rest: [...urlState.getAll("rest"), parentPath] }, { replace: true });
    const button = createElement("button", { class: "muted", onclick }, `${formatNumber(hiddenCount)} more…`);
    const label = createIndentedLabel(depth, createExpanderSpacer(), button);
    return createElement("tr", {}, createElement("td", { colspan: content.columns.length + 1 }, label));
  }

  function* generateRows(layer, depth) {
    yield createLayerRow(layer, depth);
    if (!isLayerExpanded(layer.path)) return;
    const limit = INITIAL_CHILD_LIMIT * 4 ** urlState.getAll("rest").filter((path) => path === layer.path).length;
    const visibleChildren = sortLayers(layer.children, content.columns).filter(
      (child, index) => index < limit || containsSelection(child.path),
    );
    for (const child of visibleChildren) yield* generateRows(child, depth + 1);
    const hiddenCount = layer.children.length - visibleChildren.length;
    if (hiddenCount) yield createShowMoreRow(layer.path, depth + 1, hiddenCount);
  }

  function renderTable() {
    const focusKey = element.contains(document.activeElement) && document.activeElement.dataset.focusKey;
    const head = createElement(
      "thead",
      {},
      createElement("tr", {}, createElement("th", {}, "Layer"), content.columns.map(createColumnHeader)),
    );
    const body = createElement("tbody", {}, [...generateRows(content.root, 0)]);
    setChildren(element, createElement("table", { class: "table costs" }, head, body));
    if (focusKey)
      [...element.querySelectorAll("[data-focus-key]")].find(({ dataset }) => dataset.focusKey === focusKey)?.focus();
  }

  function scrollToSelectedRow() {
    const row = element.querySelector(".selected");
    if (!row) return;
    const offset = row.offsetTop - element.scrollTop;
    if (offset < SCROLL_MARGIN_PX || offset > element.clientHeight - SCROLL_MARGIN_PX)
      element.scrollTop = row.offsetTop - element.clientHeight / 2;
  }

  function update(root, selectedLayer, columns) {
    if (root !== content?.root) initialPaths = selectInitialPaths(root);
    const isNewSelection = page.layer !== previousLayer;
    const keptCollapsed = content ? [] : urlState.getAll("collapse"); // a link opens as it was copied
    content = { root, selectedLayer, columns };
    if (isNewSelection) {
      const ancestorPaths = [];
      for (let ancestor = selectedLayer?.parentLayer; ancestor; ancestor = ancestor.parentLayer)
        if (!keptCollapsed.includes(ancestor.path)) ancestorPaths.push(ancestor.path);
      if (ancestorPaths.length) setExpanded(ancestorPaths, true);
    }
    overrides = expansion.getOverrides();
    previousLayer = page.layer;
    renderTable();
    if (isNewSelection) scrollToSelectedRow();
  }

  return { element, update };
}
