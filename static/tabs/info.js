// The Info tab: the run's metadata and config, the recording settings and errors, and what was not observed.
import { getRunUrl } from "../api/urls.js";
import { createDiv, createElement, createSpan, renderIfChanged } from "../dom/elements.js";
import {
  formatConfigValue,
  formatCount,
  formatDuration,
  formatLayerPath,
  formatNumber,
  formatPercent,
  formatTimestamp,
} from "../dom/format.js";
import { createCard, createEmptyState, createStateLink, createStatusLabel, createTable } from "../dom/widgets.js";
import { isReport } from "../state/boot.js";
import { getTensorTypeLabel } from "../state/metadata.js";

const MAX_LISTED_LAYERS = 12;
const BUDGET_NOTE =
  "The overhead covers the whole run. The first 100 steps, 32 steps between any step n and 2n, and 8 batches of each " +
  "epoch and validation pass are recorded regardless of the budget, so a short run exceeds it.";

const createWrappedText = (...children) => createSpan("wrap-text", children);

/** Create a description list from [name, value] pairs, omitting those whose value is false, null or undefined. */
function createPropertyList(entries) {
  const items = entries
    .filter(([, value]) => value != null && value !== false)
    .map(([name, value]) => [createElement("dt", {}, name), createElement("dd", {}, value)]);
  return createElement("dl", { class: "property-list" }, items);
}

function createParentLink({ name, step }) {
  const link = isReport ? name : createElement("a", { href: getRunUrl(name) }, name);
  return createWrappedText(link, step == null ? "" : `, from step ${formatNumber(step)}`);
}

function createMetadataList({ name, status, meta, tags, ranks }, rootNode) {
  return createPropertyList([
    ["name", name],
    ["status", createStatusLabel(status)],
    ["error", meta.error && `${meta.error.type}: ${meta.error.message}`],
    ["parent run", typeof meta.parent?.name === "string" && createParentLink(meta.parent)],
    ["model", `${meta.model ?? rootNode.type}, ${formatCount(rootNode.params ?? 0, "parameter")}`],
    ["started", formatTimestamp(meta.start)],
    ["duration", meta.end && formatDuration((new Date(meta.end) - new Date(meta.start)) / 1000)],
    ["user", meta.user],
    ["host", meta.host],
    ["device", meta.device],
    ["ranks", meta.world_size > 1 && `${formatNumber(ranks.length)} of ${formatNumber(meta.world_size)} recorded`],
    ["tags", tags.length > 0 && tags.join(", ")],
    ["Slurm job", meta.slurm_job_id],
    ["git commit", meta.git_commit && createElement("code", {}, meta.git_commit)],
    [
      "versions",
      meta.versions &&
        Object.entries(meta.versions)
          .map((entry) => entry.join(" "))
          .join(", "),
    ],
  ]);
}

function createRecordingCard(run) {
  const { every, budget, interval, cost } = run.sampling ?? {};
  const properties = createPropertyList([
    ["last step", formatNumber(run.last_step)],
    ["last batch", formatNumber(run.last_batch)],
    ["interval", interval && (interval === 1 ? "every step" : `every ${formatCount(interval, "step")}`)],
    ["sampling", every && (every === "auto" ? `automatic, with a ${formatPercent(budget)} budget` : `every=${every}`)],
    ["overhead", run.sampling && (cost == null ? "not measured yet" : `${formatPercent(cost)} of training time`)],
    ["tensor types", Object.keys(run.kinds).map(getTensorTypeLabel).join(", ") || "none yet"],
    ["phases", run.phases.join(", ") || null],
    ["graph", run.trace],
  ]);
  const exceedsBudget = every === "auto" && cost > budget;
  return createCard("Recording", properties, exceedsBudget && createElement("p", { class: "note" }, BUDGET_NOTE));
}

function createLayerLinks(paths) {
  return paths.map((path, index) => [
    index > 0 && ", ",
    createStateLink({ tab: "layer", layer: path }, formatLayerPath(path)),
  ]);
}

/** Create a table with one row per reason, because a frozen backbone has the same reason for hundreds of tensors. */
function createUnobservedTable(entries) {
  if (!entries.length) return createEmptyState("Every layer and tensor was observed.");
  const rows = [...Map.groupBy(entries, ({ reason, detail }) => `${reason} ${detail}`).values()].map((group) => {
    const { reason, detail } = group[0];
    const paths = [...new Set(group.map(({ module }) => module))];
    const overflowPaths = paths.slice(MAX_LISTED_LAYERS);
    const overflow =
      overflowPaths.length > 0 &&
      createElement(
        "details",
        {},
        createElement("summary", { class: "muted" }, `${formatNumber(overflowPaths.length)} more`),
        createLayerLinks(overflowPaths),
      );
    return [
      createSpan("chip", reason.replaceAll("_", " ")),
      createWrappedText(detail),
      createWrappedText(createLayerLinks(paths.slice(0, MAX_LISTED_LAYERS)), overflow),
    ];
  });
  return createTable("Not observed", ["reason", "detail", "layers"], rows);
}

function createRecordingErrorsCard(faults) {
  const rows = faults.map(({ step, count, message }) => [
    formatNumber(step),
    formatNumber(count),
    createWrappedText(message),
  ]);
  return createCard("Recording errors", createTable("Recording errors", ["#first step", "#count", "message"], rows));
}

function createCorruptFilesCard(problems) {
  const rows = problems.map((problem) => [createWrappedText(problem)]);
  return createCard("Corrupt files", createTable("Corrupt files", ["The charts show only the readable data."], rows));
}

function createConfigCards(config) {
  const entries = Object.entries(config).map(([key, value]) => [key, formatConfigValue(value)]);
  const { user: userEntries, optimizer: optimizerEntries } = Object.groupBy(entries, ([key]) =>
    /^optimizer\d*\./.test(key) ? "optimizer" : "user",
  );
  return [
    createCard(
      "Config",
      userEntries
        ? createPropertyList(userEntries)
        : createEmptyState("No config was given.", 'te = torchEmber(model, config={"lr": 3e-4})'),
    ),
    optimizerEntries &&
      createCard(
        "Optimizer",
        createPropertyList(optimizerEntries.map(([key, value]) => [key.replace(/^optimizer\./, ""), value])),
      ),
  ];
}

function renderCards({ run, tree }) {
  return [
    run.faults.length > 0 && createRecordingErrorsCard(run.faults),
    run.problems.length > 0 && createCorruptFilesCard(run.problems),
    createDiv("columns", createCard("Run", createMetadataList(run, tree.root)), createRecordingCard(run)),
    createCard("Not observed", createUnobservedTable(run.unobserved)),
    createDiv("columns", createConfigCards(run.config)),
  ];
}

export default {
  id: "info",
  title: "Info",
  mount: (panel, page) => ({ update: () => renderIfChanged(panel, page.runStatuses, () => renderCards(page)) }),
};
