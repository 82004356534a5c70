// One chart. It is drawn when it scrolls into view. The cursor, the selected x value and the zoom are shared by all.
import { createDiv, createElement, createSpan, renderIfChanged } from "../dom/elements.js";
import { formatNumber } from "../dom/format.js";
import { createIcon } from "../dom/widgets.js";
import { getZoomRange, urlState } from "../state/url-state.js";
import { countCaptionItems, countCaptionRows, createCaption } from "./caption.js";
import {
  createLineSample,
  formatPosition,
  getHeatmapCell,
  getLinePoints,
  getNearestPoints,
  getTooltipPoints,
  hideTooltip,
  showTooltip,
} from "./cursor-values.js";
import {
  KEYBOARD_HELP,
  getVisibleRange,
  handleChartKey,
  roundXValue,
  selectXValue,
  setZoomRange,
} from "./navigation.js";
import { drawFigure, getPlotGeometry } from "./plot.js";

const DRAG_THRESHOLD_PX = 6;
const MARKER_TOLERANCE_PX = 3;
const DOUBLE_CLICK_MS = 400;

const chartsByFrame = new WeakMap();
const visibleCharts = new Set();
let hover = null; // { chart, x } while the pointer is over a chart

const visibilityObserver = new IntersectionObserver((entries) => {
  for (const { target, isIntersecting } of entries) {
    const chart = chartsByFrame.get(target);
    if (isIntersecting) {
      visibleCharts.add(chart);
      chart.draw();
    } else visibleCharts.delete(chart);
  }
});
const resizeObserver = new ResizeObserver((entries) =>
  requestAnimationFrame(() => entries.forEach(({ target }) => chartsByFrame.get(target).draw())),
);
addEventListener("themechange", () => visibleCharts.forEach((chart) => chart.draw()));

const createOverlay = (className) => createElement("div", { class: className, hidden: true });

/** Set the position and size of `element` in pixels. An undefined dimension is left to the style sheet. */
function setRect(element, rect) {
  for (const [property, pixels] of Object.entries(rect)) element.style[property] = pixels == null ? "" : `${pixels}px`;
}

export class Chart {
  constructor() {
    this.title = createSpan("title");
    this.caption = createCaption();
    this.itemLegend = createDiv("legend");
    const toggleSize = () => urlState.set({ wide: urlState.get("wide") === this.id ? null : this.id });
    this.enlargeButton = createElement(
      "button",
      { class: "enlarge-button", onclick: toggleSize },
      createIcon("enlarge"),
    );
    this.plot = createElement("div", { class: "plot", role: "img" });
    this.cursor = createOverlay("cursor");
    this.selectedXMarker = createOverlay("selected-x");
    this.brush = createOverlay("brush");
    this.rowOutline = createOverlay("row-outline");
    this.frame = createElement(
      "div",
      {
        class: "frame",
        onpointerdown: (event) => this.onPointerDown(event),
        onpointermove: (event) => this.onPointerMove(event),
        onpointerup: (event) => this.onPointerUp(event),
        onpointerleave: () => this.resetPointerState(),
        onpointercancel: () => this.resetPointerState(),
        ondblclick: () => this.onDoubleClick(),
        onkeydown: (event) => this.onKeyDown(event),
      },
      [this.plot, this.cursor, this.selectedXMarker, this.brush, this.rowOutline],
    );
    const { position, values } = this.caption;
    const caption = createElement("figcaption", {}, this.title, position, values);
    this.element = createElement(
      "figure",
      { class: "chart" },
      caption,
      this.frame,
      this.itemLegend,
      this.enlargeButton,
    );
    chartsByFrame.set(this.frame, this);
    visibilityObserver.observe(this.frame);
    resizeObserver.observe(this.frame);
  }

  dispose() {
    this.cancelPendingClick();
    visibilityObserver.unobserve(this.frame);
    resizeObserver.unobserve(this.frame);
    visibleCharts.delete(this);
    Plotly.purge(this.plot);
  }

