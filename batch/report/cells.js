// The content of a response's cells. `column` is an element of `allColumns` in record.js.

function renderSourceTag(sourceIndex) {
  return createElement("span", "source", SOURCE_TAGS[sourceIndex]);
}

// Only a response with two results needs to tell them apart.
function renderResultTag(response, sourceIndex) {
  return response.results.length > 1 && renderSourceTag(sourceIndex);
}

function renderResponseHeader(column) {
  const { response, isOpen, isCompact } = column;
  const onclick = (event) => {
    event.stopPropagation();
    toggleColumn(column, event.currentTarget);
  };
  const label = isCompact ? getShortName(column.name) : column.name;
  const button = createButton(column.key, "disclosure", onclick, label);
  Object.assign(button, { ariaExpanded: isOpen, ariaLabel: column.name });
  return [
    button,
    response.results.map((result, sourceIndex) => renderScore(column, result, sourceIndex)),
    response.preferred && createBadge("preferred", "preferred"),
    column.isMarked && createBadge("match", "match"),
  ];
}

function renderScore({ response, ranks, isOpen }, result, sourceIndex) {
  const { status, score, normalized, raw_score: rawScore, samples } = result;
  const tag = renderResultTag(response, sourceIndex);
  if (status !== "ok")
    return createElement("div", "score", tag, createBadge("failed", isOpen ? status : "failed"));
  const formatSample = (sample) => sample?.toFixed(2) ?? "failed";
  const notes = [
    isOpen && `normalized ${normalized.toFixed(4)}`,
    isOpen && rawScore !== null && `raw ${rawScore.toFixed(4)}`,
    isOpen && samples.length && `mean of the samples ${samples.map(formatSample).join(", ")}`,
    result.forced_verdict && "forced verdict",
    result.truncated && (isOpen ? "judged on its first 10,000 characters" : "truncated"),
  ];
  const rank = ranks[sourceIndex];
  return createElement(
    "div",
    "score",
    tag,
    createElement("strong", "", score.toFixed(isOpen ? 4 : 3)),
    rank && createBadge(rank, rank),
    createElement("span", "muted", notes.filter(Boolean).join("; ")),
  );
}

function renderResponseText({
  response: { steps, text, original },
  isOpen,
  isCompact,
  previewLength,
}) {
  if (text === null) return [];
  const size = [
    formatQuantity(text.length, isOpen ? "character" : "char"),
    steps.length && `after ${formatQuantity(steps.length, "turn")}`,
  ];
  const sizeLabel = createElement("div", "muted", size.filter(Boolean).join(", "));
  if (isCompact) return sizeLabel;
  if (!isOpen)
    return [createElement("div", "preview answer", text.slice(0, previewLength)), sizeLabel];
  const summary = createElement("summary", "muted", "With the text that the judge did not see");
  return [
    [...steps, [steps.length ? "assistant" : "", text]].map(renderTurn),
    sizeLabel,
    original && createElement("details", "", summary, createElement("pre", "", original)),
  ];
}

function formatVerdict([, kind], score) {
  if (kind === "principle") return String(Number(score.toFixed(1)));
  if (score === 0) return "not met";
  return score === 1 ? "met" : `met ${Math.round(100 * score)}%`;
}

function renderVerdicts(item, itemIndex, { response, isOpen, hasExplanations }) {
  const verdicts = response.results.map(({ verdicts }, sourceIndex) => {
    if (!verdicts[itemIndex]) return null;
    const [score, explanation] = verdicts[itemIndex];
    const className = { 0: "bad", 1: "good" }[getPassRate(item, score)] ?? "partial";
    const text = isOpen ? explanation : explanation.slice(0, PREVIEW_LENGTH);
    const verdict = createElement(
      "div",
      isOpen ? "verdict" : "verdict preview",
      renderResultTag(response, sourceIndex),
      createBadge(className, formatVerdict(item, score)),
      hasExplanations && text && ` ${text}`,
    );
    return Object.assign(verdict, { title: isOpen ? "" : text });
  });
  const label = response.labels[itemIndex] ?? null;
  return [verdicts, label !== null && createBadge("label", `label: ${label ? "met" : "not met"}`)];
}

function countPrograms(response) {
  return sumValues(response.results.map((result) => result.tool_calls.length));
}

function renderPrograms({ response, isOpen }) {
  if (isOpen) {
    return response.results.map((result, sourceIndex) =>
      result.tool_calls.map((call, index) =>
        renderToolCall(call, index, renderResultTag(response, sourceIndex)),
      ),
    );
  }
  const calls = response.results.flatMap((result) => result.tool_calls);
  const failedCount = calls.filter((call) => !call.ok).length;
  return [
    calls.length && createElement("div", "muted", `${formatCount(calls.length)} run`),
    failedCount && createBadge("failed", `${formatCount(failedCount)} failed`),
  ];
}

function renderToolCall(call, index, tag) {
  const output = [call.stdout.trimEnd(), call.result, call.error].filter(Boolean).join("\n");
  const title = `Program ${index + 1}${call.ok ? "" : " (failed)"} and its output`;
  const details = createElement(
    "details",
    "",
    createElement("summary", "muted", tag, title),
    createElement("pre", "", call.code),
    createElement("pre", call.ok ? "" : "bad", output),
  );
  return Object.assign(details, { open: true });
}
