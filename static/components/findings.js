// The list of diagnosis findings. Each links to the chart that shows its evidence.
import { createElement, createSpan, renderIfChanged } from "../dom/elements.js";
import { formatCount, formatLayerPath } from "../dom/format.js";
import { createSeverityBadge, createStateLink, createSwatch } from "../dom/widgets.js";
import { urlState } from "../state/url-state.js";

const MAX_COLLAPSED_FINDINGS = 3;
const MAX_RELATED_LAYERS = 3;
const MAX_SAMPLE_INDICES = 8;

/** Return the URL state patch that shows a finding's evidence. `axis` is the run's default x axis. */
export function getEvidencePatch({ module, ttype, stat, step }, axis) {
  const sharedPatch = { x: null, range: null, pin: null, phase: null, hide: null, [axis]: step };
  if (module == null) return { tab: "overview", ...sharedPatch, scalar: stat };
  return { tab: "layer", layer: module, kind: ttype, stat, ...sharedPatch };
}

function createExplanation(finding, page) {
  const relatedPaths = finding.also ?? [];
  const links = relatedPaths
    .slice(0, MAX_RELATED_LAYERS)
    .map((path, index) => [
      index > 0 && ", ",
      createStateLink(getEvidencePatch({ ...finding, module: path }, page.defaultAxis), formatLayerPath(path)),
    ]);
  const omittedCount = relatedPaths.length - MAX_RELATED_LAYERS;
  return createElement(
    "p",
    { class: "explanation" },
    [finding.cause, finding.advice].filter(Boolean).join(" "),
    links.length > 0 && [" Also in ", links, omittedCount > 0 && ` and ${omittedCount} more`, "."],
  );
}

/** Return the line with the finding's source line, operator and samples, or false if it has none of them. */
function createPosition({ source, operator, sample_indices: indices }) {
  const omittedCount = indices?.length - MAX_SAMPLE_INDICES;
  const samples = indices?.slice(0, MAX_SAMPLE_INDICES).join(", ");
  const fields = [
    ["source", source],
    ["operator", operator],
    [indices?.length > 1 ? "samples" : "sample", omittedCount > 0 ? `${samples} and ${omittedCount} more` : samples],
  ].filter(([, value]) => value);
  const items = fields.map(([label, value]) => createSpan(null, `${label} `, createElement("code", {}, value)));
  return items.length > 0 && createElement("p", { class: "position" }, items);
}

/** Return [rule ids, reason] for each distinct reason in `skippedRules`. */
export function groupSkippedRules(skippedRules) {
  const rulesByReason = Map.groupBy(Object.keys(skippedRules), (rule) => skippedRules[rule]);
  return [...rulesByReason].map(([reason, rules]) => [rules, reason]);
}

function createSkippedRuleList(skippedRules) {
  const items = groupSkippedRules(skippedRules).map(([rules, reason]) =>
    createElement("li", {}, [...rules.map((rule) => [createSpan("chip", rule), " "]), reason]),
  );
  return createElement("ul", { class: "skipped-rules" }, items);
}

function createFindingItem(finding, page, showsExplanation) {
  const { severity, rule, module, message, run } = finding;
  const layerPrefix = module != null && !message.includes(formatLayerPath(module)) && `${formatLayerPath(module)}: `;
  const runLabel = page.runs.length > 1 && [createSwatch(run.color), " ", createElement("b", {}, run.name), " "];
  return createElement(
    "li",
    { class: "finding" },
    createSeverityBadge(severity),
    createSpan(
      null,
      runLabel,
      createStateLink(getEvidencePatch(finding, page.defaultAxis), layerPrefix, message, "\u00a0→"),
    ),
    createSpan("rule", createSpan("chip", rule)),
    createPosition(finding),
    showsExplanation && createExplanation(finding, page),
  );
}

/** A live run's diagnosis lags behind its charts, so its result names the steps that it covers. */
function describeDiagnosedSteps({ run, isDiagnosisPending, diagnosedStepCount }) {
  const isPartial = (run.status === "running" || isDiagnosisPending) && diagnosedStepCount > 0;
  return isPartial ? ` in the first ${formatCount(diagnosedStepCount, "step")}` : "";
}

/** Return the text that explains an empty list of findings, or null while a run has no batches yet. */
function describeDiagnosisStatus(page) {
  const { run, findingsError, isDiagnosed, skippedRules } = page;
  if (run.empty) return "Nothing has been recorded in this run, so there is nothing to diagnose.";
  if (run.last_batch == null) return null;
  if (findingsError) return `Diagnosis failed: ${findingsError}`;
  if (!isDiagnosed) return "Running the diagnosis…";
  const text = `No findings${describeDiagnosedSteps(page)}.`;
  if (Object.keys(skippedRules).length) {
    const summary = createElement("b", {}, text);
    return [summary, " These rules could not check this run:", createSkippedRuleList(skippedRules)];
  }
  return [createSpan("success", `✓ ${text}`), " No rule detected a problem in the recorded data."];
}

/** Create a card of the findings that pass `filter`. With none, it is empty unless `showsStatus` is set. */
export function createFindingsCard(page, { filter = () => true, showsStatus = false } = {}) {
  const element = createElement("section", { class: "card", "aria-label": "Findings" });

  function renderContent(findings, isExpanded) {
    if (!findings.length) {
      const status = showsStatus && describeDiagnosisStatus(page);
      return status && createElement("div", { class: "diagnosis-status" }, status);
    }
    const visibleFindings = isExpanded ? findings : findings.slice(0, MAX_COLLAPSED_FINDINGS);
    const items = visibleFindings.map((finding, index) => createFindingItem(finding, page, isExpanded || index === 0));
    const toggleText = isExpanded ? "Show less" : `Explain all ${formatCount(findings.length, "finding")}`;
    const onclick = () => urlState.setEnabled("explain", !isExpanded);
    return [
      createElement("ul", { class: "findings" }, items),
      findings.length > 1 && createElement("button", { class: "show-more", onclick }, toggleText),
    ];
  }

  function update() {
    const findings = page.findings.filter(filter);
    const isExpanded = urlState.isEnabled("explain");
    const inputs = [
      findings.map((finding) => ({ ...finding, run: finding.run.name })),
      describeDiagnosedSteps(page),
      isExpanded,
      page.isDiagnosed,
      page.skippedRules,
      page.findingsError,
      page.run.last_batch == null,
      page.run.empty,
    ];
    renderIfChanged(element, inputs, () => renderContent(findings, isExpanded));
  }
  return { element, update };
}
