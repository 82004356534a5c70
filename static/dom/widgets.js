// Small UI elements that all pages use.
import { getRunUrl } from "../api/urls.js";
import { isReport } from "../state/boot.js";
import { urlState } from "../state/url-state.js";
import { createDiv, createElement, createSpan } from "./elements.js";

const ICON_PATHS = {
  chevron: "M6 4l4 4-4 4",
  close: "M4 4l8 8M12 4l-8 8",
  pin: "M6 2.5h4M6.5 2.5v4L4.5 9.5h7l-2-3v-4M8 9.5v4",
  enlarge: "M9.5 3H13v3.5M13 3L9 7M6.5 13H3V9.5M3 13l4-4",
};
const STATUS_LABELS = { stopped: "stopped without closing" };
// A sparkline's y range is at least this fraction of the largest magnitude, so that small noise looks flat.
const MIN_SPARKLINE_RANGE = 0.2;
const MIN_VISIBLE_PREFIX_LENGTH = 8; // the min-width of `.prefix` in base.css
const MIN_VISIBLE_SUFFIX_LENGTH = 8;

export const createIcon = (name) =>
  createElement("svg", { viewBox: "0 0 16 16", "aria-hidden": true }, createElement("path", { d: ICON_PATHS[name] }));

export const createSwatch = (color) => createElement("span", { class: "swatch", style: `color:${color}` });

export const createStatusLabel = (status) => createSpan(`status ${status}`, STATUS_LABELS[status] ?? status);

export const createSeverityBadge = (severity, label = severity) =>
  createElement("span", { class: `badge ${severity}`, role: "img", "aria-label": label });

/** Create screen reader text. Unlike aria-label it keeps the visible text in the name, as voice control needs. */
export const createScreenReaderText = (text) => createSpan("sr-only", text);

/**
 * Return a function that creates one of `texts` as a single line, with the whole text as its tooltip.
 *
 * If the line does not fit, the prefix that it shares with other `texts` is cut off first, so that differences show.
 */
export function createTextTruncator(texts) {
  const getGroupKey = (text) => text.slice(0, MIN_VISIBLE_PREFIX_LENGTH);
  const groups = Map.groupBy(new Set(texts), getGroupKey);
  return (text) => {
    const peers = groups.get(getGroupKey(text)) ?? [];
    let prefixLength = peers.length > 1 ? 0 : text.length - MIN_VISIBLE_SUFFIX_LENGTH;
    while (peers.length > 1 && peers.every((peer) => peer[prefixLength] === text[prefixLength])) prefixLength++;
    // The suffix starts at a word boundary near the first difference. A decimal point is not one.
    const [prefix] = text.slice(0, Math.max(prefixLength, 0)).match(/^.*(?:[-_/ ,]|(?<!\d)\.)(?=.{0,8}$)|^.*/su);
    const isSplit = prefix.length > MIN_VISIBLE_PREFIX_LENGTH + 2 && prefix.isWellFormed();
    const parts = isSplit ? [createSpan("prefix", prefix), createSpan("suffix", text.slice(prefix.length))] : text;
    return createElement("span", { class: `truncate${isSplit ? " split-text" : ""}`, title: text }, parts);
  };
}

/** Create a link that applies `patch` to the URL state. */
export const createStateLink = (patch, ...children) => createElement("a", urlState.getLinkAttributes(patch), children);

/** Create a run's color swatch and name. The name links to the run's page, except in an exported report. */
export const createRunLabel = ({ name, color }) => [
  createSwatch(color),
  " ",
  isReport ? name : createElement("a", { href: getRunUrl(name) }, name),
];

/** Create the placeholder of a panel without data: the reason `text`, and optionally `code` that records the data. */
export const createEmptyState = (text, code) =>
  createDiv(
    "empty-state",
    createElement("p", {}, text),
    code && createElement("pre", {}, createElement("code", {}, code)),
  );

export const createButton = (attributes, ...children) =>
  createElement("button", { class: "button", ...attributes }, children);

/** Show a modal dialog. Enter activates `primaryButton` if there is one, and otherwise closes the dialog. */
export function showDialog(title, content, primaryButton) {
  const closeButton = primaryButton
    ? createButton({ type: "button", onclick: () => dialog.close() }, "Cancel")
    : createButton({}, "Close");
  const footer = createElement("footer", {}, closeButton, primaryButton);
  const form = createElement("form", { method: "dialog" }, createElement("h2", {}, title), content, footer);
  const dialog = createElement("dialog", { "aria-label": title, onclose: () => dialog.remove() }, form);
  document.body.append(dialog);
  dialog.showModal();
}

/** Create a toggle button for the boolean URL parameter `key`. */
export function createStateToggle(text, key, title) {
  const isEnabled = urlState.isEnabled(key);
  return createButton({ "aria-pressed": isEnabled, title, onclick: () => urlState.setEnabled(key, !isEnabled) }, text);
}

