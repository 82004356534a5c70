// A treemap of one cost. It zooms to the selected layer, so it stays in sync with the tree and the table.
import { plotlyLoaded } from "../../charts/plot.js";
import { formatCost } from "../../components/trace.js";
import { createElement, getThemeColor } from "../../dom/elements.js";
import { formatLayerPath, formatNumber } from "../../dom/format.js";
import { urlState } from "../../state/url-state.js";

const MAX_LEVELS = 4;
const HEADER_HEIGHT_PX = 24; // with less, Plotly hides the labels in Firefox, whose text boxes are taller
const MIN_TILE_FRACTION = 0.003; // siblings with a smaller fraction of the area are merged into one tile
const MIN_WRAPPED_FRACTION = 0.98; // below 1, because every call has a little time of its own
const TYPE_COLORS = ["#e8590c", "#3b82c4", "#2a9d78", "#9a6fc2", "#c9a227"];

/** Escape `text` for Plotly, which interprets some HTML tags in labels. */
const escapeHtml = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;");

export const sumBy = (items, getValue) => items.reduce((sum, item) => sum + getValue(item), 0);

/** Blend two hex colors of 3 or 6 digits. `opacity` is the weight of `foreground`. */
function blendColors(background, foreground, opacity) {
  const parseChannels = (hex) =>
    hex
      .slice(1)
      .match(hex.length < 7 ? /./g : /../g)
      .map((digits) => parseInt(digits.padEnd(2, digits), 16));
  const foregroundChannels = parseChannels(foreground);
  const blendChannel = (value, index) => Math.round(value + (foregroundChannels[index] - value) * opacity);
  return `rgb(${parseChannels(background).map(blendChannel)})`;
}

/** Return a Map from each layer to the sum of `selfColumn` over its subtree. */
function computeSubtreeCosts(root, selfColumn) {
  const costs = new Map();
  const visitLayer = (layer) => {
    costs.set(layer, (layer[selfColumn] ?? 0) + sumBy(layer.children, visitLayer));
    return costs.get(layer);
  };
  visitLayer(root);
  return costs;
}

/** Return the path of `layer` below `ancestor`. A bare index gets its container's name, as in "blocks.3". */
function getRelativeName({ path, name }, ancestor) {
  const relativePath = ancestor?.path ? path.slice(ancestor.path.length + 1) : path;
  return /^\d+$/.test(relativePath) ? path.split(".").slice(-2).join(".") : relativePath || name;
}

/** Return `{ layer, parent, name, isLeaf, value }` for each tile. `value` excludes its children, as Plotly expects. */
function buildTiles(root, selectedLayer, { totalColumn, selfColumn }) {
  const costs = computeSubtreeCosts(root, selfColumn);
  const listChildren = (layer) => layer.children.filter((child) => costs.get(child) > 0);
  /** A wrapper has nearly all of its cost in one child. It gets no tile, so it uses no space and no level. */
  const isWrapper = (layer) => {
    const children = listChildren(layer);
    return children.length === 1 && costs.get(children[0]) >= costs.get(layer) * MIN_WRAPPED_FRACTION;
  };
  const skipWrappers = (layer) => (isWrapper(layer) ? skipWrappers(listChildren(layer)[0]) : layer);
  const findParent = ({ parentLayer }) =>
    parentLayer && isWrapper(parentLayer) ? findParent(parentLayer) : parentLayer;

  let zoomRoot = skipWrappers(selectedLayer ?? root);
  // A layer without tiles inside is shown among its siblings.
  if (!listChildren(zoomRoot).length) {
    do zoomRoot = findParent(zoomRoot) ?? skipWrappers(root);
    while (!costs.get(zoomRoot));
  }
  const tiles = [];
  const addTile = (layer, isLeaf, value) => {
    const parent = findParent(layer);
    tiles.push({ layer, parent, name: getRelativeName(layer, parent), isLeaf, value });
  };
  const addPlaceholderTile = (parent, idSuffix, name, value) => {
    const layer = { name, type: "", number: parent.number + idSuffix, path: parent.path, [totalColumn]: value };
    tiles.push({ layer, parent, name, isLeaf: true, value });
  };
  const addSubtree = (layer, level) => {
    const children = level < MAX_LEVELS ? listChildren(layer).map(skipWrappers) : [];
    const remainder = Math.max(costs.get(layer) - sumBy(children, (child) => costs.get(child)), 0);
    const hasSelfTile = children.length > 0 && remainder >= costs.get(zoomRoot) * MIN_TILE_FRACTION;
    addTile(layer, !children.length, hasSelfTile ? 0 : remainder);
    if (hasSelfTile) addPlaceholderTile(layer, "own", "own cost", remainder);
    const smallChildren = children.filter(
      (child) => costs.get(child) < costs.get(zoomRoot) * MIN_TILE_FRACTION && child !== selectedLayer,
    );
    const mergedChildren = new Set(smallChildren.length > 1 ? smallChildren : []);
    for (const child of children) if (!mergedChildren.has(child)) addSubtree(child, level + 1);
    if (!mergedChildren.size) return;
    const value = sumBy(smallChildren, (child) => costs.get(child));
    addPlaceholderTile(layer, "small", `${formatNumber(mergedChildren.size)} small layers`, value);
  };
  addSubtree(zoomRoot, 1);
  // The ancestors form Plotly's path bar.
  for (let ancestor = findParent(zoomRoot); ancestor; ancestor = findParent(ancestor)) addTile(ancestor, false, 0);
  return tiles;
}

