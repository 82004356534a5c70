// One row of the Layer tab: the charts of one tensor type.
import { hasResponse } from "../../api/client.js";
import { createIncrementalFetcher } from "../../api/fetchers.js";
import { createChartGrid } from "../../charts/chart-grid.js";
import { createDiv, createElement, createSpan, renderIfChanged } from "../../dom/elements.js";
import { createSerialUpdater } from "../../dom/serial-updater.js";
import { createScreenReaderText } from "../../dom/widgets.js";
import { toggleItem, urlState } from "../../state/url-state.js";

const NO_DISTRIBUTION = { key: null, figures: [], notes: [] };
const OMITTED_RESPONSE = { figures: [], notes: ["The quantiles and the distribution are not in the exported file."] };

// A figure's `tier` is its priority: tier 1 is always shown, tier 2 fills a second line, and the rest need expanding.
const countPrimaryFigures = (figures) => figures.filter(({ layout }) => layout.meta.tier === 1).length;

export function createTensorRow(page) {
  const grid = createChartGrid();
  const title = createElement("h3");
  const tensorSummary = createSpan("tensor-summary");
  const expandContainer = createSpan();
  const notes = createElement("p", { class: "note" });
  const distributionError = createDiv();
  const header = createDiv("card-header", title, tensorSummary, grid.legend, expandContainer);
  const element = createElement(
    "section",
    { class: "card tensor-row" },
    header,
    grid.element,
    notes,
    distributionError,
  );
  const fetchIncremental = createIncrementalFetcher(page);
  let rowData = null;
  let loadedDistribution = NO_DISTRIBUTION;

  const isHighlighted = (meta) => urlState.get("kind") === rowData.ttype && meta.stats?.includes(urlState.get("stat"));
  const isExpanded = () => urlState.getAll("more").includes(rowData.id);
  /** Return the tensor whose distribution is shown: the first that is not hidden in the legend. */
  const getDistributionTensor = () =>
    rowData.tensors.find((tensor) => !urlState.getAll("hide").includes(tensor.legend));
  const getDistributionKey = () => JSON.stringify([getDistributionTensor(), page.axis]);

  function updateGrid() {
    const distribution = loadedDistribution.key === getDistributionKey() ? loadedDistribution : NO_DISTRIBUTION;
    const figures = [...rowData.figures, ...distribution.figures];
    const hasDistribution = rowData.tensors.length > 0;
    // A fourth statistic or an outlier rank's chart needs two lines of three, which leaves a cell for a tier 2 figure.
    const usesTwoLines =
      (hasDistribution && countPrimaryFigures(rowData.figures) > 3) || countPrimaryFigures(figures) > 4;
    const mainFigures = figures.filter((figure) => figure.layout.meta.tier <= (usesTwoLines ? 2 : 1));
    const extraFigures = figures.filter(
      (figure) => !mainFigures.includes(figure) && (isExpanded() || isHighlighted(figure.layout.meta)),
    );
    const columnCount = usesTwoLines ? 3 : hasDistribution ? 4 : Math.min(mainFigures.length || 1, 4);
    grid.setFigures([...mainFigures, ...extraFigures], {
      columnCount,
      sideBySide: urlState.isEnabled("split"),
      isHighlighted,
    });
    notes.textContent = [...rowData.notes, ...distribution.notes].join(" ");
  }

  const loadDistribution = createSerialUpdater(distributionError, async () => {
    const { top, bottom } = element.getBoundingClientRect();
    const tensor = getDistributionTensor();
    if (!tensor || top >= innerHeight || bottom <= 0) return;
    const { module, tname } = tensor;
    const params = {
      ...page.chartParams,
      smooth: null,
      group: null,
      module,
      ttype: rowData.ttype,
      tname,
      at: page.selectedX,
    };
    const key = getDistributionKey();
    const isAvailable = hasResponse("distribution", params);
    loadedDistribution = { key, ...(isAvailable ? await fetchIncremental("distribution", params) : OMITTED_RESPONSE) };
    updateGrid();
    grid.draw();
  });

  const visibilityObserver = new IntersectionObserver(([{ isIntersecting }]) => isIntersecting && loadDistribution());
  visibilityObserver.observe(element);

  function createExpandButton() {
    const onclick = () => urlState.set({ more: toggleItem(urlState.getAll("more"), rowData.id) }, { replace: true });
    const attributes = {
      class: "expand-button",
      "aria-expanded": isExpanded(),
      title: `More charts of ${rowData.title}`,
      onclick,
    };
    return createElement(
      "button",
      attributes,
      createScreenReaderText(`${rowData.title}: `),
      isExpanded() ? "fewer charts" : "more charts",
    );
  }

  /** Lay out one item of the `rows` in a response from /api/layer, without drawing it. */
  function setData(newRowData) {
    rowData = newRowData;
    const hasFigures = rowData.figures.length > 0;
    element.dataset.rowId = rowData.id;
    element.classList.toggle("no-charts", !hasFigures);
    title.textContent = rowData.title;
    tensorSummary.textContent = rowData.about;
    const canExpand = countPrimaryFigures(rowData.figures) < rowData.figures.length;
    renderIfChanged(expandContainer, [rowData.id, canExpand, isExpanded()], () => canExpand && createExpandButton());
    updateGrid();
  }

  function dispose() {
    visibilityObserver.disconnect();
    grid.setFigures([]);
  }

  return { element, setData, draw: grid.draw, loadDistribution, dispose };
}
