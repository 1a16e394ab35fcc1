// Keeps a run's timeline up to date.
//
// The stream of events only says when to look. The turns always come from the journal, from the
// last one that is shown on, so a dropped connection loses none.

import { update } from "./parts.js";
import { fetchView, followEvents } from "./server.js";

const TURNS_IN_A_PAGE = 50;
const MAX_LIVE_CHARACTERS = 20000;
const RETRY_MILLISECONDS = 1500;
const REDRAW_PAUSE_MILLISECONDS = 100;

export const sleep = (milliseconds) => new Promise((done) => setTimeout(done, milliseconds));

export class Timeline {
  constructor(view, signal) {
    this.view = view;
    this.signal = signal;
    this.path = `/runs/${view.dataset.run}`;
    this.turns = view.querySelector("[data-turns]");
    this.isStale = false;
    this.isRedrawing = false;
    this.liveSource = "";
    view.querySelector("#earlier").onclick = () =>
      this.show(Math.max(this.first - TURNS_IN_A_PAGE, 0), this.first - 1);
    view.querySelector("#later").onclick = () => this.show(this.last, this.last + TURNS_IN_A_PAGE);
    this.showButtons();
  }

  get first() {
    return Number(this.turns.firstElementChild.dataset.turn);
  }

  get last() {
    return Number(this.turns.lastElementChild.dataset.turn);
  }

  get showsTheEnd() {
    return this.last >= Number(this.view.dataset.lastTurn);
  }

  showButtons() {
    const earlier = this.view.querySelector("#earlier");
    earlier.hidden = this.first === 0;
    earlier.textContent = `Show what came before turn ${this.first}`;
    this.view.querySelector("#later").hidden = this.showsTheEnd;
  }

  /** Bring the run's heading up to date, and the turns from `first` to `last` or to the end. */
  async show(first, last = "") {
    const fresh = await fetchView(`${this.path}?first=${first}&last=${last}`, this.signal);
    const page = document.documentElement;
    const wasAtTheBottom = scrollY > 0 && scrollY + innerHeight > page.scrollHeight - 40;
    update(this.view, fresh.firstElementChild);
    this.showButtons();
    if (wasAtTheBottom && last === "") scrollTo(0, page.scrollHeight);
  }

  /** Show what has happened since the last look. Looks never overlap, so none shows an older state. */
  async redraw() {
    this.isStale = true;
    if (this.isRedrawing) return;
    this.isRedrawing = true;
    while (this.isStale && !this.signal.aborted) {
      this.isStale = false;
      try {
        await this.show(this.last, this.showsTheEnd ? "" : this.last);
        await sleep(REDRAW_PAUSE_MILLISECONDS);
      } catch (error) {
        if (!error.isOutage && !(error instanceof TypeError)) break;
        this.isStale = true;
        await sleep(RETRY_MILLISECONDS);
      }
    }
    this.isRedrawing = false;
  }

  /** Follow the run until the user leaves it. Throws if the run or the token is gone. */
  async follow() {
    while (!this.signal.aborted) {
      try {
        await this.followUntilRest();
      } catch (error) {
        if (error.status && !error.isOutage) throw error;
      }
      await sleep(RETRY_MILLISECONDS);
    }
  }

  async followUntilRest() {
    const { run, events } = this.view.dataset;
    for await (const event of followEvents(run, events, this.signal)) {
      this.showLive(event);
      if (!event.live) this.redraw();
    }
    this.showLive({});
    // A run that has crashed has a new status, and no event to say so.
    if (this.view.dataset.isActive) await this.redraw();
  }

  /** Add to the words or the output that are coming. A journaled event takes their place. */
  showLive(event) {
    const pane = this.view.querySelector("#live");
    const source = `${event.type} ${event.call}`;
    const startsAnew = source !== this.liveSource || event.offset === 0 || event.type === "progress";
    const text = event.live ? (event.text ?? `Checking: ${event.command}`) : "";
    this.liveSource = source;
    pane.textContent = ((startsAnew ? "" : pane.textContent) + text).slice(-MAX_LIVE_CHARACTERS);
    pane.hidden = !pane.textContent;
    pane.scrollTop = pane.scrollHeight;
  }
}
