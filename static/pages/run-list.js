// The run list page.
import { ApiError, fetchJson } from "../api/client.js";
import { getCompareUrl } from "../api/urls.js";
import { createCopyLinkButton, setErrorBanner } from "../components/topbar.js";
import {
  createDiv,
  createElement,
  createSpan,
  reconcileChildren,
  renderIfChanged,
  setChildren,
} from "../dom/elements.js";
import { formatCount, formatNumber } from "../dom/format.js";
import { createSerialUpdater } from "../dom/serial-updater.js";
import {
  createButton,
  createColumnWidthLock,
  createEmptyState,
  createIcon,
  createSearchInput,
  createSelect,
} from "../dom/widgets.js";
import { boot } from "../state/boot.js";
import { toggleItem, urlState } from "../state/url-state.js";
import { AGGREGATE_LABELS, getColumns } from "./run-list/columns.js";
import { getHealth, loadHealth } from "./run-list/health.js";
import { keepOrder, sortRuns } from "./run-list/sorting.js";

const POLL_INTERVAL_MS = 2000;
const INITIAL_ROW_LIMIT = 100;
const ROW_LIMIT_INCREMENT = 200;
const QUICK_START_CODE = `from torchember import torchEmber
te = torchEmber(model)
te.log(loss=loss)  # in the training loop`;

const searchInput = createSearchInput("Search runs", "Search runs, or lr=0.1  loss (valid)<2  tag!=old");
const addColumnContainer = createSpan();
const runCountLabel = createSpan("muted");
const compareContainer = createSpan("compare-controls align-right");
const filterBar = createDiv("filters", searchInput, addColumnContainer, runCountLabel, compareContainer);
const tableHead = createElement("thead");
const tableBody = createElement("tbody");
const tableFooter = createDiv();
const table = createElement("table", { class: "table", "aria-label": "Runs" }, tableHead, tableBody);
const tableCard = createDiv("card", createDiv("table-container", table, tableFooter));
const legacyNotice = createElement("p", { class: "card notice" });
const quickStart = createDiv("page-message");

const canHover = matchMedia("(hover: hover)");
const lockColumnWidths = createColumnWidthLock();

let listing = null; // the last response of /api/runs, and its `query`
let matchingRuns = []; // filtered and sorted
let rowsByRunName = new Map();
let renderedViewKey = null;

const getQuery = () => urlState.get("q") ?? "";
const getRowLimit = () => Math.max(Number(urlState.get("limit")) || 0, INITIAL_ROW_LIMIT);
const selectRuns = (names) => urlState.set({ run: names }, { replace: true });
const createCode = (...children) => createElement("code", {}, children);

function getSortOrder() {
  const sort = urlState.get("sort") ?? "-start";
  return { columnId: sort.replace(/^-/, ""), isDescending: sort.startsWith("-") };
}

function createColumnHeader({ id, title, className, isRemovable }, { columnId, isDescending }) {
  const isSorted = id === columnId;
  const sortByColumn = () => urlState.set({ sort: isSorted && !isDescending ? `-${id}` : id });
  const removeColumn = () => urlState.set({ col: urlState.getAll("col").filter((otherId) => otherId !== id) });
  return createElement(
    "th",
    { class: className, "aria-sort": isSorted ? (isDescending ? "descending" : "ascending") : null },
    createElement("button", { onclick: sortByColumn }, title),
    isRemovable &&
      createElement(
        "button",
        { class: "remove-column", "aria-label": `Remove ${title}`, onclick: removeColumn },
        createIcon("close"),
      ),
  );
}

function createHeaderRow(columns, sortOrder) {
  // Selecting one run more than the limit is enough to show the limit message, and keeps the URL short.
  const onchange = ({ target }) =>
    selectRuns(target.checked ? matchingRuns.slice(0, boot.max_runs + 1).map((run) => run.name) : null);
  const checkbox = createElement("input", { type: "checkbox", "aria-label": "Select all matching runs", onchange });
  return createElement(
    "tr",
    {},
    createElement("th", {}, checkbox),
    columns.map((column) => createColumnHeader(column, sortOrder)),
  );
}

