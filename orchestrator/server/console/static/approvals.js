// Keeps a click that was meant for one call from approving another.
//
// When a call is answered, the next takes its place on the page. So a button that approves is off
// for a moment whenever it appears or moves.

const PAUSE_MILLISECONDS = 1000;

// This has each button's place on the page, and the timer that turns it on again.
const known = new WeakMap();

function pauseMovedButtons() {
  for (const button of document.querySelectorAll(".approval .primary")) {
    const place = Math.round(button.getBoundingClientRect().top + scrollY);
    const earlier = known.get(button);
    if (earlier && Math.abs(earlier.place - place) <= 1) continue;
    clearTimeout(earlier?.timer);
    button.disabled = true;
    const timer = setTimeout(() => (button.disabled = false), PAUSE_MILLISECONDS);
    known.set(button, { place, timer });
  }
}

export function guardApprovals(main) {
  new MutationObserver(pauseMovedButtons).observe(main, { childList: true, subtree: true });
}
