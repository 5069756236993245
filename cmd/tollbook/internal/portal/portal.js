// Improvements to pages that work without them.
"use strict";

// A form that has been sent says so until the next page comes. Sending it again would do no harm.
addEventListener("submit", event => {
  if (event.target.method === "post" && event.submitter?.formMethod !== "dialog") event.submitter?.setAttribute("aria-busy", "true");
});
addEventListener("pageshow", () => document.querySelectorAll("[aria-busy]").forEach(button => button.removeAttribute("aria-busy")));

// Text that is marked data-copy gets a button that copies it.
for (const text of navigator.clipboard ? document.querySelectorAll("[data-copy]") : []) {
  const button = Object.assign(document.createElement("button"), { type: "button", className: "copy", textContent: "Copy", ariaLive: "polite" });
  button.onclick = () => navigator.clipboard.writeText(text.textContent).then(
    () => { button.textContent = "Copied"; },
    () => getSelection().selectAllChildren(text));
  text.after(button);
}

// A panel that floats over the page closes on Escape, and on a click elsewhere.
const openPanels = () => document.querySelectorAll("details.more[open]");
addEventListener("keydown", event => {
  if (event.key !== "Escape") return;
  for (const panel of openPanels()) {
    panel.open = false;
    panel.querySelector("summary").focus();
  }
});
addEventListener("click", event => openPanels().forEach(panel => { panel.open = panel.contains(event.target); }));
