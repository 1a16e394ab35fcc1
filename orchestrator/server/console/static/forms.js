// Carries out the console's forms. What a form does is in its attributes:
//
//   data-go="/runs"            Go to that view, with the form's fields as its query.
//   data-api="POST v1/runs"    Send the fields as JSON. A dot in a name nests the field.
//   data-confirm="Really?"     Ask first.
//   data-then="open-run"       Do one of the AFTERWARDS with the reply.

import { ask } from "./server.js";

const AFTERWARDS = {
  async "open-run"(response) {
    location.hash = `/runs/${(await response.json()).id}`;
  },
  async "save-patch"(response, form) {
    const link = document.createElement("a");
    link.href = URL.createObjectURL(await response.blob());
    link.download = form.dataset.fileName;
    link.click();
    setTimeout(() => URL.revokeObjectURL(link.href), 60000);
  },
  async "show-link"(response, form) {
    const link = form.querySelector("a");
    link.href = `${location.protocol}//${(await response.json()).host}/`;
    link.hidden = false;
    link.focus();
  },
  async "show-token"(response, form) {
    form.querySelector("output").value = (await response.json()).token;
    form.querySelector(".secret").hidden = false;
  },
};

const KINDS = { number: Number, words: (text) => text.split(/[\s,]+/).filter(Boolean), json: JSON.parse };

/** Return a form's filled-in fields as nested objects. A field's data-kind names its conversion. */
function fieldsOf(form, submitter) {
  const body = {};
  for (const field of form.elements) {
    const isOtherButton = field.type === "submit" && field !== submitter;
    if (!field.name || !field.value.trim() || isOtherButton) continue;
    const names = field.name.split(".");
    const last = names.pop();
    const holder = names.reduce((outer, name) => (outer[name] ??= {}), body);
    holder[last] = (KINDS[field.dataset.kind] ?? String)(field.value);
  }
  return body;
}

function isConfirmed(question, answer) {
  const dialog = document.querySelector("#confirm");
  dialog.querySelector("#question").textContent = question;
  dialog.querySelector(".danger").textContent = answer;
  dialog.returnValue = "";
  dialog.showModal();
  return new Promise((done) => (dialog.onclose = () => done(dialog.returnValue === "yes")));
}

export function go(form) {
  const query = new URLSearchParams([...new FormData(form)].filter(([, value]) => value));
  return `${form.dataset.go}?${query}`;
}

/** Send a form to the API, and return whether that worked. If not, the form keeps its text. */
export async function send(form, submitter) {
  const [method, path] = form.dataset.api.split(" ");
  const { confirm, then } = form.dataset;
  if (form.ariaBusy || (confirm && !(await isConfirmed(confirm, submitter.textContent)))) return false;
  const fields = fieldsOf(form, submitter);
  const isInQuery = method === "GET" || "inQuery" in form.dataset;
  const address = isInQuery ? `${path}?${new URLSearchParams(fields)}` : path;
  const complaint = form.querySelector("[role=alert]");
  complaint.textContent = "";
  form.ariaBusy = "true";
  try {
    const response = await ask(address, { method, body: isInQuery ? undefined : fields });
    if (!isInQuery) form.reset();
    await AFTERWARDS[then]?.(response, form);
    return true;
  } catch (error) {
    complaint.textContent = error.message;
    return false;
  } finally {
    form.ariaBusy = null;
  }
}
