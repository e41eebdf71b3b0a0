// Navigation, the filter controls, pagination and start-up. Every change goes through the URL.

const PAGE_SIZE = 20;
const CARD_PADDING = 34; // with its border, on both sides
const MAX_FILTER_LABEL_LENGTH = 70;
const RECORD_HELP = [
  "Click a response to expand it.",
  "The deciding item causes the largest share of the spread of a record's scores.",
  overview.sources &&
    `Outlined verdicts differ between A and B, a principle by ${MIN_PRINCIPLE_GAP} or more.`,
];

let view = null;
// The matches of `view` for each category, and those on the current page.
let matchesByCategory, pageMatches;
// In pixels, as measured before the current page was drawn.
let cardContentWidth;

const getCardContentWidth = () => getElement("records").clientWidth - CARD_PADDING;
const formatFilters = (someView) => formatView({ ...someView, page: 1, open: [] });
const findByKey = (key) => key && document.querySelector(`[data-key="${CSS.escape(key)}"]`);

function navigateTo(target, replacesEntry = false) {
  const fragment = formatView(target);
  if (fragment === formatView(view)) return;
  history[replacesEntry ? "replaceState" : "pushState"]("visited", "", fragment);
  drawView();
}

function focusRecords() {
  getElement("browser").scrollIntoView();
  getElement("records").focus({ preventScroll: true });
}

// If the first record is above the viewport, scrolls back to it.
function updateFilters(change, replacesEntry = false) {
  navigateTo({ ...view, page: 1, open: [], ...change }, replacesEntry);
  if (getElement("browser").getBoundingClientRect().top < 0) getElement("browser").scrollIntoView();
}

// `anchor` is the clicked element, which keeps its vertical position in the viewport.
function updateOpenKeys(open, anchor) {
  const { top } = anchor.getBoundingClientRect();
  navigateTo({ ...view, open });
  const replacement = findByKey(anchor.dataset.key);
  if (replacement) scrollBy(0, replacement.getBoundingClientRect().top - top);
}

// The end is kept too, because long criteria often share their beginning.
function shortenLabel(text) {
  if (text.length <= MAX_FILTER_LABEL_LENGTH) return text;
  return `${text.slice(0, 25)}\u2026${text.slice(25 - MAX_FILTER_LABEL_LENGTH)}`;
}

// Returns a label for each active filter, with the change that removes it.
function listActiveFilters() {
  const linkedRecord = records.find((record) => record.id === view.record);
  const listValues = (name, getLabel) =>
    view[name].map((value) => [getLabel(value), { [name]: toggleValue(view[name], value) }]);
  return [
    view.category !== "all" && [CATEGORIES[view.category].label, { category: "all" }],
    view.subset && [`Subset: ${view.subset}`, { subset: "" }],
    view.search && [`Search: ${view.search}`, { search: "" }],
    view.record !== null && [`Record: ${view.record}`, { record: null, response: [] }],
    ...listValues("response", (index) => getResponseName(linkedRecord, index)),
    ...listValues("bin", getBinName),
    ...listValues("missed", (index) => `Missed: ${rateDefinitions[index].name}`),
  ].filter(Boolean);
}

function drawControls() {
  for (const button of getElement("categories").children) {
    const count = matchesByCategory[button.name].length;
    button.textContent = `${CATEGORIES[button.name].label} ${formatCount(count)}`;
    button.ariaPressed = button.name === view.category;
  }
  for (const button of document.querySelectorAll("[data-filter]"))
    button.ariaPressed = view[button.dataset.filter].includes(Number(button.dataset.value));
  getElement("subset").value = view.subset;
  if (getElement("search").value !== view.search) getElement("search").value = view.search;

  const buttons = listActiveFilters().map(([label, change]) => {
    const button = createButton(
      "filter",
      "small",
      () => updateFilters(change),
      shortenLabel(label),
    );
    return Object.assign(button, { title: label, ariaLabel: `Remove the filter ${label}` });
  });
  const clearFilters = () => updateFilters(DEFAULT_VIEW);
  const clearButton = createButton("filter", "small clear", clearFilters, "Clear filters");
  getElement("filters").replaceChildren(...(buttons.length ? [...buttons, clearButton] : []));

  const matches = matchesByCategory[view.category];
  const matchCount = sumValues(matches.map((match) => match.indexes.length));
  const total = formatQuantity(
    sumValues(records.map(({ responses }) => responses.length)),
    "response",
  );
  const prefix = buttons.length ? `${formatCount(matchCount)} of ` : "";
  getElement("count").textContent =
    `${prefix}${total} in ${formatQuantity(matches.length, "record")}`;
  const help = [overview.selection, CATEGORIES[view.category].help, ...RECORD_HELP];
  getElement("help").textContent = help.filter(Boolean).join(" ");
}