function createRunCells(run, columns) {
  const onchange = () => selectRuns(toggleItem(urlState.getAll("run"), run.name));
  const checked = urlState.getAll("run").includes(run.name);
  const checkbox = createElement("input", { type: "checkbox", "aria-label": `Select ${run.name}`, checked, onchange });
  const cells = columns.map(({ renderCell, className }) => createElement("td", { class: className }, renderCell(run)));
  return [createElement("td", {}, checkbox), cells];
}

/** `hiddenCount` selected runs do not match the search. They are not compared. */
function createCompareControls(selectedNames, hiddenCount) {
  const count = selectedNames.length;
  const disabledReason =
    count < 2
      ? "Select two or more runs"
      : count > boot.max_runs
        ? `At most ${boot.max_runs} runs can be compared`
        : null;
  const onclick = () => location.assign(getCompareUrl(selectedNames));
  return [
    hiddenCount > 0 && createSpan("muted", `Ignoring ${formatCount(hiddenCount, "selected run")} outside the search.`),
    count > 0 && createSpan("muted", disabledReason ?? `Baseline: ${selectedNames[0]}`),
    createButton(
      { class: "button primary", disabled: !!disabledReason, title: disabledReason, onclick },
      count > 1 ? `Compare ${count}` : "Compare",
    ),
  ];
}

function renderAddColumnSelect(runs) {
  const scalarNames = [...new Set(runs.flatMap((run) => Object.keys(run.scalars)))].sort();
  const columnIds = urlState.getAll("col");
  renderIfChanged(addColumnContainer, [scalarNames, columnIds], () => {
    const options = scalarNames
      .flatMap((name) =>
        Object.entries(AGGREGATE_LABELS).map(([aggregate, label]) => [`${aggregate}:${name}`, `${name}: ${label}`]),
      )
      .filter(([id]) => !columnIds.includes(id));
    return createSelect("Add a scalar column", [["", "Add a column…"], ...options], "", (id) =>
      urlState.set({ col: [...columnIds, id] }),
    );
  });
}

function createTableFooter() {
  if (!matchingRuns.length) return createEmptyState(listing.search_error ?? "No run matches the search.");
  const hiddenCount = matchingRuns.length - getRowLimit();
  const onclick = () => urlState.set({ limit: getRowLimit() + ROW_LIMIT_INCREMENT }, { replace: true });
  return (
    hiddenCount > 0 &&
    createElement("button", { class: "show-more", onclick }, `Show more (${formatNumber(hiddenCount)} remaining)`)
  );
}

/** Return `runs` in display order. Unless the view changed, rows do not move under the pointer or the focus. */
function orderRuns(runs, columns, isSameView) {
  const { columnId, isDescending } = getSortOrder();
  const sortedRuns = sortRuns(runs, columns.find(({ id }) => id === columnId)?.getValue ?? (() => 0), isDescending);
  const isInUse = tableBody.matches(":has(:focus-visible)") || (canHover.matches && tableBody.matches(":hover"));
  return isSameView && isInUse ? keepOrder(sortedRuns, matchingRuns) : sortedRuns;
}

function renderRows(columns, selectedNames) {
  const columnIds = columns.map(({ id }) => id);
  const rows = new Map();
  for (const run of matchingRuns.slice(0, getRowLimit())) {
    const row = rowsByRunName.get(run.name) ?? createElement("tr", { "data-run": run.name });
    const inputs = [columnIds, run, getHealth(run), matchingRuns.length];
    renderIfChanged(row, inputs, () => createRunCells(run, columns));
    row.querySelector("input").checked = row.classList.toggle("selected", selectedNames.includes(run.name));
    rows.set(run.name, row);
  }
  rowsByRunName = rows;
  reconcileChildren(tableBody, [...rows.values()]);
}

