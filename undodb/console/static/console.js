// Niceties only: every page works without them.
"use strict";

const REFRESH_MS = 3000;
const SETTLE_MS = 1000;

const all = (selector) => [...document.querySelectorAll(selector)];
const actingButtons = () => all("form[method=post] button");

// Countdowns. Each counts from the server's first figure, so that a wrong clock here does not matter.

const deadlines = new Map();

function countDown() {
  const two = (number) => String(number).padStart(2, "0");
  for (const timer of all("[data-seconds]")) {
    const { at, seconds, due } = timer.dataset;
    if (!deadlines.has(at)) deadlines.set(at, Date.now() + seconds * 1000);
    const left = Math.ceil((deadlines.get(at) - Date.now()) / 1000);
    const [hours, minutes] = [Math.floor(left / 3600), Math.floor(left / 60) % 60];
    const clock = `${hours ? `${hours}:${two(minutes)}` : minutes}:${two(left % 60)}`;
    timer.textContent = left > 0 ? `Goes out in ${clock}` : due;
  }
}

countDown();
setInterval(countDown, 500);

// Refreshing. Elements are updated in place, which keeps the focus and whatever has been typed. Only one with the
// same identity is reused, so a button never comes to act on something else.

const identity = (node) =>
  [node.nodeName, ...["data-key", "action", "name"].map((name) => node.getAttribute?.(name))].join("\n");
const isVisitorsOwn = (attribute) => ["open", "aria-busy", "aria-disabled"].includes(attribute);

function update(shown, fresh) {
  if (shown.isEqualNode(fresh)) return;
  if (shown.nodeType !== Node.ELEMENT_NODE) {
    shown.nodeValue = fresh.nodeValue;
    return;
  }
  for (const name of new Set([...shown.getAttributeNames(), ...fresh.getAttributeNames()])) {
    if (isVisitorsOwn(name)) continue;
    if (fresh.hasAttribute(name)) shown.setAttribute(name, fresh.getAttribute(name));
    else shown.removeAttribute(name);
  }
  const spare = [...shown.childNodes];
  const children = [...fresh.childNodes].map((child) => {
    const place = spare.findIndex((old) => identity(old) === identity(child));
    if (place < 0) return child;
    const [kept] = spare.splice(place, 1);
    update(kept, child);
    return kept;
  });
  for (const gone of spare) gone.remove();
  // Moving an element takes its focus away, so the text between the elements gives way to them.
  let next = shown.firstChild;
  for (const child of children) {
    while (child.nodeType === Node.ELEMENT_NODE && next?.nodeType === Node.TEXT_NODE) {
      const text = next;
      next = next.nextSibling;
      text.remove();
    }
    if (child === next) next = next.nextSibling;
    else shown.insertBefore(child, next);
  }
}

// A button that has just come under the pointer must not take the click that was meant for another.
function show(page) {
  const top = (button) => Math.round(button.getBoundingClientRect().top);
  const places = new Map(actingButtons().map((button) => [button, top(button)]));
  for (const part of ["main", ".side nav"]) update(document.querySelector(part), page.querySelector(part));
  countDown();
  for (const button of actingButtons().filter((each) => places.get(each) !== top(each))) {
    button.setAttribute("aria-disabled", "true");
    setTimeout(() => button.removeAttribute("aria-disabled"), SETTLE_MS);
  }
}

async function refresh() {
  const started = performance.now();
  let isStale = false;
  if (!document.hidden) {
    try {
      const response = await fetch(location.href, { signal: AbortSignal.timeout(30000) });
      isStale = !response.ok;
      if (response.ok) show(new DOMParser().parseFromString(await response.text(), "text/html"));
    } catch {
      isStale = true;
    }
    document.querySelector(".stale").hidden = !isStale;
  }
  // A page that is dear to make is asked for less often.
  setTimeout(refresh, Math.min(Math.max(REFRESH_MS, 4 * (performance.now() - started)), 30000));
}

if (document.querySelector("main[data-live]")) setTimeout(refresh, REFRESH_MS);

// Forms.

addEventListener("click", (event) => {
  const button = event.target.closest("form[method=post] button");
  if (button && (event.detail > 1 || button.hasAttribute("aria-disabled"))) event.preventDefault();
});
// A large undo takes a while, so its button shows that it was pressed.
addEventListener("submit", ({ target, submitter }) => {
  if (target.method === "post") submitter?.setAttribute("aria-busy", "true");
});
addEventListener("pageshow", () => {
  for (const button of all("[aria-busy]")) button.removeAttribute("aria-busy");
});

// The filters would fill a phone's first screen.
const narrow = matchMedia("(max-width: 50rem)");
const foldFilters = () => all("details.filtering:not(.has-problem)").forEach((part) => (part.open = !narrow.matches));
foldFilters();
narrow.addEventListener("change", foldFilters);
