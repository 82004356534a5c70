// The values above a chart. Each is shown with the x value that it was recorded at.
import { createElement, createSpan, setChildren } from "../dom/elements.js";
import { createLineSample, formatPosition, getLinePoints } from "./cursor-values.js";

const MAX_VALUE_COUNT = 4;
const MAX_DETAILED_VALUE_COUNT = 2; // more values have their intervals and batch counts only in the tooltip
const MAX_ROW_COUNT = 3;
const VALUE_WIDTH_PX = 64;
const POSITION_WIDTH_PX = 72;

const findNearest = (points) =>
  points.reduce((nearest, point) => (point.distance < nearest.distance ? point : nearest));

const findMainPhasePoint = (points) => points.find(({ dash }) => !dash) ?? points[0];

/** Return the `points` that a caption has room for: all, or else `selectPoint` of each color, or else none. */
function selectCaptionPoints(points, selectPoint = findNearest) {
  const onePerColor = [...Map.groupBy(points, ({ color }) => color).values()].map(selectPoint);
  return [points, onePerColor].find(({ length }) => length <= MAX_VALUE_COUNT) ?? [];
}

/** Return the width of the caption of `figure`, in values. It does not depend on the cursor, so nothing shifts. */
export function countCaptionItems(figure) {
  const points = selectCaptionPoints(getLinePoints(figure, 0));
  const { length } = points;
  const labelCount = new Set(points.map(({ stat }) => stat)).size > 1 ? length : 0;
  const sampledCount = figure.data.filter((trace) => trace.batch_count).length;
  return length + labelCount / 2 + (length <= MAX_DETAILED_VALUE_COUNT ? 3 * Math.min(sampledCount, length) : 0);
}

/** Return the number of rows to reserve for the result of `countCaptionItems`, in a chart of `widthPx`. */
export function countCaptionRows(itemCount, widthPx) {
  if (itemCount <= 2) return Math.min(itemCount, 1);
  return Math.min(Math.ceil((itemCount * VALUE_WIDTH_PX + POSITION_WIDTH_PX) / widthPx), MAX_ROW_COUNT);
}

function renderValue(point, needsSample, needsStat, isDetailed) {
  const { label, stat, text, isError, flag, margin, batchCounts } = point;
  return createElement(
    "span",
    { class: "value", title: [label, stat, margin, batchCounts].filter(Boolean).join(" ") },
    needsSample && createLineSample(point),
    needsStat && stat && createSpan(null, stat.replace(/^.*(?=\[)/, "")),
    createElement("b", { class: isError ? "error" : null }, text),
    flag && createSpan("error", flag),
    isDetailed && [margin, batchCounts && `(${batchCounts})`].map((detail) => detail && createSpan(null, detail)),
  );
}

export function createCaption() {
  const position = createSpan("position");
  const values = createSpan("cursor-values");

  /**
   * Show the result of `getLinePoints`. The title row has the x value of the first point, or with `hasTarget` (a cursor
   * or a selection) of the nearest. Points with another x value are followed by it.
   */
  function setPoints(allPoints, { axis, smoothed }, hasTarget) {
    const points = selectCaptionPoints(allPoints, hasTarget ? findNearest : findMainPhasePoint);
    const mainPoint = hasTarget && points.length ? findNearest(points) : points[0];
    const mainPosition = mainPoint && formatPosition(axis, mainPoint);
    const pointsByPosition = Map.groupBy(points, (point) => formatPosition(axis, point));
    const mainPoints = pointsByPosition.get(mainPosition) ?? [];
    pointsByPosition.delete(mainPosition);
    const sharedStat = points.length > 1 && points.every(({ stat }) => stat === mainPoint.stat) && mainPoint.stat;
    const renderValues = (group) =>
      group.map((point) =>
        renderValue(point, allPoints.length > 1 || point.dash, !sharedStat, points.length <= MAX_DETAILED_VALUE_COUNT),
      );
    setChildren(position, mainPosition);
    setChildren(
      values,
      sharedStat ? createSpan(null, sharedStat) : null,
      renderValues(mainPoints),
      [...pointsByPosition].map(([text, group]) =>
        createSpan("other-position", renderValues(group), createSpan("position", `at ${text.replace(`${axis} `, "")}`)),
      ),
      smoothed && points.length > 0 && createSpan(null, "smoothed"),
    );
  }

  return { position, values, setPoints };
}
