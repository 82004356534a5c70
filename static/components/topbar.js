// The top bar: the run summary, the Compare, Export and Copy link buttons, and the error banner below it.
import { fetchBlob } from "../api/client.js";
import { listViewRequests } from "../api/fetchers.js";
import { encodePath } from "../api/urls.js";
import { createElement, createSpan, renderIfChanged, setChildren } from "../dom/elements.js";
import { formatCount, formatNumber, formatPercent } from "../dom/format.js";
import { createButton, createStatusLabel, createTextTruncator, showDialog } from "../dom/widgets.js";
import { boot, isReport } from "../state/boot.js";
import { urlState } from "../state/url-state.js";
import { showCompareDialog } from "./compare-dialog.js";

const MAX_RUNS_IN_TITLE = 3;

/** Show `message` in the error banner, or hide the banner if it is null. */
export function setErrorBanner(message) {
  const banner = document.getElementById("error-banner");
  if (banner.textContent !== (message ?? "")) banner.textContent = message ?? "";
  banner.hidden = !message;
}

/** Return the dashboard's absolute root URL. Behind a proxy that strips its prefix, only the browser has the prefix. */
function getShareRootUrl() {
  const browserRoot = new URL(boot.root, location.href);
  return new URL(boot.share.base).origin === browserRoot.origin ? browserRoot.href : boot.share.base;
}

export function createCopyLinkButton() {
  async function copyLink() {
    const query = urlState.getQueryString({ token: boot.share.token });
    const url = `${getShareRootUrl()}${encodePath(boot.path)}${query && `?${query}`}`;
    try {
      await navigator.clipboard.writeText(url);
      button.textContent = "Copied";
      setTimeout(() => (button.textContent = "Copy link"), 1500);
    } catch {
      // The Clipboard API is available only over HTTPS and on localhost.
      const input = createElement("input", {
        type: "text",
        readonly: true,
        value: url,
        "aria-label": "Link to this view",
      });
      showDialog("Copy this link", input);
      input.select();
    }
  }
  const title = boot.share.token
    ? "The link contains the token, which gives access to every run in this log directory"
    : "Copy a link to this view";
  const button = createButton({ title, onclick: copyLink, "aria-live": "polite" }, "Copy link");
  return button;
}

/** Show the names of up to three runs so that, if they are cut off, the parts in which they differ remain. */
function renderTitle() {
  if (boot.runs.length > MAX_RUNS_IN_TITLE) return;
  const createName = createTextTruncator(boot.runs);
  const parts = boot.runs.map((name, index) => [index > 0 && createSpan("muted", " vs "), createName(name)]);
  setChildren(document.querySelector("h1"), parts);
}

function createExportButton() {
  async function downloadReport() {
    Object.assign(button, { disabled: true, textContent: "Exporting…" });
    try {
      const params = new URLSearchParams(urlState.getQueryString({ run: boot.runs, request: listViewRequests() }));
      const href = URL.createObjectURL(await fetchBlob("report", params));
      createElement("a", { href, download: `${boot.runs.slice(0, 3).join(" vs ").replaceAll("/", "-")}.html` }).click();
      setTimeout(() => URL.revokeObjectURL(href), 60_000);
    } catch (error) {
      showDialog("Export failed", createElement("p", {}, error.message));
    }
    Object.assign(button, { disabled: false, textContent: "Export" });
  }
  const button = createButton(
    { title: "Save this view as one HTML file that needs no server", onclick: downloadReport },
    "Export",
  );
  return button;
}

function renderComparisonSummary(runs) {
  const runningCount = runs.filter((run) => run.status === "running").length;
  return [
    createSpan(null, formatCount(runs.length, "run")),
    runningCount > 0 && createSpan("status running", `${runningCount} running`),
  ];
}

function renderRunSummary(run) {
  const createItem = (attributes, label, value) =>
    createElement("span", attributes, `${label} `, createElement("b", {}, value));
  const { cost, interval } = run.sampling ?? {};
  const problemCount = run.problems.length + run.faults.length;
  const lastX = run[`last_${run.axis}`];
  return [
    createStatusLabel(run.status),
    lastX != null && createItem({ id: "progress" }, run.axis, formatNumber(lastX)),
    interval > 1 &&
      createItem(
        { title: "Layers are recorded at this interval, and scalars at every step" },
        "sampled every",
        formatNumber(interval),
      ),
    cost != null &&
      createItem(
        { title: "The time that recording has added to training, over the whole run. See the Info tab" },
        "overhead",
        formatPercent(Number(cost.toPrecision(2))),
      ),
    problemCount > 0 &&
      createElement(
        "a",
        { class: "chip warning", ...urlState.getLinkAttributes({ tab: "info" }) },
        formatCount(problemCount, "problem"),
      ),
  ];
}

/** Add the buttons to the top bar. Returns the function that updates the run summary. */
export function createTopbar(page) {
  const compareButton = createButton(
    { onclick: showCompareDialog },
    page.type === "compare" ? "Change runs" : "Compare",
  );
  renderTitle();
  setChildren(
    document.getElementById("actions"),
    !isReport && [compareButton, createExportButton(), createCopyLinkButton()],
  );
  const renderSummary = () => (page.runs.length > 1 ? renderComparisonSummary(page.runs) : renderRunSummary(page.run));
  return () => renderIfChanged(document.getElementById("summary"), page.runStatuses, renderSummary);
}
