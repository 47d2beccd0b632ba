// Niceties only: every page works without them.
"use strict";

// Counts from the server's figure, so that a wrong clock here does not matter.
for (const timer of document.querySelectorAll("[data-seconds]")) {
  const due = Date.now() + Number(timer.dataset.seconds) * 1000;
  const two = (number) => String(number).padStart(2, "0");
  const tick = () => {
    const left = Math.ceil((due - Date.now()) / 1000);
    if (left <= 0) {
      timer.textContent = timer.dataset.due;
      return;
    }
    const [hours, minutes] = [Math.floor(left / 3600), Math.floor(left / 60) % 60];
    timer.textContent = `Goes out in ${hours ? `${hours}:${two(minutes)}` : minutes}:${two(left % 60)}`;
    setTimeout(tick, (due - Date.now()) % 1000 || 1000);
  };
  tick();
}

// A large undo takes a while, so its button shows that it was pressed.
addEventListener("submit", ({ target, submitter }) => {
  if (target.method === "post") submitter?.setAttribute("aria-busy", "true");
});
addEventListener("pageshow", () => {
  for (const button of document.querySelectorAll("[aria-busy]")) button.removeAttribute("aria-busy");
});
