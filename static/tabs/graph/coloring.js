// Colors the graph's nodes by a cost, or by a recorded statistic at one x value.
import { ApiError } from "../../api/client.js";
import { createIncrementalFetcher } from "../../api/fetchers.js";
import { getRunEndpoint } from "../../api/urls.js";
import { createStatisticSelects, createXValuePicker } from "../../components/controls.js";
import { formatCost } from "../../components/trace.js";
import { createElement, createSpan, renderIfChanged } from "../../dom/elements.js";
import { formatLayerPath, formatStatistic } from "../../dom/format.js";
import { createSelect } from "../../dom/widgets.js";
import { isPerCall } from "../../state/metadata.js";
import { urlState } from "../../state/url-state.js";
import { fitClusterTitles, styleNode } from "./nodes.js";
import { findExtremeCall, groupCallsByNode } from "./statistic.js";

/**
 * @typedef {object} Coloring
 * @property {(node: object) => {value?: number, text?: string, tooltip?: string, isNonFinite?: boolean}} describeNode
 * @property {{low: number, high: number, logarithmic?: boolean, lowest_is_extreme?: boolean}} [scale]
 * @property {(value: number) => string} [formatValue]
 * @property {string} [note] The text after the legend's color bar.
 */

const COST_OPTIONS = [
  ["macs", "by MACs"],
  ["params", "by parameters"],
  ["total_bytes", "by memory"],
  ["latency", "by time"],
];
const MAX_TINT_PERCENT = 60; // keeps the text readable
const NO_COLORING = { describeNode: () => ({}) };

/** Return the fill for `value`. Values beyond the scale get the color of its end. */
function getTint(value, { low, high, logarithmic, lowest_is_extreme: isReversed }) {
  const clamped = Math.min(Math.max(value, low), high);
  const fraction = logarithmic ? Math.log(clamped / low) / Math.log(high / low) : Math.abs(clamped) / high;
  const percent = (isReversed ? 1 - fraction : fraction) * MAX_TINT_PERCENT;
  return `color-mix(in srgb, var(--${clamped < 0 ? "info" : "accent"}) ${percent}%, var(--surface))`;
}

function renderLegend({ scale, formatValue, note }) {
  const noteElement = !!note && createSpan("muted", note);
  if (!scale) return noteElement;
  const stops = [scale.low, ...(scale.low < 0 ? [0] : []), scale.high].map((value) => getTint(value, scale));
  const gradient = createElement("i", { style: `background:linear-gradient(90deg,${stops})` });
  const highText = formatValue(scale.high) + (scale.logarithmic ? " (log)" : "");
  return [createSpan("flow-scale", formatValue(scale.low), gradient, highText), noteElement];
}

/** @returns {Coloring} */
function createCostColoring(graph, column) {
  const formatValue = (value) => formatCost(column, value);
  const getValue = (node) => (node.kind !== "cluster" && node.costs[column]) || 0;
  // The total of a folded repeat would take the whole scale, and leave every other node without color.
  const getValuePerRepetition = (node) => getValue(node) / node.repetition_count;
  const high = graph.nodes.reduce((largest, node) => Math.max(largest, getValuePerRepetition(node)), 0);
  if (!high) return { ...NO_COLORING, note: "No node has this cost." };
  function describeNode(node) {
    const value = getValuePerRepetition(node);
    const suffix = node.repetition_count > 1 ? ` ×${node.repetition_count}` : "";
    return value ? { value, text: formatValue(value) + suffix } : {};
  }
  return { describeNode, scale: { low: 0, high }, formatValue };
}

/** @returns {Coloring} */
function createStatisticColoring(graph, { calls, scale, phase, notes }, page) {
  const { ttype, stat } = page.statistic;
  const note = [...(page.run.phases.length > 1 ? [`The ${phase} phase is shown.`] : []), ...notes].join(" ");
  if (!calls.length)
    return { ...NO_COLORING, note: `Not recorded at this ${page.axis}${phase ? ` in ${phase}` : ""}.` };
  const formatValue = (value) => formatStatistic(stat, value);
  const callsByNode = groupCallsByNode(graph.nodes, calls, isPerCall(ttype));

  function describeNode(node) {
    const nodeCalls = callsByNode.get(node);
    const isNonFinite = nodeCalls.some((call) => call.non_finite);
    const extreme = findExtremeCall(nodeCalls, scale.lowest_is_extreme);
    if (!extreme) return { isNonFinite };
    const { module, call, value } = extreme;
    const isOneOfSeveral = nodeCalls.filter((other) => Number.isFinite(other.value)).length > 1;
    const prefix = scale.lowest_is_extreme || value < 0 ? "down to " : "up to ";
    const tooltip = `${formatValue(value)} in ${formatLayerPath(module)}${call ? `, call ${call + 1}` : ""}`;
    return { value, text: (isOneOfSeveral ? prefix : "") + formatValue(value), tooltip, isNonFinite };
  }

  // The ends of the scale are fitted to the values, so two digits suffice.
  return { describeNode, scale, formatValue: (value) => formatValue(Number(value.toPrecision(2))), note };
}

export function createColoring(page) {
  const selects = createSpan("field");
  const legend = createSpan("field flow-legend");
  const picker = createXValuePicker(page);
  const fetchIncremental = createIncrementalFetcher(page);

  async function loadStatisticColoring(graph) {
    const { x, rank, phase } = page.chartParams;
    const params = { ...page.statistic, x, at: page.selectedX, rank, phase };
    let response;
    try {
      response = await fetchIncremental(getRunEndpoint(page.run.name, "graph"), params);
    } catch (error) {
      if (!(error instanceof ApiError)) throw error;
      picker.element.hidden = true;
      return { ...NO_COLORING, note: error.message }; // the graph and its dropdowns stay usable
    }
    picker.element.hidden = response.at == null;
    if (response.at == null) return { ...NO_COLORING, note: `No recorded batch of this phase has the ${x} axis.` };
    picker.update(response.extent, response.at);
    return createStatisticColoring(graph, response, page);
  }

  /** Render the dropdowns. Returns the color mode: "", "statistic" or a cost's name. */
  function renderSelects(graph) {
    const options = [["", "no color"], ...COST_OPTIONS.filter(([name]) => name !== "latency" || graph.timed)];
    if (page.statistic.ttype) options.push(["statistic", "by statistic"]);
    const mode = options.find(([name]) => name === urlState.get("color"))?.[0] ?? "";
    renderIfChanged(selects, [options, mode, page.statistic, page.statsByTtype], () => [
      createSelect("Color by", options, mode, (color) => urlState.set({ color: color || null })),
      mode === "statistic" && createStatisticSelects(page, "Graph"),
    ]);
    return mode;
  }

  async function update(graph, nodeViews) {
    const mode = renderSelects(graph);
    let coloring = NO_COLORING;
    if (mode === "statistic") coloring = await loadStatisticColoring(graph);
    else {
      picker.element.hidden = true;
      if (mode) coloring = createCostColoring(graph, mode);
    }
    for (const nodeView of nodeViews) {
      const { value, ...description } = coloring.describeNode(nodeView.node);
      styleNode(nodeView, { ...description, tint: value == null ? "" : getTint(value, coloring.scale) });
    }
    fitClusterTitles(nodeViews);
    renderIfChanged(legend, [mode, page.statistic, coloring.scale, coloring.note], () => renderLegend(coloring));
  }

  picker.element.hidden = true;
  return { elements: [selects, picker.element, legend], update };
}
