// The baseline selection, each other run's first divergence from the baseline, and the layers that differ most.
import { fetchJson } from "../../api/client.js";
import { getEvidencePatch } from "../../components/findings.js";
import { createDiv, createElement, createSpan, renderIfChanged } from "../../dom/elements.js";
import { formatLayerPath, formatRatio, formatXValue } from "../../dom/format.js";
import { createSerialUpdater } from "../../dom/serial-updater.js";
import { createCard, createRunLabel, createStateLink, createStateToggle, createTable } from "../../dom/widgets.js";
import { boot, isReport } from "../../state/boot.js";
import { getStatisticLabel, getTensorTypeLabel } from "../../state/metadata.js";
import { toggleItem, urlState } from "../../state/url-state.js";

const RETRY_DELAY_MS = 1000;
const MAX_RANKED_LAYERS = 6;
const EXACT_HELP = "Find the first value that is not identical, for runs that should be reproducible";

/** Return the URL's `baseline` values that name a compared run. If there are none, the server selects the baseline. */
export const getBaselineParam = () => urlState.getAll("baseline").filter((name) => boot.runs.includes(name));

/** Return the baseline after the checkbox of `runName` is clicked. Each side always keeps at least one run. */
function toggleBaseline(baseline, runName) {
  const toggled = toggleItem(baseline, runName);
  if (toggled.length === 0) return boot.runs.filter((name) => name !== runName);
  return toggled.length === boot.runs.length ? [runName] : toggled;
}

function createLayersTable({ layers }, page) {
  const rows = layers
    .slice(0, MAX_RANKED_LAYERS)
    .map((layer) => [
      createStateLink(getEvidencePatch(layer, page.defaultAxis), layer.label ?? formatLayerPath(layer.module)),
      `${getTensorTypeLabel(layer.ttype)} ${getStatisticLabel(layer.stat)}`,
      layer.ratio == null ? "" : formatRatio(layer.ratio),
      layer.diverged ? formatXValue(page.defaultAxis, layer.step) : createSpan("muted", "within noise"),
    ]);
  return createTable("Layers that differ most", ["layer", "statistic", "#ratio", "#diverges at"], rows);
}

export function createDivergenceCards(page) {
  const runsTable = createDiv();
  const exactToggle = createSpan("align-right");
  const runsCard = createCard(["First divergence", exactToggle], runsTable);
  const layersCard = createDiv("hide-if-empty");
  let baseline = []; // from the last response, or from a later click
  let response = null;
  let lastRequest = null;
  let retryTimer = null;

  const getParams = () => ({ run: boot.runs, baseline: getBaselineParam(), exact: urlState.get("exact") });
  const findComparison = (runName) => response?.comparisons.find(({ run }) => run === runName);

  function renderResult(runName) {
    if (baseline.includes(runName)) {
      return createSpan(
        "muted",
        baseline.length > 1 ? "Baseline: differences within the variation of these runs are ignored." : "Baseline",
      );
    }
    const comparison = findComparison(runName);
    const divergence = comparison?.first_divergence;
    if (!divergence) return comparison?.verdict ?? createSpan("muted", response?.ready ? "" : "Comparing…");
    const linkAttributes = urlState.getLinkAttributes(getEvidencePatch(divergence, page.defaultAxis));
    return createElement("a", { class: "primary-link", ...linkAttributes }, divergence.message, "\u00a0→");
  }

  function createRunRow(run) {
    const checkbox = createElement("input", {
      type: "checkbox",
      checked: baseline.includes(run.name),
      disabled: isReport || !baseline.length,
      "aria-label": `${run.name} is a baseline`,
      onchange() {
        baseline = toggleBaseline(baseline, run.name);
        urlState.set({ baseline });
      },
    });
    return [checkbox, createRunLabel(run), createSpan("wrap-text", renderResult(run.name))];
  }

  function renderCards() {
    const isExact = urlState.isEnabled("exact");
    renderIfChanged(exactToggle, isExact, () =>
      isReport ? isExact && createSpan("chip", "exact") : createStateToggle("exact", "exact", EXACT_HELP),
    );
    renderIfChanged(runsTable, [response, baseline], () =>
      createTable("Runs", ["baseline", "run", "result"], page.runs.map(createRunRow)),
    );
    const comparison = findComparison(urlState.get("other")) ?? response?.comparisons[0];
    renderIfChanged(
      layersCard,
      comparison ?? null,
      () =>
        comparison?.layers.length > 0 &&
        createCard(
          ["Layers that differ most", createSpan("muted", comparison.run)],
          createLayersTable(comparison, page),
        ),
    );
  }

  const update = createSerialUpdater(runsCard, async () => {
    const params = getParams();
    const paramsKey = JSON.stringify(params);
    if (paramsKey !== lastRequest?.paramsKey) response = null;
    renderCards();
    if (response && !response.pending && page.version === lastRequest.version) return;
    const { version } = page;
    const received = await fetchJson("comparison", params);
    lastRequest = { paramsKey, version };
    // If the parameters changed during the request, another update is queued and `baseline` may be newer.
    if (paramsKey !== JSON.stringify(getParams())) return;
    response = received;
    baseline = received.baseline;
    renderCards();
    clearTimeout(retryTimer);
    if (response.pending) retryTimer = setTimeout(update, RETRY_DELAY_MS);
  });
  return { runsCard, layersCard, update };
}
