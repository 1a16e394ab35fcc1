// The console's keys. index.html lists them for the user.

const ACTIONS = {
  j: () => moveFocus(1),
  k: () => moveFocus(-1),
  "/": () => document.querySelector("[data-slash]")?.focus(),
  n: () => (location.hash = "/new"),
  r: () => (location.hash = "/runs"),
  b: () => (location.hash = "/batches"),
  "?": () => document.querySelector("#keys").showModal(),
};

function moveFocus(distance) {
  const stops = [...document.querySelectorAll(".step, a.stop")];
  const current = stops.findIndex((stop) => stop.contains(document.activeElement));
  const next = stops[current < 0 ? 0 : current + distance];
  next?.focus({ preventScroll: true });
  next?.scrollIntoView({ block: "nearest" });
}

export function onKey(event) {
  const hasModifier = event.ctrlKey || event.metaKey;
  if (event.target.matches("input, select, textarea")) {
    if (hasModifier && event.key === "Enter" && event.target.matches("textarea")) {
      event.target.form.querySelector("button").click();
    }
  } else if (!hasModifier && !event.altKey && ACTIONS[event.key] && !event.target.closest("dialog")) {
    event.preventDefault();
    ACTIONS[event.key]();
  }
}