function drawPage() {
  const matches = matchesByCategory[view.category];
  const start = (view.page - 1) * PAGE_SIZE;
  pageMatches = matches.slice(start, start + PAGE_SIZE);
  const end = start + pageMatches.length;
  getElement("range").textContent =
    matches.length > PAGE_SIZE ? `Records ${formatCount(start + 1)} to ${formatCount(end)}` : "";
  getElement("previous").disabled = !start;
  getElement("next").disabled = end >= matches.length;
  cardContentWidth = getCardContentWidth();
  const cards = pageMatches.map(renderRecordCard);
  getElement("records").replaceChildren(...(cards.length ? cards : ["No response matches."]));
}

// Redraws only the cards whose open parts differ from those of `previousView`.
function drawChangedCards(previousView) {
  const changedKeys = new Set(view.open).symmetricDifference(new Set(previousView.open));
  const recordIndexes = new Set(Array.from(changedKeys, (key) => Number.parseInt(key)));
  pageMatches.forEach((match, index) => {
    if (recordIndexes.has(match.recordIndex))
      getElement("records").children[index].replaceWith(renderRecordCard(match));
  });
}

function highlightSearch() {
  const [pattern, highlight] = [compileSearch(view, "gi"), new Highlight()];
  const walker = document.createTreeWalker(getElement("records"), NodeFilter.SHOW_TEXT);
  while (pattern && highlight.size < 2000 && walker.nextNode()) {
    const node = walker.currentNode;
    for (const { index, 0: text } of node.data.matchAll(pattern).take(100)) {
      const range = { startOffset: index, endOffset: index + text.length };
      highlight.add(new StaticRange({ startContainer: node, endContainer: node, ...range }));
    }
  }
  CSS.highlights.set("search", highlight);
}

function drawView() {
  const [previousView, focusedElement] = [view, document.activeElement];
  view = parseView(location.hash);
  const hasNewFilters = !previousView || formatFilters(view) !== formatFilters(previousView);
  if (hasStatistics && view.subset !== previousView?.subset) drawStatistics(view.subset);
  if (hasNewFilters) {
    const matches = findMatches(view);
    matchesByCategory = Object.fromEntries(
      Object.entries(CATEGORIES).map(([name, category]) => [
        name,
        applyCategory(matches, category),
      ]),
    );
    drawControls();
  }
  const pageCount = Math.ceil(matchesByCategory[view.category].length / PAGE_SIZE);
  view.page = Math.min(view.page, pageCount || 1);
  if (hasNewFilters || view.page !== previousView.page) drawPage();
  else drawChangedCards(previousView);
  highlightSearch();
  if (focusedElement && (!focusedElement.isConnected || focusedElement.disabled))
    (findByKey(focusedElement.dataset.key) ?? getElement("records")).focus({ preventScroll: true });
}

function initializeControls() {
  for (const [name, { help }] of Object.entries(CATEGORIES)) {
    const button = createButton(`category ${name}`, "", () => updateFilters({ category: name }));
    getElement("categories").append(Object.assign(button, { name, title: help ?? "" }));
  }
  for (const name of [...subsets].sort()) getElement("subset").append(new Option(name, name));
  getElement("subset").hidden = !subsets.size;
  getElement("subset").onchange = (event) => updateFilters({ subset: event.target.value });
  // Typing one search adds one history entry.
  getElement("search").oninput = ({ target: { value } }) =>
    updateFilters({ search: value }, Boolean(value && view.search));
  getElement("previous").onclick = () => updateFilters({ page: view.page - 1 });
  getElement("next").onclick = () => updateFilters({ page: view.page + 1 });
  getElement("skip").onclick = focusRecords;
  getElement("browser").hidden = getElement("skip").hidden = !records.length;

  addEventListener("popstate", ({ state }) => {
    drawView();
    // Only a link that was pasted or opened has no state, and no scroll position to restore.
    if (!state && view.record !== null) focusRecords();
  });
  addEventListener("resize", () => {
    if (cardContentWidth === getCardContentWidth()) return;
    drawPage();
    highlightSearch();
  });
  const navigation = document.querySelector("nav");
  new ResizeObserver(() => {
    document.documentElement.style.setProperty(
      "--navigation-height",
      `${navigation.offsetHeight}px`,
    );
  }).observe(navigation);
}

drawOverview();
initializeControls();
drawView();
// After a reload, the browser restores the scroll position itself.
if (view.record !== null && performance.getEntriesByType("navigation")[0]?.type === "navigate")
  focusRecords();
