// The pages read without this script. It adds the filter and the copy buttons, opens what a link points at, keeps the
// grids' headings in sight, and notices a stale run.
"use strict";

const all = (selector, root = document) => Array.from(root.querySelectorAll(selector));
const make = (tag, properties) => Object.assign(document.createElement(tag), properties);
const figure = number => number.toLocaleString("en");

// ---- The filter. It knows three kinds of thing:
//   cells   each element with an id inside [data-cells=VERDICT], or on the dashboard each entry of #found's index
//   rows    [data-verdicts], which match by their own words; a sheet's row matches if a cell that it links to does
//   groups  [data-group], which show only while something in them matches

const filter = document.getElementById("filter");
const [search, verdict, count] = filter.children;
const found = document.getElementById("found");
const FOUND_AT_ONCE = 200;
const MOST_SHOWN = 1000;  // the first letter typed matches every cell, and laying out 20,000 takes seconds
const MOST_UNFOLDED = 5;
const openedByFilter = new Set();
let contents;

function readIndex() {
  if (!found) return [];
  const {worlds, checks, outcomes, cells} = JSON.parse(found.dataset.index);
  return cells.map(([world, check, number, anchor]) => {
    const id = worlds[world] + checks[check];
    const [verdicts, sign, cause, name, when, page] = outcomes[number];
    const words = `${id} ${verdicts} ${cause} ${name}`.toLowerCase();
    return {id, verdicts, words, sign, cause, run: `${name}, ${when}`, href: `${found.dataset.root}${page}#${anchor}`};
  });
}

function readPage() {
  const item = (element, verdicts) => {
    const inherited = element.closest("[data-words]")?.dataset.words ?? "";
    return {element, verdicts, id: element.querySelector("code")?.textContent, words: `${element.textContent} ${inherited}`.toLowerCase()};
  };
  const square = link => ({square: link.parentElement, cell: document.getElementById(link.getAttribute("href").slice(1))});
  return {
    indexed: readIndex(),
    cells: all("[data-cells]").flatMap(list => all("[id]", list).map(cell => item(cell, list.dataset.cells))),
    rows: all("[data-verdicts]").map(row => item(row, row.dataset.verdicts)),
    sheetRows: all("#cells tbody tr").map(element => ({element, squares: all("a", element).map(square)})),
    groups: all("[data-group]"),
  };
}

function foundLine(cell) {
  const line = make("li");
  line.append(
    make("b", {className: `chip ${cell.verdicts}`, textContent: `${cell.sign} ${cell.verdicts}`}), " ",
    make("a", {href: cell.href, textContent: cell.id}), ` ${cell.cause} `, make("small", {textContent: cell.run}));
  return line;
}

function listFound(waiting) {
  const [list, more] = all("ul, button", found);
  list.replaceChildren();
  more.onclick = () => {
    list.append(...waiting.splice(0, FOUND_AT_ONCE).map(foundLine));
    more.textContent = `Show more (${figure(waiting.length)} left)`;
    more.hidden = waiting.length === 0;
  };
  found.hidden = waiting.length === 0;
  more.onclick();
}