function renderTable() {
  const { runs } = listing;
  const matchingNames = new Set(listing.matches);
  const filteredRuns = runs.filter(({ name }) => matchingNames.has(name));
  const columns = getColumns(filteredRuns, urlState.getAll("col"));
  const columnIds = columns.map(({ id }) => id);
  const sortOrder = getSortOrder();
  const viewKey = JSON.stringify([listing.query, sortOrder, urlState.getAll("col")]);
  matchingRuns = orderRuns(filteredRuns, columns, viewKey === renderedViewKey);
  renderedViewKey = viewKey;
  const checkedNames = urlState.getAll("run").filter((name) => runs.some((run) => run.name === name));
  const selectedNames = checkedNames.filter((name) => matchingNames.has(name));
  const hiddenCount = checkedNames.length - selectedNames.length;

  renderIfChanged(tableHead, [columnIds, sortOrder], () => createHeaderRow(columns, sortOrder));
  const isAllSelected = selectedNames.length > boot.max_runs || selectedNames.length === matchingRuns.length;
  tableHead.querySelector("input").checked = matchingRuns.length > 0 && isAllSelected;
  renderRows(columns, selectedNames);
  lockColumnWidths(table, [viewKey, columnIds]);

  renderIfChanged(tableFooter, [matchingRuns.length, getRowLimit(), listing.search_error], createTableFooter);
  renderIfChanged(compareContainer, [selectedNames, hiddenCount], () =>
    createCompareControls(selectedNames, hiddenCount),
  );
  const totalText = formatCount(runs.length, "run");
  runCountLabel.textContent =
    matchingRuns.length === runs.length ? totalText : `${formatNumber(matchingRuns.length)} of ${totalText}`;
  renderAddColumnSelect(runs);
}

function getRunsInViewport() {
  const rowTops = [...tableBody.children].map((row) => row.getBoundingClientRect().top);
  return matchingRuns.filter((_, index) => rowTops[index] > 0 && rowTops[index] < innerHeight);
}

const isSortedByHealth = () => getSortOrder().columnId === "health";

// A diagnosis reads the whole run, so only runs in the viewport are diagnosed, unless the list is sorted by health.
const updateHealth = createSerialUpdater(document.getElementById("summary"), () =>
  loadHealth(() => (isSortedByHealth() ? matchingRuns : getRunsInViewport()), renderTable),
);

function renderPage() {
  const { runs, logdir, legacy: legacyLogs } = listing;
  renderIfChanged(legacyNotice, legacyLogs, () => [
    `This directory contains ${formatCount(legacyLogs.length, "run")} in the JSON format of the 2020 release. `,
    "To import them, run ",
    createCode("torchember import ", /\s/.test(logdir) ? `"${logdir}"` : logdir),
  ]);
  renderIfChanged(quickStart, logdir, () => [
    createElement("h2", {}, "No runs yet"),
    createElement(
      "p",
      {},
      "This dashboard reads ",
      createCode(logdir),
      ". Add these lines to record a run; it appears here as it trains:",
    ),
    createElement("pre", {}, createCode(QUICK_START_CODE)),
    createElement("p", { class: "muted" }, "Or train a few small examples with ", createCode("torchember demo"), "."),
  ]);
  const content = runs.length ? [filterBar, tableCard] : [quickStart];
  reconcileChildren(document.getElementById("runs"), legacyLogs.length ? [legacyNotice, ...content] : content);
  renderTable();
  updateHealth();
}

const updateListing = createSerialUpdater(document.getElementById("runs"), async () => {
  const query = getQuery();
  try {
    const response = await fetchJson("runs", { since: listing?.cursor, q: query });
    const hasChanged = response.runs || query !== listing.query;
    listing = { ...listing, ...response, query };
    if (hasChanged) renderPage();
    else updateHealth();
    setErrorBanner(null);
  } catch (error) {
    setErrorBanner(error.message);
    if (!(error instanceof ApiError)) console.error(error);
  }
});

async function pollRuns() {
  const startTime = performance.now();
  if (!listing || !document.hidden) await updateListing();
  document.body.dataset.ready = "yes";
  // The interval grows with the request's duration, so that a large log directory is listed less often.
  setTimeout(pollRuns, Math.max(POLL_INTERVAL_MS, 5 * (performance.now() - startTime)));
}

setChildren(document.getElementById("actions"), createCopyLinkButton());
for (const eventType of ["scroll", "resize"]) addEventListener(eventType, updateHealth, { capture: true });
// Sorting that was postponed by `orderRuns` happens when the pointer leaves the rows, or the focus enters the filters.
tableBody.addEventListener("pointerleave", () => setTimeout(renderTable));
filterBar.addEventListener("focusin", renderTable);
urlState.subscribe(() => (getQuery() === listing?.query ? renderPage() : updateListing()));
pollRuns();
