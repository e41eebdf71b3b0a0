// A record's table, with a column for each response and a row for each item. A closed column has
// previews, and an open one has its complete texts and programs.

const LONG_CRITERION_LENGTH = 80;
// Minimum widths in pixels. A closed column has its verdicts at `compact`, a preview of its text
// too at `preview`, and previews of its explanations too at `explanation`.
const WIDTHS = {
  criteria: 250,
  longCriteria: 360,
  compact: overview.sources ? 80 : 64,
  preview: 105,
  explanation: 200,
  open: 270,
};
const KIND_LABELS = { hard_rule: "hard\u00a0rule", principle: "principle,\u00a0of\u00a0100" };

// In a tall row, the criterion sticks below the header, whose height depends on its content.
const headerObserver = new ResizeObserver((entries) => {
  for (const { target } of entries) {
    target.closest("table").style.setProperty("--header-height", `${target.offsetHeight}px`);
    if (!target.isConnected) headerObserver.unobserve(target);
  }
});

// An item's share of the variance of the scores is its contribution's covariance with them.
// Returns whether each item has the largest share.
function findDecidingItems(record) {
  const results = record.responses.filter(isScored).map((response) => response.results[0]);
  const mean = sumValues(results.map((result) => result.score)) / results.length;
  const principleCount = record.rubric.filter(([, kind]) => kind === "principle").length;
  const covariances = record.rubric.map(([, kind, points], index) => {
    const weight = kind === "principle" ? 1 / 101 / principleCount : (points ?? 1);
    const terms = results.map(
      ({ verdicts, score }) => (verdicts[index]?.[0] ?? 0) * (score - mean),
    );
    return weight * sumValues(terms);
  });
  const hasSpread = results.some((result) => Math.abs(result.score - mean) > EPSILON);
  const maximum = Math.max(...covariances);
  return covariances.map((value) => hasSpread && value > 0 && value >= maximum * (1 - EPSILON));
}

// Columns that do not fit side by side continue in a further table, which repeats the criteria.
// Nothing scrolls horizontally, so the criteria stay in view.
function splitColumns(columns) {
  const blocks = [];
  let freeWidth = 0;
  for (const column of columns) {
    if (getMinimumWidth(column) > freeWidth) {
      blocks.push([]);
      freeWidth = cardContentWidth - WIDTHS.criteria;
    }
    blocks.at(-1).push(column);
    freeWidth -= getMinimumWidth(column);
  }
  return blocks;
}

function getMinimumWidth(column) {
  return column.isOpen ? WIDTHS.open : WIDTHS.compact;
}

// Sets each column's level of detail, and `width` if it is fixed. Returns the criteria's width.
function layOutColumns(record, columns) {
  const hasLongCriteria = record.rubric.some(([text]) => text.length > LONG_CRITERION_LENGTH);
  const freeWidth = cardContentWidth - sumValues(columns.map(getMinimumWidth));
  const isWide = hasLongCriteria && WIDTHS.longCriteria <= freeWidth;
  const criteriaWidth = Math.min(
    isWide ? WIDTHS.longCriteria : WIDTHS.criteria,
    cardContentWidth / 3,
  );
  const isFixed = columns.length > 2 && columns.some((column) => column.isOpen);
  const closedWidth = isFixed
    ? WIDTHS.compact
    : (cardContentWidth - criteriaWidth) / columns.length;
  for (const column of columns) {
    column.isCompact = !column.isOpen && closedWidth < WIDTHS.preview;
    column.hasExplanations = column.isOpen || closedWidth >= WIDTHS.explanation;
    // Four lines hold under one character per pixel of width, and hidden text slows the layout.
    column.previewLength = Math.ceil(closedWidth * 1.2);
    column.width = isFixed && !column.isOpen ? `${closedWidth}px` : "";
  }
  return criteriaWidth;
}

function renderMatrix(record, columns) {
  const criteriaWidth = layOutColumns(record, columns);
  const renderRow = (name, heading, renderCell, tag = "td") => {
    const cells = columns.map((column) => {
      const cell = createElement(tag, "", renderCell(column));
      cell.dataset.key = `${column.key} ${name}`;
      cell.classList.toggle("open", column.isOpen);
      cell.classList.toggle("marked", column.isMarked);
      cell.classList.toggle("compact", column.isCompact);
      if (!column.isOpen)
        cell.onclick = () => getSelection().isCollapsed && toggleColumn(column, cell);
      return cell;
    });
    return createElement(
      "tr",
      "",
      Object.assign(createElement("th", "", createElement("div", "heading", heading)), {
        scope: "row",
      }),
      cells,
    );
  };
  const renderLabel = (text) => createElement("span", "muted", text);
  const sourceKeys = overview.sources?.map((name, index) =>
    createElement("div", "muted", renderSourceTag(index), name),
  );
  const head = renderRow("score", sourceKeys, renderResponseHeader, "th");
  head.firstChild.style.width = `${criteriaWidth}px`;
  columns.forEach((column, index) => {
    head.cells[index + 1].scope = "col";
    head.cells[index + 1].style.width = column.width;
  });

  const [names, decidingItems] = [
    renderDistinctNames(record.rubric.map(([criterion]) => criterion)),
    findDecidingItems(record),
  ];
  const itemRows = record.rubric.map((item, itemIndex) => {
    const [, kind, points] = item;
    const label = KIND_LABELS[kind] ?? `${points > 0 ? "+" : ""}${points}\u00a0points`;
    const badge = decidingItems[itemIndex] && createBadge("deciding", "deciding");
    const heading = [names[itemIndex], " ", renderLabel(label), " ", badge];
    const row = renderRow(itemIndex, heading, (column) => renderVerdicts(item, itemIndex, column));
    row.classList.toggle("deciding", decidingItems[itemIndex]);
    columns.forEach(({ response }, index) => {
      row.cells[index + 1].classList.toggle(
        "differs",
        hasDifferentVerdicts(item, response, itemIndex),
      );
    });
    return row;
  });
  const hasTexts = columns.some(({ response }) => response.text !== null);
  const hasPrograms = columns.some(({ response }) => countPrograms(response));
  const body = [
    hasTexts && renderRow("text", renderLabel("Text"), renderResponseText),
    itemRows,
    hasPrograms && renderRow("programs", renderLabel("The judge's programs"), renderPrograms),
  ];
  const sections = [createElement("thead", "", head), createElement("tbody", "", body)];
  if (columns.some((column) => column.isOpen)) headerObserver.observe(head);
  return createElement("table", "matrix", sections);
}

function toggleColumn(column, anchor) {
  updateOpenKeys(toggleValue(view.open, column.key), anchor);
}