/** Create a search box that is bound to the URL parameter `q`. */
export function createSearchInput(label, placeholder) {
  const oninput = () => urlState.set({ q: input.value || null }, { replace: true });
  const input = createElement("input", { type: "search", "aria-label": label, placeholder, oninput });
  const syncValue = () => {
    const query = urlState.get("q") ?? "";
    if (input.value !== query) input.value = query;
  };
  urlState.subscribe(syncValue);
  syncValue();
  return input;
}

/** Create a dropdown. Each item of `options` is a value or [value, text]. */
export function createSelect(label, options, selectedValue, onChange) {
  const optionElements = options.map((option) => {
    const [value, text] = Array.isArray(option) ? option : [option, option];
    return createElement("option", { value, selected: String(value) === String(selectedValue ?? "") }, text);
  });
  const onchange = (event) => onChange(event.target.value);
  return createElement("select", { "aria-label": label, title: label, onchange }, optionElements);
}

/** Create a group of buttons of which one is pressed. Each item of `options` is [value, text, disabledReason]. */
export function createSegmentedControl(label, options, selectedValue, onChange) {
  const buttons = options.map(([value, text, disabledReason]) => {
    const state = { "aria-pressed": value === selectedValue, disabled: !!disabledReason, title: disabledReason };
    return createElement("button", { ...state, onclick: () => onChange(value) }, text);
  });
  return createElement("span", { class: "segmented", role: "group", "aria-label": label }, buttons);
}

/** Create a card. `header` is its title, or [title, ...controls]. */
export function createCard(header, ...children) {
  const [title, ...controls] = [header].flat();
  return createElement(
    "section",
    { class: "card" },
    createDiv("card-header", createElement("h2", {}, title), controls),
    children,
  );
}

/** Create a scrollable, keyboard-focusable container for a table. */
export const createTableContainer = (label, ...children) =>
  createElement("div", { class: "table-container", tabindex: 0, role: "group", "aria-label": label }, children);

/** Create a table from `rows` of cell contents. A heading that starts with "#" marks a numeric column. */
export function createTable(label, headings, rows) {
  const classNames = headings.map((heading) => (heading.startsWith?.("#") ? "numeric" : null));
  const createRow = (tag, cells) =>
    createElement(
      "tr",
      {},
      cells.map((cell, column) => createElement(tag, { class: classNames[column] }, cell)),
    );
  const titles = headings.map((heading, column) => (classNames[column] ? heading.slice(1) : heading));
  const head = createElement("thead", {}, createRow("th", titles));
  const body = createElement(
    "tbody",
    {},
    rows.map((cells) => createRow("td", cells)),
  );
  return createTableContainer(label, createElement("table", { class: "table" }, head, body));
}

/** Return a `(table, key)` function to call after rendering. While `key` is the same, no column gets narrower. */
export function createColumnWidthLock() {
  let locked = {};
  return (table, key) => {
    const headers = [...table.querySelectorAll("th")];
    if (!headers.length) return;
    const lockKey = JSON.stringify([key, innerWidth, headers.length]);
    if (lockKey !== locked.key) locked = { key: lockKey, widths: [] };
    headers.forEach((header, index) => (header.style.minWidth = `${locked.widths[index] ?? 0}px`));
    // Measured without the unused width that the table distributes, which a growing column must be able to take.
    const { style } = headers[0].closest("table");
    style.width = "auto";
    locked.widths = headers.map((header) => header.getBoundingClientRect().width);
    style.width = "";
  };
}

/** Create a list of messages from [severity, text] pairs. */
export function createMessageList(messages) {
  const createItem = ([severity, text]) =>
    createElement("li", { class: "finding" }, createSpan(`badge ${severity}`), createSpan(null, text));
  return createElement("ul", { class: "findings" }, messages.map(createItem));
}

/** Create a sparkline of `width` × `height` pixels. The first non-finite value is marked with a red dot. */
export function createSparkline(values, width, height) {
  const finiteValues = values.filter(Number.isFinite);
  const [min, max] = [Math.min(...finiteValues), Math.max(...finiteValues)];
  const range = Math.max(max - min, MIN_SPARKLINE_RANGE * Math.max(-min, max));
  const rangeStart = (min + max - range) / 2;
  const toPixelX = (index) => (1 + (index * (width - 2)) / Math.max(values.length - 1, 1)).toFixed(1);
  const toPixelY = (value) =>
    (range ? height - 1 - ((value - rangeStart) / range) * (height - 2) : height / 2).toFixed(1);
  const points = values.flatMap((value, index) =>
    Number.isFinite(value) ? [`${toPixelX(index)} ${toPixelY(value)}`] : [],
  );
  const nonFiniteIndex = values.findIndex((value) => !Number.isFinite(value));
  return createElement(
    "svg",
    { class: "sparkline", width, height, "aria-hidden": true },
    points.length > 0 && createElement("path", { d: `M${points.join("L")}h0` }),
    nonFiniteIndex >= 0 && createElement("circle", { cx: toPixelX(nonFiniteIndex), cy: 3, r: 2 }),
  );
}
