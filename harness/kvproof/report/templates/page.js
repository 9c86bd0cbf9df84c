// The pages read without this script. It adds the filter, opens what a link points at, and notices a stale run.
"use strict";

const filter = document.getElementById("filter");
const [search, verdict, count] = filter.children;
const openedByFilter = new Set();
let items;

function wordsOf(element) {
  const inherited = element.closest("[data-words]")?.dataset.words ?? "";
  return `${element.textContent} ${inherited}`.toLowerCase();
}

function applyFilter() {
  items ??= Array.from(document.querySelectorAll("[data-verdicts]"), element => ({element, words: wordsOf(element)}));
  const wanted = search.value.toLowerCase().split(/\s+/).filter(Boolean);
  const active = wanted.length > 0 || verdict.value !== "";
  let matches = 0;
  for (const {element, words} of items) {
    element.hidden = !(element.dataset.verdicts.includes(verdict.value) && wanted.every(word => words.includes(word)));
    matches += !element.hidden;
  }
  for (const group of openedByFilter) group.open = false;
  openedByFilter.clear();
  for (const group of document.querySelectorAll("[data-group]")) {
    group.hidden = active && !group.querySelector("[data-verdicts]:not([hidden])");
    if (active && group.open === false && !group.hidden) {
      group.open = true;
      openedByFilter.add(group);
    }
  }
  count.value = active ? `${matches} of ${items.length} rows` : "";
}

function revealTarget() {
  const target = document.getElementById(location.hash.slice(1));
  if (!target) return;
  if (target.closest("[hidden]")) {
    search.value = verdict.value = "";
    applyFilter();
  }
  for (let node = target; node; node = node.parentElement) {
    if (node.open === false) node.open = true;
  }
  target.scrollIntoView();
}

// A pipeline that has stopped does not rebuild its dashboard, so the reader's clock has the last word.
for (const warning of document.querySelectorAll("[data-started]")) {
  if (Date.now() - Date.parse(warning.dataset.started) > 1000 * warning.dataset.staleAfterS) warning.hidden = false;
}

filter.hidden = false;
filter.addEventListener("input", applyFilter);
addEventListener("hashchange", revealTarget);
revealTarget();
