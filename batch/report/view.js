// The view, which the URL's fragment holds in full, and the responses that its filters select.

function hasTie(record) {
  if (hasPreferences) return record.outcome === "tie";
  const [best, second] = record.responses
    .filter(isScored)
    .map((response) => response.results[0].score)
    .sort((a, b) => b - a);
  return best - second < EPSILON;
}

function hasDifferentResults(record, response) {
  const [first, second] = response.results;
  if (!second) return false;
  return (
    first.status !== second.status ||
    Math.abs(first.score - second.score) > EPSILON ||
    record.rubric.some((item, index) => hasDifferentVerdicts(item, response, index))
  );
}

// A category with `marksResponses` selects single responses, and any other selects whole records.
const CATEGORIES = {
  all: { label: "All", test: () => true },
  ...(hasPreferences && {
    wrong: {
      label: "Wrong",
      help: "Wrong: another response scores above a preferred one.",
      test: (record) => record.outcome === "wrong",
    },
  }),
  ...(overview.sources && {
    differences: {
      label: "Differences",
      help: "Differences: A and B give a response a different status, score or verdict.",
      test: hasDifferentResults,
      marksResponses: true,
    },
  }),
  ties: {
    label: "Ties",
    help: hasPreferences
      ? "Ties: the lowest preferred response scores the same as the highest other one."
      : "Ties: two or more responses share the record's highest score.",
    test: (record) => (record.hasTie ??= hasTie(record)),
  },
  failures: {
    label: "Failures",
    help: "Failures: a response has no score, or its record has no valid preference.",
    test: (record, response) =>
      hasFailure(response) || (record.outcome === "failed" && !record.responses.some(hasFailure)),
    marksResponses: true,
  },
};

function getKindName([, kind, points]) {
  if (kind !== "points") return kind === "principle" ? "Principles, 50 or more" : "Hard rules";
  return points < 0 ? "Negative items avoided" : "Positive items";
}

// Each kind and criterion with a pass rate. The URL refers to one by its index, and each record
// gets `rateIndexes`: for each of its items, the indexes of its kind and of its criterion.
const rateDefinitions = [];
{
  const indexesByKey = new Map();
  const getIndex = (name, isKind) => {
    const key = `${isKind} ${name}`;
    if (!indexesByKey.has(key)) indexesByKey.set(key, rateDefinitions.push({ name, isKind }) - 1);
    return indexesByKey.get(key);
  };
  for (const record of records) {
    record.rateIndexes = record.rubric.map((item) => [
      getIndex(getKindName(item), true),
      getIndex(item[2] < 0 ? `Avoids: ${item[0]}` : item[0], false),
    ]);
  }
}
const subsets = new Set(records.map((record) => record.subset).filter(Boolean));

// Values that this page cannot apply are ignored, so the controls never show such a filter.
function parseView(fragment) {
  const parameters = new URLSearchParams(fragment.replace(/^#/, ""));
  const getIndexes = (name, limit) =>
    [...new Set(parameters.getAll(name).filter((text) => /^\d+$/.test(text)))]
      .map(Number)
      .filter((index) => index < limit);
  const [category, subset] = [parameters.get("category"), parameters.get("subset")];
  return {
    category: Object.hasOwn(CATEGORIES, category) ? category : "all",
    subset: subsets.has(subset) ? subset : "",
    search: parameters.get("search") ?? "",
    bin: getIndexes("bin", BIN_COUNT),
    missed: getIndexes("missed", rateDefinitions.length),
    record: parameters.get("record"),
    response: parameters.has("record") ? getIndexes("response", Infinity) : [],
    page: getIndexes("page", Infinity)[0] || 1,
    // Each is RECORD.PART, where RECORD is an index, and PART is a response's index, "prompt", or
    // "columns" for the responses that do not fit.
    open: parameters.get("open")?.split("_") ?? [],
  };
}

const DEFAULT_VIEW = parseView("");

function formatView(view) {
  const parameters = new URLSearchParams();
  for (const [name, value] of Object.entries({ ...view, open: view.open.join("_") || [] }))
    if (value !== DEFAULT_VIEW[name])
      for (const one of [value].flat()) parameters.append(name, one);
  return `#${parameters}`;
}

function toggleValue(values, value) {
  return values.includes(value) ? values.filter((other) => other !== value) : [...values, value];
}

function compileSearch(view, flags = "i") {
  const text = view.search.trim();
  return text ? new RegExp(text.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&"), flags) : null;
}

function* iterateRecordTexts(record) {
  yield record.id;
  yield record.location;
  for (const [, text] of record.prompt) yield text;
  for (const [criterion] of record.rubric) yield criterion;
}

function* iterateResponseTexts(response) {
  yield* [response.name, response.text, response.original];
  for (const [, text] of response.steps) yield text;
  for (const { status, error, verdicts, tool_calls: calls } of response.results) {
    if (status !== "ok") yield `${status}: ${error?.code}: ${error?.message}`;
    for (const verdict of verdicts) yield verdict?.[1];
    for (const call of calls) yield* [call.code, call.stdout, call.result, call.error];
  }
}

function containsPattern(texts, pattern) {
  for (const text of texts) if (text && pattern.test(text)) return true;
  return false;
}

function hasMissed(record, response, rateIndex) {
  return record.rubric.some((item, index) => {
    const verdict = response.results[0].verdicts[index];
    const isSelected = record.rateIndexes[index].includes(rateIndex);
    return isSelected && verdict && getPassRate(item, verdict[0]) < 1;
  });
}

// Applies every filter but the category. Returns each record that has a matching response, with
// those responses' `indexes`, and `isMarked` if a filter tested single responses.
function findMatches(view) {
  const pattern = compileSearch(view);
  const hasResponseFilter = view.bin.length + view.missed.length + view.response.length > 0;
  return records.flatMap((record, recordIndex) => {
    if (view.subset && record.subset !== view.subset) return [];
    if (view.record !== null && record.id !== view.record) return [];
    const needsSearch = pattern !== null && !containsPattern(iterateRecordTexts(record), pattern);
    const isMatch = (response, index) =>
      (!view.response.length || view.response.includes(index)) &&
      (!view.bin.length || (isScored(response) && view.bin.includes(getBinIndex(response)))) &&
      view.missed.every((rateIndex) => hasMissed(record, response, rateIndex)) &&
      (!needsSearch || containsPattern(iterateResponseTexts(response), pattern));
    const indexes = [...record.responses.keys()].filter((index) =>
      isMatch(record.responses[index], index),
    );
    const isMarked = hasResponseFilter || needsSearch;
    return indexes.length ? [{ record, recordIndex, indexes, isMarked }] : [];
  });
}

function applyCategory(matches, { test, marksResponses }) {
  return matches.flatMap((match) => {
    const { record, isMarked } = match;
    const indexes = match.indexes.filter((index) => test(record, record.responses[index]));
    return indexes.length ? [{ ...match, indexes, isMarked: isMarked || marksResponses }] : [];
  });
}