/** Color leaf tiles by layer type. The types with the largest total cost get TYPE_COLORS, and the others are gray. */
function getTileColors(tiles, selectedLayer) {
  const leavesByType = Map.groupBy(
    tiles.filter(({ isLeaf }) => isLeaf),
    ({ layer }) => layer.type,
  );
  const getTypeCost = (type) => sumBy(leavesByType.get(type), ({ value }) => value);
  const rankedTypes = [...leavesByType.keys()].filter(Boolean).sort((a, b) => getTypeCost(b) - getTypeCost(a));
  const [background, gray, containerColor] = ["surface", "text-muted", "surface-muted"].map(getThemeColor);
  return tiles.map(({ layer, isLeaf }) =>
    isLeaf
      ? blendColors(
          background,
          TYPE_COLORS[rankedTypes.indexOf(layer.type)] ?? gray,
          layer === selectedLayer ? 0.55 : 0.28,
        )
      : containerColor,
  );
}

function buildFigure(root, selectedLayer, columns) {
  const { totalColumn } = columns;
  const tiles = buildTiles(root, selectedLayer, columns);
  const [zoomTile] = tiles;
  const layers = tiles.map(({ layer }) => layer);
  const getTileId = (layer) => (layer ? `n${layer.number}` : "");
  const getFullName = (layer) => (layer.type ? formatLayerPath(layer.path) : layer.name);
  const formatTotal = (layer) => formatCost(totalColumn, layer[totalColumn]);
  const [textColor, background, borderColor] = ["text", "surface", "border"].map(getThemeColor);
  const trace = {
    type: "treemap",
    ids: layers.map(getTileId),
    parents: tiles.map(({ parent }) => getTileId(parent)),
    level: getTileId(zoomTile.layer),
    labels: tiles.map(({ name }) => escapeHtml(name)),
    values: tiles.map(({ value }) => value),
    text: layers.map((layer) => `${formatTotal(layer)}<br>${escapeHtml(layer.type)}`),
    hovertext: layers.map(
      (layer) => `${escapeHtml(getFullName(layer))}<br>${formatTotal(layer)} ${escapeHtml(layer.type)}`,
    ),
    customdata: layers.map((layer) => layer.path),
    hoverinfo: "text",
    textinfo: "label+text",
    textfont: { color: textColor, size: 12 },
    marker: {
      colors: getTileColors(tiles, selectedLayer),
      line: { color: background, width: 1 },
      pad: { t: HEADER_HEIGHT_PX, l: 3, r: 3, b: 3 },
      cornerradius: 3,
    },
    tiling: { pad: 1 },
    pathbar: { textfont: { color: textColor, size: 12 }, thickness: HEADER_HEIGHT_PX },
  };
  const layout = {
    margin: { t: zoomTile.parent ? HEADER_HEIGHT_PX + 6 : 0, l: 0, r: 0, b: 0 },
    paper_bgcolor: "transparent",
    font: { family: getComputedStyle(document.documentElement).fontFamily },
    uniformtext: { minsize: 10, mode: "hide" },
    hoverlabel: { bgcolor: background, bordercolor: borderColor, font: { color: textColor } },
  };
  return { trace, layout };
}

export function createTreemap() {
  const element = createElement("div", {
    class: "treemap",
    role: "img",
    "aria-label": "Treemap of the costs in the table",
  });
  let hasClickHandler = false;
  new ResizeObserver(() => element.data && element.clientWidth && Plotly.Plots.resize(element)).observe(element);

  /** Draw the cost in `columns`, whose `totalColumn` includes a layer's descendants and whose `selfColumn` does not. */
  async function draw(root, selectedLayer, columns) {
    const { trace, layout } = buildFigure(root, selectedLayer, columns);
    await plotlyLoaded;
    await Plotly.react(element, [trace], layout, { displayModeBar: false });
    if (hasClickHandler) return;
    hasClickHandler = true;
    element.on("plotly_treemapclick", ({ points }) => {
      urlState.set({ layer: points[0].customdata });
      return false; // cancels Plotly's zoom, because the redraw zooms to the new selection
    });
  }

  return { element, draw };
}
