// A run's Overview tab: findings, scalars, a heatmap of all layers over time, and the depth profile at one step.
import { hasResponse } from "../api/client.js";
import { getRunEndpoint } from "../api/urls.js";
import { createChartCard, createDepthCard, createScalarsCard, getHeatmapOptions } from "../components/chart-cards.js";
import { createStatisticSelects } from "../components/controls.js";
import { createFindingsCard } from "../components/findings.js";
import { createDiv, createSpan, renderIfChanged, setChildren } from "../dom/elements.js";
import { createMessageList, createSegmentedControl, createSelect } from "../dom/widgets.js";
import { urlState } from "../state/url-state.js";

const MAX_MESSAGES_PER_TYPE = 3;

function createHeatmapCard(page) {
  const controls = createSpan("card-controls");

  async function loadCharts(fetchIncremental) {
    const { ttype, stat } = page.statistic;
    const { x, lo, hi, rank, phase, points } = page.chartParams;
    const isRelative = urlState.isEnabled("relative");
    const selectedRole = urlState.get("role");
    const path = getRunEndpoint(page.run.name, "heatmap");
    const params = {
      ttype,
      stat,
      x,
      lo,
      hi,
      rank,
      phase,
      points,
      match: urlState.get("q"),
      role: selectedRole,
      relative: isRelative ? 1 : null,
    };
    const scaleOptions = [
      [false, "value"],
      [true, "change", !hasResponse(path, { ...params, relative: 1 }) && "Not in the exported file."],
    ];
    const roles = page.roles.filter((role) => role === selectedRole || hasResponse(path, { ...params, role }));
    renderIfChanged(
      controls,
      [ttype, stat, page.statsByTtype, isRelative, roles, selectedRole],
      () =>
        ttype && [
          createStatisticSelects(page, "Heatmap"),
          roles.length > 0 &&
            createSelect("Layers in the heatmap", [["", "all layers"], ...roles], selectedRole, (role) =>
              urlState.set({ role: role || null }),
            ),
          createSegmentedControl("Heatmap color scale", scaleOptions, isRelative, (enabled) =>
            urlState.setEnabled("relative", enabled),
          ),
        ],
    );
    const response = await fetchIncremental(path, params);
    return { ...response, figures: response.figures.toReversed() }; // the blocks first
  }

  return createChartCard(page, {
    title: "Layers over time",
    controls,
    loadCharts,
    getGridOptions: () => getHeatmapOptions(page),
  });
}

/** Return [severity, text] for each reason that the charts may be incomplete. */
function getRunProblems({ meta, faults, problems }) {
  return [
    ...(meta.error ? [["error", `Training failed with ${meta.error.type}: ${meta.error.message}`]] : []),
    ...faults
      .slice(0, MAX_MESSAGES_PER_TYPE)
      .map(({ message, step }) => ["warning", `Recording error at step ${step}: ${message}`]),
    ...problems.slice(0, MAX_MESSAGES_PER_TYPE).map((problem) => ["warning", `Corrupt file: ${problem}`]),
  ];
}

export default {
  id: "overview",
  title: "Overview",
  controls: ["x", "phase", "rank", "smooth", "log"],

  mount(panel, page) {
    const problemsCard = createDiv("card");
    const cards = [
      createFindingsCard(page, { showsStatus: true }),
      createScalarsCard(page),
      createHeatmapCard(page),
      createDepthCard(page),
    ];
    setChildren(
      panel,
      problemsCard,
      cards.map((card) => card.element),
    );

    function update() {
      const problems = getRunProblems(page.run);
      renderIfChanged(problemsCard, problems, () => problems.length > 0 && createMessageList(problems));
      // The cards are not awaited, so that a slow one does not delay the next update of the others.
      for (const card of cards) card.update();
    }
    return { update };
  },
};
