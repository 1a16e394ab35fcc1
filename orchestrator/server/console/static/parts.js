// Brings a view up to date without disturbing what the user has opened, selected or typed.
//
// The children of an element with data-parts have ids, and each is replaced only if the server now
// draws it otherwise. The children of one with data-turns are merged by their numbers. One with
// data-stays is never replaced.

import { fetchView } from "./server.js";

// This has the HTML that each part had when it came from the server.
const drawnAs = new WeakMap();

// An element with data-load gets the content of that view once it is about to be seen.
const loader = new IntersectionObserver(
  (entries) => entries.filter((entry) => entry.isIntersecting).forEach(({ target }) => load(target)),
  { rootMargin: "400px" },
);

async function load(element) {
  loader.unobserve(element);
  try {
    element.replaceChildren(await fetchView(element.dataset.load));
  } catch (error) {
    element.textContent = `${error.message} Reload the page to try again.`;
  }
}

/** Take note of a part that has just come from the server, and return it. */
export function adopt(part) {
  for (const each of [part, ...part.querySelectorAll("[data-parts] > *, [data-turns] > *")]) {
    drawnAs.set(each, each.outerHTML);
  }
  for (const each of [part, ...part.querySelectorAll("[data-load]")]) {
    if (each.dataset.load) loader.observe(each);
  }
  return part;
}

/** Make a part show what a fresh drawing of it does, and return the element that now stands for it. */
export function update(part, fresh) {
  if ("stays" in part.dataset) return part;
  if ("turns" in part.dataset) {
    mergeTurns(part, fresh);
  } else if ("parts" in part.dataset) {
    Object.assign(part.dataset, fresh.dataset);
    updateChildren(part, fresh);
  } else if (drawnAs.get(part) !== fresh.outerHTML) {
    replaceKeepingFocus(part, fresh);
    return fresh;
  }
  return part;
}

function replaceKeepingFocus(part, fresh) {
  const focusable = (element) => [element, ...element.querySelectorAll("a, button, summary")];
  const focused = focusable(part).indexOf(document.activeElement);
  part.replaceWith(adopt(fresh));
  focusable(fresh)[focused]?.focus({ preventScroll: true });
}

function updateChildren(parent, freshParent) {
  const earlier = new Map([...parent.children].map((child) => [child.id, child]));
  const wanted = [...freshParent.children].map((fresh) =>
    earlier.has(fresh.id) ? update(earlier.get(fresh.id), fresh) : adopt(fresh),
  );
  for (const child of [...parent.children]) {
    if (!wanted.includes(child)) child.remove();
  }
  wanted.forEach((child, index) => {
    if (parent.children[index] !== child) parent.insertBefore(child, parent.children[index] ?? null);
  });
}

function mergeTurns(timeline, freshTimeline) {
  for (const fresh of [...freshTimeline.children]) {
    const number = Number(fresh.dataset.turn);
    const notEarlier = [...timeline.children].find((turn) => Number(turn.dataset.turn) >= number);
    if (notEarlier?.id === fresh.id) update(notEarlier, fresh);
    else timeline.insertBefore(adopt(fresh), notEarlier ?? null);
  }
}
