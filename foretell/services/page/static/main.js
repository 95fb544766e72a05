// The frame: the connection, the API key, and the order of the sections.

import { panel as captions } from "./captions/section.js";
import { panel as pictures } from "./pictures/section.js";
import { panel as robots } from "./robots/section.js";
import { $, element, setText, sleep } from "./shared/dom.js";
import { LostError, explain } from "./shared/errors.js";
import { apiKey, getJson } from "./shared/server.js";
import { panel as voice } from "./voice/section.js";

const PANELS = [captions, pictures, voice, robots];
const CHECK_MS = 2000;
const WRONG_KEY = "The server does not accept that key. Check it and try again.";

let arranged; // The applications that the sections were last put in order for.

function showConnection(state, text) {
  $("connection").dataset.state = state;
  setText($("connection"), text);
}

function arrange(models) {
  const running = models.map((model) => model.application);
  for (const panel of PANELS) panel.offer(models.find((model) => model.application === panel.application), running);
  if (arranged === running.join()) return;
  arranged = running.join();
  const ordered = PANELS.toSorted((a, b) => Boolean(b.model) - Boolean(a.model));
  // Moving a section would take the focus from it, so only those out of place move.
  ordered.forEach(({ section }, index) => {
    const occupant = $("sections").children[index];
    if (occupant !== section) occupant.before(section);
  });
  const link = ({ application, title, model }) =>
    element("a", { href: `#${application}`, className: model ? "" : "off" }, title);
  document.querySelector("nav").replaceChildren(...ordered.map(link));
}

async function check() {
  const key = apiKey.get();
  try {
    arrange((await getJson("v1/models")).data);
    showConnection("good", "Connected");
    $("key-form").hidden = true;
    setText($("key-error"), "");
  } catch (error) {
    if (key !== apiKey.get()) return; // This answers an earlier key.
    if (error.code !== "invalid_api_key") {
      return showConnection("bad", error instanceof LostError ? "No connection. Trying again…" : explain(error));
    }
    showConnection("bad", "Needs a key");
    $("key-form").hidden = false;
    if (key) setText($("key-error"), WRONG_KEY);
  }
}

$("key-form").addEventListener("submit", (event) => {
  event.preventDefault();
  const key = $("key").value.trim();
  const possible = /^[\w.~+/=-]+$/.test(key); // No key has other characters, and a header could not hold some.
  setText($("key-error"), possible ? "" : WRONG_KEY);
  apiKey.set(possible ? key : "");
  check();
});

// A file that is dropped beside its section would replace the page.
for (const kind of ["dragover", "drop"]) {
  addEventListener(kind, (event) => event.dataTransfer.types.includes("Files") && event.preventDefault());
}

for (;;) {
  await check();
  await sleep(CHECK_MS);
}
