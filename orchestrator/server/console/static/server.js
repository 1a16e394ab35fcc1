// Asks the server, with the user's token.
//
// The token is in the storage of this origin, and travels in a header. No cookie is ever set, so
// another site or a sandbox's page has no way to act as the user.

const TOKEN = "fumehood-token";
const VIEWS = new URL("console/views/", location.href);

/** The server has refused a request, or could not be reached. The status is then 0. */
export class Refusal extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }

  get isOutage() {
    return [0, 429, 502, 503, 504].includes(this.status);
  }
}

export const hasToken = () => Boolean(localStorage.getItem(TOKEN));
export const keepToken = (token) => localStorage.setItem(TOKEN, token.trim());
export const forgetToken = () => localStorage.removeItem(TOKEN);

/** Return the response to a request. Throws a Refusal, unless the request was aborted. */
export async function ask(address, { method = "GET", body, signal } = {}) {
  const token = encodeURIComponent(localStorage.getItem(TOKEN));
  const headers = { Authorization: `Bearer ${token}` };
  let response;
  try {
    response = await fetch(address, { method, headers, signal, body: JSON.stringify(body) });
  } catch (error) {
    signal?.throwIfAborted();
    document.querySelector("#offline").hidden = false;
    throw new Refusal(0, "The server does not answer. Check that it is running, and try again.");
  }
  document.querySelector("#offline").hidden = true;
  if (response.ok) return response;
  const reply = await response.json().catch(() => ({}));
  const message = reply.error?.message ?? `The server answered with HTTP ${response.status}.`;
  throw new Refusal(response.status, message);
}

/** Return the elements that the server has drawn for a path, such as "/runs?status=failed". */
export async function fetchView(path, signal) {
  // Anybody can make up a link to the console, so its path must lead to a view and to nothing else.
  const address = new URL(`.${path}`, VIEWS);
  const noSuchPage = new Refusal(404, "There is no such page.");
  if (!address.href.startsWith(VIEWS.href)) throw noSuchPage;
  const response = await ask(address, { signal });
  if (!response.headers.get("Content-Type").startsWith("text/html")) throw noSuchPage;
  const template = document.createElement("template");
  template.innerHTML = await response.text();
  return template.content;
}

/** Yield each event of a run from the index `start` on, until the run rests or the stream breaks. */
export async function* followEvents(run, start, signal) {
  const response = await ask(`v1/runs/${run}/events?start=${start}`, { signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (let piece = await reader.read(); !piece.done; piece = await reader.read()) {
    const messages = (unfinished + piece.value).split("\n\n");
    unfinished = messages.pop();
    for (const message of messages) {
      const lines = message.split("\n");
      const data = lines.find((line) => line.startsWith("data: "));
      if (data && !lines[0].startsWith("event: ")) yield JSON.parse(data.slice("data: ".length));
    }
  }
}
