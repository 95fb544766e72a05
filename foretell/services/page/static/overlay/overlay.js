// Follows the stream that the URL names. It sends nothing.

import { $, setText, sleep } from "../shared/dom.js";
import { LostError } from "../shared/errors.js";
import { converse } from "../shared/socket.js";

const RETRY_MS = 1000;
const KEPT = 40; // finals

const query = new URLSearchParams(location.search);
const number = (name) => (Number(query.get(name)) > 0 ? Number(query.get(name)) : null);

let finals = [];
let timer;

function show({ settled = "", tentative = "" } = {}) {
  setText($("settled"), [...finals, settled].join(" ").trimStart());
  setText($("tentative"), tentative);
}

function clear() {
  finals = [];
  show();
}

function onMessage(event) {
  if (event.type === "heartbeat") return;
  setText($("problem"), "");
  document.body.dataset.state = event.type;
  if (event.type === "ready") return;
  if (event.text) finals = [...finals.slice(-KEPT), event.text];
  show(event);
  clearTimeout(timer);
  timer = setTimeout(clear, 1000 * (number("clear") ?? 5));
}

// A lost connection is not announced, since the audience would see it and it mends itself.
function problemOf(error) {
  if (error instanceof LostError || ["unavailable", "rate_limit_exceeded"].includes(error.code)) return "";
  if (error.code !== "invalid_api_key") return `These captions cannot be shown: ${error.message}.`;
  const fault = query.has("pass") ? "The pass in this link is not valid." : "This link has no pass.";
  return `${fault} Ask for a new link from the page that sends the captions.`;
}

if (number("lines")) document.body.style.setProperty("--lines", Math.ceil(number("lines")));
if (number("size")) document.body.style.setProperty("--scale", number("size") / 100);
for (;;) {
  await converse(`overlay?${query}`, { onMessage, probe: `overlay/check?${query}` }).catch((error) => {
    document.body.dataset.state = "error";
    setText($("problem"), problemOf(error));
  });
  await sleep(RETRY_MS);
}
