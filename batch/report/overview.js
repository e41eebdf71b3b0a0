// The cards above the records: the summary, findings, plots, tables, histogram and pass rates.

const MAX_CRITERIA = 100;
// The histogram and the pass rates would misrepresent a run if the records are only examples.
const hasStatistics = !overview.selection && records.length > 0;

function renderTable({ header, rows }) {
  const renderRow = (tag, cells) =>
    createElement(
      "tr",
      "",
      cells.map((cell) => createElement(tag, "", String(cell))),
    );
  const body = rows.map((cells) => renderRow("td", cells));
  return createElement("table", "figures", renderRow("th", header), body);
}

function drawSummary() {
  const { headline, tables } = overview;
  const summary = getElement("summary");
  summary.hidden = !headline;
  if (headline) {
    summary.append(
      createElement("h2", "", headline.name),
      Object.assign(createElement("p", "", headline.value), { id: "headline" }),
      createElement("p", "details", headline.details),
      createElement("p", "muted", headline.explanation),
    );
  }
  const renderScrollable = (...children) => createElement("div", "scrollable", children);
  if (headline && hasStatistics) summary.append(renderScrollable(tables.map(renderTable)));
  else {
    getElement("tables").append(
      ...tables.map((table) =>
        createElement("section", "card", renderScrollable(renderTable(table))),
      ),
    );
  }
}

// A link to a record that the page omits is dropped.
function drawFindings() {
  const recordsById = new Map(records.map((record) => [record.id, record]));
  const renderExample = ({ group_id: id, response_index: index }) => {
    const record = recordsById.get(id);
    if (!record) return null;
    if (!record.responses[index]) return renderRecordLink(id, [], id);
    return renderRecordLink(
      id,
      [index],
      `${id} \u203a ${getShortName(getResponseName(record, index))}`,
    );
  };
  const items = overview.findings.map(({ sentence, examples }) => {
    const links = examples.map(renderExample).filter(Boolean);
    const list = links.length && createElement("p", "examples muted", "Examples:", links);
    return createElement("li", "", sentence, list);
  });
  getElement("findings").hidden = !items.length;
  getElement("findings").append(createElement("ul", "", items));
}

function createBar(property, fraction) {
  const bar = createElement("span");
  bar.style[property] = fraction ? `max(2px, ${100 * fraction}%)` : 0;
  return bar;
}

// A button that adds `value` to the view's list `name`, or removes it.
function createFilterToggle(name, value, className, ...children) {
  const onclick = () => updateFilters({ [name]: toggleValue(view[name], value) });
  const button = createButton(`${name} ${value}`, className, onclick, children);
  Object.assign(button.dataset, { filter: name, value });
  return button;
}

function drawHistogram(subsetRecords) {
  const series = hasPreferences ? ["preferred", "other"] : ["scored"];
  const bins = Array.from({ length: BIN_COUNT }, () => series.map(() => 0));
  const responses = subsetRecords.flatMap((record) => record.responses);
  const scored = responses.filter(isScored);
  for (const response of scored)
    bins[getBinIndex(response)][hasPreferences && !response.preferred ? 1 : 0]++;
  const maxCount = Math.max(...bins.flat(), 1);
  const columns = bins.map((counts, bin) => {
    const bars = counts.map((count) => createBar("height", count / maxCount));
    const label = createElement("span", "muted", String(bin / BIN_COUNT));
    const column = createFilterToggle("bin", bin, "", createElement("span", "bars", bars), label);
    const labels = counts.map((count, index) => `${formatCount(count)} ${series[index]}`);
    column.title = column.ariaLabel = `${getBinName(bin)}: ${labels.join(", ")}`;
    return column;
  });
  const mean = sumValues(scored.map((response) => response.results[0].normalized)) / scored.length;
  const failedCount = responses.length - scored.length;
  const sentences = [
    scored.length && `Mean ${mean.toFixed(3)} over ${formatQuantity(scored.length, "response")}.`,
    scored.length && `Tallest\u00a0bar:\u00a0${formatCount(maxCount)}.`,
    failedCount && `Failed, so not shown: ${formatCount(failedCount)}.`,
  ];
  getElement("histogram").replaceChildren(...columns);
  getElement("legend").replaceChildren(
    ...series.map((name, index) => createElement("span", `key series-${index}`, name)),
    createElement("br"),
    sentences.filter(Boolean).join(" "),
  );
}

// Rates by kind, and then by criterion, starting with the most frequently missed.
function drawCriteria(subsetRecords) {
  const allRates = rateDefinitions.map((rate, index) => ({ ...rate, index, total: 0, missed: 0 }));
  for (const record of subsetRecords) {
    for (const response of record.responses) {
      response.results[0].verdicts.forEach((verdict, itemIndex) => {
        if (!verdict) return;
        for (const index of record.rateIndexes[itemIndex]) {
          allRates[index].total++;
          allRates[index].missed += 1 - getPassRate(record.rubric[itemIndex], verdict[0]);
        }
      });
    }
  }
  const rates = allRates
    .filter((rate) => rate.total)
    .sort((a, b) => b.isKind - a.isKind || b.missed - a.missed);
  const hiddenCount = rates.splice(MAX_CRITERIA).length;
  const names = renderDistinctNames(rates.map((rate) => rate.name));
  const rows = rates.map(({ index, isKind, total, missed }, rowIndex) =>
    createFilterToggle(
      "missed",
      index,
      isKind ? "rate kind" : "rate",
      names[rowIndex],
      createElement("span", "track", createBar("width", 1 - missed / total)),
      createElement("span", "", `${Math.round(100 - (100 * missed) / total)}%`),
      createElement("span", "muted", `of ${formatCount(total)}`),
    ),
  );
  const note = `${formatCount(hiddenCount)} more, missed no more often than these`;
  getElement("criteria").replaceChildren(
    ...rows,
    hiddenCount ? createElement("p", "muted", note) : "",
  );
}

function drawStatistics(subset) {
  const subsetRecords = records.filter((record) => !subset || record.subset === subset);
  drawHistogram(subsetRecords);
  drawCriteria(subsetRecords);
}

function drawOverview() {
  document.title = `${overview.title}: rubricd ${overview.command}`;
  getElement("command").textContent = `rubricd ${overview.command}`;
  getElement("title").textContent = overview.title;
  getElement("notes").textContent = [...overview.notes, ...readData("note")].join(" ");
  getElement("distribution").hidden = getElement("rates").hidden = !hasStatistics;
  drawSummary();
  drawFindings();
  getElement("plots").append(...overview.plots.map(renderPlot));
}
