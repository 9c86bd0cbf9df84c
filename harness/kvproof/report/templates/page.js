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
    return {element, verdicts, words: `${element.textContent} ${inherited}`.toLowerCase()};
  };
  return {
    indexed: readIndex(),
    cells: all("[data-cells]").flatMap(list => all("[id]", list).map(cell => item(cell, list.dataset.cells))),
    rows: all("[data-verdicts]").map(row => item(row, row.dataset.verdicts)),
    sheetRows: all("#cells tbody tr").map(element => ({element, links: all("a", element)})),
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

function listFound(cells) {
  const [list, more] = all("ul, button", found);
  const exact = cell => cell.id.toLowerCase() === search.value.trim().toLowerCase();
  const waiting = cells.sort((one, other) => exact(other) - exact(one));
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
  const occupied = new Set();
  const show = (element, shown) => {
    element.toggleAttribute("hidden", !shown);
    for (let node = element; shown && node && !occupied.has(node); node = node.parentElement) occupied.add(node);
    return shown;
  };
  const shownCells = cells.filter(cell => show(cell.element, matches(cell)));
  const shownRows = rows.filter(row => show(row.element, matches(row)));
  const anchors = new Set(shownCells.map(cell => `#${cell.element.id}`));
  for (const {element, links} of sheetRows) {
    const lit = links.filter(link => !link.parentElement.classList.toggle("unmatched", !anchors.has(link.getAttribute("href"))));
    show(element, lit.length > 0);
  }
  for (const group of groups) {
    group.toggleAttribute("hidden", active && !occupied.has(group));
    if (active && occupied.has(group)) {
      if (group.open === false) openedByFilter.add(Object.assign(group, {open: true}));
    } else if (openedByFilter.delete(group)) {
      group.open = false;
    }
  }
  const listed = active ? indexed.filter(matches) : [];
  const hits = shownCells.length + listed.length;
  const others = hits === 0 && shownRows.length > 0 ? `; other rows: ${figure(shownRows.length)}` : "";
  count.value = active ? `${figure(hits)} of ${figure(cells.length + indexed.length)} cells${others}` : "";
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
