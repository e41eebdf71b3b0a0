// The report's data, and the helpers that the other scripts share. writer.py concatenates them.
"use strict";

const BIN_COUNT = 10;
// Equal means of samples can differ by floating-point error.
const EPSILON = 1e-9;
// Two sources' scores for a principle, out of 100, count as different from this gap on.
const MIN_PRINCIPLE_GAP = 10;
const MIN_SHARED_PREFIX_LENGTH = 30;
const SOURCE_TAGS = ["A", "B"];

const getElement = (id) => document.getElementById(id);
const readData = (className) =>
  Array.from(document.querySelectorAll(`script.${className}`), (script) =>
    JSON.parse(script.textContent),
  );
const [overview] = readData("overview");
const records = readData("record");
const hasPreferences = records.some((record) => record.outcome);

const formatCount = (number) => number.toLocaleString("en");
const formatQuantity = (count, noun) => `${formatCount(count)} ${noun}${count === 1 ? "" : "s"}`;
const sumValues = (values) => values.reduce((total, value) => total + value, 0);

// A response has one result, or one for each of `overview.sources`. Statistics use the first.
const isScored = (response) => response.results[0].status === "ok";
const hasFailure = (response) => response.results.some((result) => result.status !== "ok");
const getResponseName = (record, index) => record?.responses[index]?.name || `Response ${index}`;
const getShortName = (responseName) => responseName.replace(/^Response /, "");
const getBinIndex = (response) =>
  Math.min(Math.floor(response.results[0].normalized * BIN_COUNT + EPSILON), BIN_COUNT - 1);
const getBinName = (bin) => `Scores ${bin / BIN_COUNT} to ${(bin + 1) / BIN_COUNT}`;

// Children that are strings become text nodes. Nothing in these scripts parses markup.
function createElement(tag, className, ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  for (const child of children.flat(Infinity)) if (child) node.append(child);
  return node;
}

// `key` identifies the button across redraws, so that it can keep the focus.
function createButton(key, className, onclick, ...children) {
  const button = Object.assign(createElement("button", className, ...children), { onclick });
  button.dataset.key = key;
  return button;
}

function createBadge(className, text) {
  return createElement("span", `badge ${className}`, text);
}

// Returns a value from 0 to 1. An item with negative points passes if it is not met.
function getPassRate([, kind, points], score) {
  if (kind === "principle") return Number(score >= 50);
  return points < 0 ? 1 - score : score;
}

function hasDifferentVerdicts([, kind], response, itemIndex) {
  const [first, second] = response.results.map((result) => result.verdicts[itemIndex]);
  if (!first || !second) return false;
  const gap = Math.abs(first[0] - second[0]);
  return kind === "principle" ? gap >= MIN_PRINCIPLE_GAP : gap > EPSILON;
}

// Returns an element for each name. A long prefix that it shares with another name is muted.
function renderDistinctNames(names) {
  const sortedNames = [...new Set(names)].sort();
  const prefixLengths = new Map();
  sortedNames.slice(1).forEach((name, index) => {
    const previous = sortedNames[index];
    let length = 0;
    while (length < name.length && name[length] === previous[length]) length++;
    length = name.lastIndexOf(" ", length - 1) + 1;
    if (length < MIN_SHARED_PREFIX_LENGTH) return;
    for (const key of [previous, name])
      prefixLengths.set(key, Math.max(length, prefixLengths.get(key) ?? 0));
  });
  return names.map((name) => {
    const length = prefixLengths.get(name) ?? 0;
    const prefix = length && createElement("span", "shared", name.slice(0, length));
    return createElement("span", "name", prefix, name.slice(length));
  });
}
