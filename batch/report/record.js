// One record's card: its title, prompt and failures, and the selection of its columns.

const MIN_COLUMN_LIMIT = 8;
const MAX_LISTED_FAILURES = 5;
const PREVIEW_LENGTH = 1200;
const PROMPT_PREVIEW = { length: 450, lineCount: 3 };

function renderRecordLink(id, responseIndexes, text) {
  const target = { ...DEFAULT_VIEW, record: id, response: responseIndexes };
  const link = Object.assign(createElement("a", "", text), { href: formatView(target) });
  link.onclick = (event) => {
    if (event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    navigateTo(target);
    focusRecords();
  };
  return link;
}

// Returns "best", "worst" or null for each response. Equal scores have neither, and a source that
// has judged only some of the responses does not rank them.
function rankResponses(record, sourceIndex) {
  if (!record.responses.every((response) => response.results[sourceIndex])) return [];
  const scores = record.responses.map((response) => response.results[sourceIndex]?.score ?? null);
  const validScores = scores.filter((score) => score !== null);
  const [low, high] = [Math.min(...validScores), Math.max(...validScores)];
  return scores.map((score) => {
    if (score === null || high - low < EPSILON) return null;
    if (high - score < EPSILON) return "best";
    return score - low < EPSILON ? "worst" : null;
  });
}

// If not all responses fit, the open, marked, failed, best and worst ones have priority.
function selectColumns(columns, limit) {
  const extremes = ["best", "worst"].map((rank) => columns.find(({ ranks }) => ranks[0] === rank));
  const prioritized = new Set([
    ...columns.filter((column) => column.isOpen),
    ...extremes.filter(Boolean),
    ...columns.filter((column) => column.isMarked),
    ...columns.filter((column) => hasFailure(column.response)),
    ...columns,
  ]);
  return [...prioritized].slice(0, limit).sort((a, b) => a.index - b.index);
}

function renderRecordCard({ record, recordIndex, indexes, isMarked }) {
  const getKey = (part) => `${recordIndex}.${part}`;
  const [openKeys, markedIndexes] = [new Set(view.open), new Set(isMarked ? indexes : [])];
  const ranks = SOURCE_TAGS.map((_, sourceIndex) => rankResponses(record, sourceIndex));
  const allColumns = record.responses.map((response, index) => ({
    response,
    index,
    key: getKey(index),
    name: getResponseName(record, index),
    ranks: ranks.map((sourceRanks) => sourceRanks[index]),
    isOpen: openKeys.has(getKey(index)),
    isMarked: markedIndexes.has(index),
  }));
  const fittingCount = Math.floor((cardContentWidth - WIDTHS.criteria) / WIDTHS.compact);
  const limit = Math.max(fittingCount, MIN_COLUMN_LIMIT);
  const columns = openKeys.has(getKey("columns")) ? allColumns : selectColumns(allColumns, limit);

  const createToggle = (name, keys, label, closeLabel) => {
    const isOpen = keys.every((key) => openKeys.has(key));
    const otherKeys = view.open.filter((key) => !keys.includes(key));
    const onclick = (event) =>
      updateOpenKeys(isOpen ? otherKeys : [...otherKeys, ...keys], event.currentTarget);
    const button = createButton(getKey(name), "small", onclick, isOpen ? closeLabel : label);
    return Object.assign(button, { ariaExpanded: isOpen });
  };
  const listKeys = (selected) => selected.map((column) => column?.key).filter(Boolean);
  const extremeKeys = listKeys(
    ["best", "worst"].map((rank) => columns.find((column) => column.ranks[0] === rank)),
  );
  const isPromptLong =
    sumValues(record.prompt.map(([, text]) => text.length)) > PROMPT_PREVIEW.length ||
    sumValues(record.prompt.map(([, text]) => text.split("\n").length)) > PROMPT_PREVIEW.lineCount;
  const showAllLabel = `Show all ${formatCount(allColumns.length)} responses`;
  const actions = [
    allColumns.length > limit &&
      createToggle("columns", [getKey("columns")], showAllLabel, `Show only ${limit}`),
    isPromptLong && createToggle("prompt", [getKey("prompt")], "Expand prompt", "Collapse prompt"),
    columns.length > 2 &&
      extremeKeys.length &&
      createToggle("extremes", extremeKeys, "Expand best and worst", "Collapse best and worst"),
    createToggle("all", listKeys(columns), "Expand all", "Collapse all"),
  ];
  const header = createElement(
    "header",
    "",
    createElement("h2", "", renderRecordLink(record.id, [], record.id)),
    record.outcome && createBadge(record.outcome, record.outcome),
    createElement("span", "muted", [record.subset, record.location].filter(Boolean).join(", ")),
    createElement("span", "actions", actions),
  );
  return createElement(
    "article",
    "card",
    header,
    renderPrompt(record.prompt, isPromptLong && !openKeys.has(getKey("prompt"))),
    renderFailures(record, allColumns),
    splitColumns(columns).map((block) => renderMatrix(record, block)),
  );
}

function renderTurn([role, text]) {
  return createElement("div", "text", role && createBadge("role", role), text);
}

// The preview is the last turn, which is the one that the responses answer.
function renderPrompt(turns, isPreview) {
  if (!isPreview) return turns.map(([role, text]) => renderTurn([turns.length > 1 && role, text]));
  const [role, text] = turns.at(-1);
  const label = turns.length > 1 && `${role}, turn ${turns.length}`;
  return createElement("div", "preview prompt", renderTurn([label, text.slice(0, PREVIEW_LENGTH)]));
}

function renderFailures(record, columns) {
  const failures = columns.flatMap(({ name, response }) =>
    response.results.flatMap(({ status, error }, sourceIndex) => {
      if (status === "ok") return [];
      const cause = [status, error?.code, error?.message].filter(Boolean).join(": ");
      return { cause, name: overview.sources ? `${name} (${SOURCE_TAGS[sourceIndex]})` : name };
    }),
  );
  if (!failures.length && record.outcome === "failed")
    return createElement("p", "failure", "The record has no preference label.");
  return Array.from(
    Map.groupBy(failures, (failure) => failure.cause),
    ([cause, group]) => {
      const names = group.slice(0, MAX_LISTED_FAILURES).map((failure) => failure.name);
      if (group.length > names.length)
        names.push(`${formatCount(group.length - names.length)} more`);
      return createElement(
        "p",
        "failure",
        createElement("strong", "", names.join(", ")),
        ` ${cause}`,
      );
    },
  );
}
