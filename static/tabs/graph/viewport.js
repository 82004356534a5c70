// Pan and zoom. The SVG is in an ordinary scroll container, so the browser handles the wheel, touch and arrow keys.
// The URL parameter `zoom` is "scale:x:y", where x and y are the SVG coordinates of the container's top center.
import { createElement, setChildren } from "../../dom/elements.js";
import { urlState } from "../../state/url-state.js";

const MIN_SCALE = 0.02;
const MAX_SCALE = 3;
const MIN_INITIAL_SCALE = 0.6; // the smallest scale at which the text is readable
const DRAG_THRESHOLD_PX = 4;

function enableDragToPan(element) {
  let dragStart = null;
  element.addEventListener("pointerdown", ({ pointerType, button, clientX, clientY }) => {
    const { scrollLeft, scrollTop } = element;
    dragStart = pointerType === "mouse" && button === 0 ? { clientX, clientY, scrollLeft, scrollTop } : null;
  });
  element.addEventListener("pointermove", ({ buttons, clientX, clientY, pointerId }) => {
    if (!dragStart || !buttons) return;
    const [deltaX, deltaY] = [clientX - dragStart.clientX, clientY - dragStart.clientY];
    // With the pointer captured, the click event that ends a drag targets the container instead of a node.
    if (Math.hypot(deltaX, deltaY) > DRAG_THRESHOLD_PX) element.setPointerCapture(pointerId);
    if (element.hasPointerCapture(pointerId))
      element.scrollTo(dragStart.scrollLeft - deltaX, dragStart.scrollTop - deltaY);
  });
  for (const eventType of ["pointerup", "pointercancel"]) element.addEventListener(eventType, () => (dragStart = null));
}

export function createViewport() {
  const element = createElement("div", {
    class: "flow-viewport",
    tabindex: 0,
    role: "group",
    "aria-label": "Data-flow graph",
  });
  let svg = null;
  let scale = null;
  let appliedZoom = null; // the URL's `zoom` when it was last read or written
  let savedView = null; // the result of `serializeView` at that time
  let appliedHeight = null; // the container's height at that time, which limits the scroll position
  const getViewBox = () => svg.viewBox.baseVal;

  /** Return the offset in pixels from the SVG's top left corner to the center of the container's top edge. */
  function getAnchorOffset() {
    const [bounds, rect] = [element.getBoundingClientRect(), svg.getBoundingClientRect()];
    return [bounds.x + element.clientWidth / 2 - rect.x, bounds.y - rect.y];
  }

  /** Return the SVG x coordinate of the first node's center. A graph wider than the container starts there. */
  function getFirstNodeX() {
    const rect = (svg.querySelector("[data-node='0']") ?? svg).getBoundingClientRect();
    return (rect.x + rect.width / 2 - svg.getBoundingClientRect().x) / scale;
  }

  const serializeView = () =>
    [Number(scale.toPrecision(4)), ...getAnchorOffset().map((offset) => Number((offset / scale).toFixed(1)))].join(":");

  /** Write the scale and the scroll position to the URL. Without `force`, only if they changed. */
  function saveZoom({ force = false } = {}) {
    if (!element.checkVisibility() || scale == null || (!force && serializeView() === savedView)) return;
    appliedZoom = savedView = serializeView();
    appliedHeight = element.clientHeight;
    urlState.set({ zoom: appliedZoom }, { replace: true });
  }

  /** Apply the URL's `zoom` if it changed. By default the SVG is scaled to the container's width. */
  function restoreZoom() {
    if (!element.checkVisibility()) return;
    if (scale != null && urlState.get("zoom") === appliedZoom && element.clientHeight === appliedHeight) return;
    appliedZoom = urlState.get("zoom");
    appliedHeight = element.clientHeight;
    const { width } = getViewBox();
    const numbers = appliedZoom?.split(":").map(Number) ?? [];
    const defaultScale = Math.max(Math.min(element.clientWidth / width, 1), MIN_INITIAL_SCALE);
    const isValid = numbers.length === 3 && numbers.every(Number.isFinite);
    setScale(isValid ? numbers[0] : defaultScale);
    const [x, y] = isValid ? numbers.slice(1) : [getFirstNodeX(), 0];
    const [offsetX, offsetY] = getAnchorOffset();
    element.scrollBy(x * scale - offsetX, y * scale - offsetY);
    savedView = serializeView();
  }

  function setScale(requestedScale) {
    scale = Math.min(Math.max(requestedScale, MIN_SCALE), MAX_SCALE);
    svg.setAttribute("width", getViewBox().width * scale);
    svg.setAttribute("height", getViewBox().height * scale);
  }

  /** Multiply the scale by `factor`, keeping the point under `pointerEvent`, or else the center, fixed. */
  function zoomBy(factor, pointerEvent) {
    const containerRect = element.getBoundingClientRect();
    const x = pointerEvent?.clientX ?? containerRect.x + containerRect.width / 2;
    const y = pointerEvent?.clientY ?? containerRect.y + containerRect.height / 2;
    const oldRect = svg.getBoundingClientRect();
    setScale(scale * factor);
    const newRect = svg.getBoundingClientRect();
    element.scrollBy(
      newRect.x + ((x - oldRect.x) * newRect.width) / oldRect.width - x,
      newRect.y + ((y - oldRect.y) * newRect.height) / oldRect.height - y,
    );
    saveZoom();
  }

  function zoomToFit() {
    const { width, height } = getViewBox();
    setScale(Math.min((element.clientWidth - 8) / width, (element.clientHeight - 8) / height, 1));
    saveZoom();
  }

  /** Show `newSvg` at the current scale. Call `restoreZoom` afterwards. */
  function setSvg(newSvg) {
    svg = newSvg;
    setChildren(element, svg);
    if (scale != null) setScale(scale);
  }

  /** Scroll so that the top left corner of `nodeElement` is at that of `targetRect`. */
  function alignToRect(nodeElement, targetRect) {
    const rect = nodeElement.getBoundingClientRect();
    element.scrollBy(rect.x - targetRect.x, rect.y - targetRect.y);
  }

  function scrollIntoView(nodeElement) {
    const bounds = element.getBoundingClientRect();
    const rect = nodeElement.getBoundingClientRect();
    if (
      rect.top >= bounds.top &&
      rect.bottom <= bounds.bottom &&
      rect.left >= bounds.left &&
      rect.right <= bounds.right
    )
      return;
    element.scrollBy(rect.x + rect.width / 2 - bounds.x - bounds.width / 2, rect.y - bounds.y - bounds.height / 3);
    saveZoom();
  }

  function onWheel(event) {
    if (!event.ctrlKey && !event.metaKey) return; // a pinch gesture is a wheel event with ctrlKey set
    event.preventDefault();
    zoomBy(Math.exp(-Math.min(Math.max(event.deltaY, -30), 30) / 150), event);
  }

  element.addEventListener("wheel", onWheel, { passive: false });
  element.addEventListener("scrollend", () => saveZoom());
  enableDragToPan(element);
  return { element, zoomBy, zoomToFit, setSvg, saveZoom, restoreZoom, alignToRect, scrollIntoView };
}