function applyFilter() {
  // An id that is pasted from a command or a sentence brings its quotes along.
  const wanted = search.value.toLowerCase().split(/[\s'"`]+/).filter(Boolean);
  const active = wanted.length > 0 || verdict.value !== "";
  if (!active && !contents) return;
  const {indexed, cells, rows, sheetRows, groups} = contents ??= readPage();
  const matches = item => item.verdicts.includes(verdict.value) && wanted.every(word => item.words.includes(word));
  const typed = search.value.trim();
  const exactFirst = (one, other) => (other.id === typed) - (one.id === typed);
  const [hits, listed] = [cells, indexed].map(own => active ? own.filter(matches).sort(exactFirst) : []);
  const shown = new Set(hits.slice(0, MOST_SHOWN).map(cell => cell.element));
  const occupied = new Set();
  const show = (element, matching) => {
    element.toggleAttribute("hidden", active && !matching);
    for (let node = element; matching && node && !occupied.has(node); node = node.parentElement) occupied.add(node);
  };
  const unfold = (element, open) => {
    if (open && element.open === false) openedByFilter.add(Object.assign(element, {open: true}));
    if (!open && openedByFilter.delete(element)) element.open = false;
  };
  for (const {element} of cells) {
    show(element, shown.has(element));
    unfold(element, shown.has(element) && shown.size <= MOST_UNFOLDED);
  }
  const otherHits = new Set(active ? rows.filter(matches) : []);
  for (const row of rows) show(row.element, otherHits.has(row));
  const matching = new Set(hits.map(cell => cell.element));
  for (const {element, squares} of sheetRows) {
    show(element, squares.some(({cell}) => shown.has(cell)));
    for (const {square, cell} of squares) square.classList.toggle("unmatched", active && !matching.has(cell));
  }
  for (const group of groups) {
    group.toggleAttribute("hidden", active && !occupied.has(group));
    unfold(group, occupied.has(group));
  }
  const total = hits.length + listed.length;
  let words = `${figure(total)} of ${figure(cells.length + indexed.length)} cells`;
  if (hits.length > shown.size) words += `; ${figure(shown.size)} shown`;
  if (total === 0 && otherHits.size > 0) words += `; other rows: ${figure(otherHits.size)}`;
  count.value = active ? words : "";
  if (found) listFound(listed);
}

filter.hidden = false;
filter.addEventListener("input", () => {
  applyFilter();
  scrollTo(0, 0);
});
// After Back, the browser refills the box without an input event.
addEventListener("pageshow", applyFilter);

// ---- Links

function reveal(hash) {
  const target = document.getElementById(hash.slice(1));
  if (!target) return;
  if (target.closest("[hidden]")) {
    search.value = verdict.value = "";
    applyFilter();
  }
  for (let node = target; node; node = node.parentElement) {
    if (node.open === false) node.open = true;
    openedByFilter.delete(node);
  }
  target.scrollIntoView();
}

addEventListener("hashchange", () => reveal(location.hash));
addEventListener("click", ({target}) => {
  if (target.closest("a")?.getAttribute("href") === location.hash) reveal(location.hash);
});

// ---- Copy buttons. navigator.clipboard is absent where a CI server gives the page over plain HTTP.

for (const command of all(".replay")) {
  const button = make("button", {className: "copy", textContent: "Copy", title: "Copy the replay command"});
  button.onclick = () => {
    getSelection().selectAllChildren(command);
    button.textContent = document.execCommand("copy") ? "Copied" : "Press Ctrl+C";
  };
  button.onblur = () => { button.textContent = "Copy"; };
  const pair = make("div", {className: "command"});
  command.replaceWith(pair);
  pair.append(command, button);
}

// ---- Headings. A table that fits scrolls with the page, below the bar. A wider one scrolls in a box of its own.

const bar = document.querySelector("nav");
function measureBar() {
  const height = getComputedStyle(bar).position === "sticky" ? bar.offsetHeight : 0;
  document.documentElement.style.setProperty("--bar", `${height}px`);
}
const fitting = new ResizeObserver(entries => requestAnimationFrame(() => {
  measureBar();
  for (const {target} of entries) {
    const box = target.closest(".scroll");
    box?.classList.toggle("fits", box.firstElementChild.offsetWidth <= box.clientWidth);
  }
}));
for (const element of all("nav, .scroll, .scroll > table")) fitting.observe(element);

// A pipeline that has stopped does not rebuild its dashboard, so the reader's clock has the last word.
for (const warning of all("[data-started]")) {
  if (Date.now() - Date.parse(warning.dataset.started) > 1000 * warning.dataset.staleAfterS) warning.hidden = false;
}

measureBar();
reveal(location.hash);
