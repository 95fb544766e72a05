import { panel as captions } from "./captions.js";
import { $, tell } from "./panel.js";
import { panel as picture } from "./picture.js";
import { request } from "./server.js";
import { panel as speech } from "./speech.js";

const CHECK_MS = 2000;

async function check() {
  try {
    const { data } = await (await request("v1/models", { signal: AbortSignal.timeout(5 * CHECK_MS) })).json();
    for (const panel of [captions, picture, speech]) {
      panel.offer(data.find((model) => model.application === panel.application)?.id);
    }
    tell($("connection"), "Connected");
    $("key-form").hidden = true;
  } catch (error) {
    $("key-form").hidden = error.status !== 401;
    const text = error.status === 401 ? "This server needs a valid API key." : `${error.message} Trying again…`;
    tell($("connection"), text, true);
  }
}

$("key-form").addEventListener("submit", (event) => {
  event.preventDefault();
  const key = $("key").value.trim();
  if (/^[\w.~+/=-]+$/.test(key)) sessionStorage.setItem("key", key);
  check();
});

// A file that is dropped beside its section would replace the page, and its captions.
for (const kind of ["dragover", "drop"]) addEventListener(kind, (event) => event.preventDefault());

for (;;) {
  await check();
  await new Promise((resolve) => setTimeout(resolve, CHECK_MS));
}
