// Signs the user in, and shows the view that the address names after its #.

import { guardApprovals } from "./approvals.js";
import { go, send } from "./forms.js";
import { onKey } from "./keys.js";
import { adopt, update } from "./parts.js";
import { ask, fetchView, forgetToken, hasToken, keepToken } from "./server.js";
import { Timeline, sleep } from "./timeline.js";

const POLL_MILLISECONDS = 2000;
const TYPING_PAUSE_MILLISECONDS = 200;

const main = document.querySelector("main");
// This ends the requests of the view that is shown.
let leaving = new AbortController();
let timeline = null;
let identity = null;
let typingTimer;

const currentPath = () => location.hash.slice(1) || "/runs";

function showTemplate(id, message) {
  main.replaceChildren(document.getElementById(id).content.cloneNode(true));
  main.querySelector("[role=alert]").textContent = message;
}

function showIdentity() {
  for (const part of document.querySelectorAll("#top nav, #account")) part.hidden = !identity;
  if (!identity) return;
  const tenant = identity.tenant === "default" ? "" : ` · ${identity.tenant}`;
  document.querySelector("#who").textContent = identity.user + tenant;
  const section = currentPath().split(/[/?]/)[1];
  for (const link of document.querySelectorAll("#top nav a")) {
    link.hidden = Boolean(link.dataset.scope) && !identity.scopes.includes(link.dataset.scope);
    link.ariaCurrent = link.dataset.section.split(" ").includes(section) ? "page" : null;
  }
}

function signOut(reason = "") {
  leaving.abort();
  forgetToken();
  identity = null;
  showIdentity();
  showTemplate("sign-in", reason);
}

/** Take the token out of an address that `fumehood ui` has printed. */
function takeTokenFromAddress() {
  if (!location.hash.startsWith("#token=")) return;
  if (["127.0.0.1", "localhost"].includes(location.hostname)) {
    keepToken(location.hash.slice("#token=".length));
    identity = null;
  }
  history.replaceState(null, "", "#/runs");
}

/** Show the current address's view, and keep it up to date until the user leaves it. */
async function navigate() {
  takeTokenFromAddress();
  if (!hasToken()) return signOut();
  leaving.abort();
  leaving = new AbortController();
  const { signal } = leaving;
  main.ariaBusy = "true";
  try {
    identity ??= await (await ask("v1/me", { signal })).json();
    showIdentity();
    const view = (await fetchView(currentPath(), signal)).firstElementChild;
    showView(view, signal);
    await (timeline ? timeline.follow() : poll(view, signal));
  } catch (error) {
    if (signal.aborted) return;
    main.ariaBusy = null;
    if (error.status === 401) return signOut(error.message);
    showTemplate("problem", error.message);
    if (error.isOutage) sleep(POLL_MILLISECONDS).then(() => signal.aborted || navigate());
  }
}

function showView(view, signal) {
  main.replaceChildren(adopt(view));
  main.ariaBusy = null;
  document.title = `${view.querySelector("h1")?.textContent ?? ""} · fumehood`;
  timeline = view.dataset.run ? new Timeline(view, signal) : null;
  const linked = document.getElementById(view.dataset.linked);
  scrollTo(0, 0);
  (linked ?? view.querySelector("[autofocus]") ?? main).focus({ preventScroll: true });
  linked?.classList.add("linked");
  linked?.scrollIntoView();
}

async function poll(view, signal) {
  while (view.dataset.pollEvery) {
    await sleep(POLL_MILLISECONDS * Number(view.dataset.pollEvery));
    signal.throwIfAborted();
    if (!document.hidden) await refresh();
  }
}

/** Bring the view up to date. An outage is left for the next time. */
async function refresh() {
  const view = main.firstElementChild;
  if (timeline) return timeline.redraw();
  if (!("parts" in view.dataset)) return;
  const path = currentPath();
  try {
    const fresh = await fetchView(path, leaving.signal);
    if (path === currentPath()) update(view, fresh.firstElementChild);
  } catch (error) {
    if (error.status && !error.isOutage) throw error;
  }
}

/** Narrow a list as the user types, and keep the filters in the address. */
function onInput({ target: { form } }) {
  if (!form || !("asYouType" in form.dataset)) return;
  clearTimeout(typingTimer);
  typingTimer = setTimeout(async () => {
    if (!form.isConnected) return;
    history.replaceState(null, "", `#${go(form)}`);
    const complaint = form.querySelector("[role=alert]");
    complaint.textContent = "";
    await refresh().catch((error) => (complaint.textContent = error.message));
  }, TYPING_PAUSE_MILLISECONDS);
}

async function onSubmit(event) {
  const form = event.target;
  if (form.method === "dialog") return;
  event.preventDefault();
  if (form.id === "sign-in-form") {
    keepToken(form.elements.token.value);
    navigate();
  } else if (form.dataset.go) {
    location.hash = go(form);
  } else if (await send(form, event.submitter)) {
    refresh();
  }
}

guardApprovals(main);
addEventListener("hashchange", navigate);
addEventListener("input", onInput);
addEventListener("keydown", onKey);
addEventListener("submit", onSubmit);
document.querySelector("#sign-out").onclick = () => signOut();
document.querySelector("#show-keys").onclick = () => document.querySelector("#keys").showModal();
navigate();