  /**
   * Set the figure without drawing it.
   *
   * @param {object} figure A Plotly figure from the API. `options.id` and `options.title` override its own.
   * @param {(traceMeta: object) => boolean} options.isTraceVisible Filters the traces.
   * @param {(layoutMeta: object) => boolean} [options.isHighlighted] Whether to highlight the title.
   * @param {(path: string, x: number) => void} [options.onLayerClick] Handles a click on a layer's cell or point.
   * @param {boolean} [options.fillsCard] Use the full width, and hide the caption unless the figure has its own.
   * @param {object} [options.yBounds] Overrides the bounds of the figure's data.
   */
  setFigure(figure, options) {
    const { meta } = figure.layout;
    const {
      id = meta.id,
      title = meta.title,
      isTraceVisible,
      isHighlighted,
      onLayerClick,
      fillsCard = false,
      yBounds,
    } = options;
    const traceMask = figure.data.map((trace) => isTraceVisible(trace.meta ?? {}));
    this.figure = { layout: figure.layout, data: figure.data.filter((_, index) => traceMask[index]) };
    this.isHeatmap = figure.data[0]?.type === "heatmap";
    // `axis` is "step", "batch", "epoch" or "time", and unset for other x axes, such as depth.
    Object.assign(this, { id, axis: meta.axis, onLayerClick, sourceFigure: figure });
    this.drawOptions = {
      xRange: meta.axis && getZoomRange() ? getVisibleRange(meta) : null,
      isLogEnabled: urlState.isEnabled("log"),
      yBounds,
      traceMask,
    };
    this.title.textContent = meta.caption ?? title;
    this.title.title = meta.help ?? title;
    this.enlargeButton.setAttribute("aria-label", `Enlarge or shrink ${title}`);
    this.plot.setAttribute("aria-label", `Chart of ${title}`);
    const keyboardAttributes = { tabindex: 0, role: "group", "aria-label": `${title}. ${KEYBOARD_HELP}.` };
    for (const [name, value] of Object.entries(keyboardAttributes)) {
      if (this.axis) this.frame.setAttribute(name, value);
      else this.frame.removeAttribute(name);
    }
    renderIfChanged(this.itemLegend, meta.item_colors ?? null, () =>
      meta.item_colors?.map(([name, color]) => createSpan(null, createLineSample({ color }), name)),
    );
    this.captionItemCount = this.hasCaptionValues() ? countCaptionItems(this.figure) : 0;
    this.element.classList.toggle("has-values", this.captionItemCount > 0);
    this.element.dataset.chart = id;
    this.element.classList.toggle("layer-heatmap", this.isHeatmap && fillsCard);
    this.element.classList.toggle("highlighted", !!isHighlighted?.(meta));
    this.element.classList.toggle("no-caption", fillsCard && !meta.caption);
    this.element.classList.toggle("full-width", fillsCard || urlState.get("wide") === id);
    this.element.style.setProperty("--chart-height", fillsCard ? `${meta.height ?? 200}px` : "");
  }

  /** Draw the figure, unless the chart is outside the viewport or nothing changed. */
  draw() {
    const rect = this.frame.getBoundingClientRect();
    if (!this.figure || !rect.width) return;
    this.element.dataset.valueRows = countCaptionRows(this.captionItemCount, rect.width);
    if (rect.top > innerHeight || rect.bottom < 0) return;
    const options = { ...this.drawOptions, width: Math.floor(rect.width), height: Math.floor(rect.height) };
    const optionsKey = JSON.stringify([options, document.documentElement.dataset.theme]);
    if (this.lastDraw?.sourceFigure !== this.sourceFigure || this.lastDraw.optionsKey !== optionsKey) {
      this.lastDraw = { sourceFigure: this.sourceFigure, optionsKey };
      drawFigure(this.plot, this.figure, options);
    }
    this.updateOverlays();
  }

  updateOverlays() {
    this.geometry = getPlotGeometry(this.plot);
    if (!this.geometry) return;
    const selectedX = this.axis && urlState.get(this.axis);
    this.selectedX = selectedX ? Number(selectedX) : null;
    this.positionOverlay(this.selectedXMarker, this.selectedX);
    this.moveCursor(this.sharesCursor() ? hover.x : null);
  }

  sharesCursor() {
    return !!hover && (hover.chart === this || (!!this.axis && hover.chart.axis === this.axis));
  }

  /** Move a full-height `overlay` to `x`. It is hidden if `x` is null or outside the axis range. */
  positionOverlay(overlay, x, widthPx) {
    overlay.hidden = x == null || !this.geometry.containsX(x);
    if (overlay.hidden) return;
    const { top, height } = this.geometry;
    setRect(overlay, { left: this.geometry.toPixel(x), top, width: widthPx, height });
  }

  /** Show the cursor and the caption values at `x`. For null, show the values at the selected x, or else the last. */
  moveCursor(x) {
    this.positionOverlay(this.cursor, x);
    const targetX = x ?? this.selectedX;
    const points = this.hasCaptionValues()
      ? getLinePoints(this.figure, targetX ?? this.geometry.toXValue(Infinity))
      : [];
    this.caption.setPoints(points, this.figure.layout.meta, targetX != null);
  }

  hasCaptionValues() {
    return !!this.axis && !this.isHeatmap;
  }

  /** Return the pointer's `pixel` and `x`, the `nearest` point, and the `points` and `module` there. */
  hitTest(event) {
    const rect = this.frame.getBoundingClientRect();
    const pixel = event.clientX - rect.left;
    const { left, top, height, toXValue } = this.geometry;
    const x = toXValue(pixel);
    if (this.isHeatmap) {
      const cell = getHeatmapCell(this.figure, x, (event.clientY - rect.top - top) / height);
      return { pixel, x, nearest: cell, cell, module: cell.module, points: [cell] };
    }
    const points = this.axis
      ? getTooltipPoints(this.figure, x, toXValue(left + MARKER_TOLERANCE_PX) - toXValue(left))
      : getNearestPoints(this.figure, x, ["line", "marks"]);
    const nearest = points.toSorted((a, b) => a.distance - b.distance)[0] ?? { x: roundXValue(this.axis, x) };
    const module = this.figure.layout.meta.modules?.[nearest.x];
    return { pixel, x, nearest, module, points: this.axis ? points : points.filter((point) => point.x === nearest.x) };
  }

  isDragging(hit) {
    return this.axis && this.dragStart && Math.abs(hit.pixel - this.dragStart.pixel) > DRAG_THRESHOLD_PX;
  }

  onPointerDown(event) {
    if (!this.geometry || event.button !== 0) return;
    this.cancelPendingClick();
    this.dragStart = this.hitTest(event);
    this.frame.setPointerCapture(event.pointerId);
  }

  onPointerMove(event) {
    if (!this.geometry) return;
    const hit = this.hitTest(event);
    const snappedX = hit.nearest.x;
    if (this.isDragging(hit)) {
      const widthPx = Math.abs(this.geometry.toPixel(hit.x) - this.geometry.toPixel(this.dragStart.x));
      this.positionOverlay(this.brush, Math.min(hit.x, this.dragStart.x), widthPx);
    }
    hover = { chart: this, x: snappedX };
    for (const chart of visibleCharts) if (chart.geometry && chart.sharesCursor()) chart.moveCursor(snappedX);
    if (hit.cell) this.outlineRow(hit.cell);
    const heading = this.axis
      ? formatPosition(this.axis, hit.nearest)
      : (this.figure.layout.meta.labels?.[Math.round(snappedX)] ?? formatNumber(snappedX));
    showTooltip(event, heading, hit.points, this.axis);
  }

  outlineRow({ rowFromTop, rowCount }) {
    const { left, top, width, height } = this.geometry;
    const rowHeight = height / rowCount;
    this.rowOutline.hidden = false;
    setRect(this.rowOutline, { left, top: top + rowFromTop * rowHeight, width, height: rowHeight });
  }

  /** A drag zooms. A click opens the layer under the pointer, or else selects the x value. */
  onPointerUp(event) {
    const { dragStart, axis } = this;
    if (!dragStart) return;
    const hit = this.hitTest(event);
    const wasDragging = this.isDragging(hit);
    this.resetPointerState();
    if (wasDragging) {
      setZoomRange(this.figure.layout.meta, Math.min(dragStart.x, hit.x), Math.max(dragStart.x, hit.x));
      return;
    }
    const applyClick = () => {
      this.cancelPendingClick();
      if (hit.module != null) this.onLayerClick?.(hit.module, axis && roundXValue(axis, hit.nearest.x));
      else if (axis) selectXValue(axis, hit.nearest.x);
    };
    if (!axis || !getZoomRange()) return applyClick();
    // While zoomed, a click waits: it may be the start of a double-click, which only resets the zoom.
    this.clickTimer = setTimeout(applyClick, DOUBLE_CLICK_MS);
    this.frame.setAttribute("aria-busy", true);
  }

  cancelPendingClick() {
    clearTimeout(this.clickTimer);
    this.frame.removeAttribute("aria-busy");
  }

  onDoubleClick() {
    this.cancelPendingClick();
    if (this.axis) urlState.set({ range: null });
  }

  onKeyDown(event) {
    if (!this.axis || event.ctrlKey || event.metaKey || event.altKey) return;
    const selectedX = urlState.get(this.axis);
    if (handleChartKey(event, this.figure, selectedX ? Number(selectedX) : null)) event.preventDefault();
  }

  resetPointerState() {
    this.dragStart = hover = null;
    this.brush.hidden = this.rowOutline.hidden = true;
    hideTooltip();
    for (const chart of visibleCharts) if (chart.geometry) chart.moveCursor(null);
  }
}
