// The Pictures section: a conversation about one picture, or questions about the camera's present frame.

import { $, setText, sleep } from "../shared/dom.js";
import { explain } from "../shared/errors.js";
import { Panel } from "../shared/panel.js";
import { events } from "../shared/server.js";
import { retrying } from "../shared/socket.js";
import { Camera } from "./camera.js";
import { Turn, messages } from "./conversation.js";
import { readPicture } from "./picture.js";
import * as store from "./store.js";

export const panel = new Panel("vlm");

const STANDING_MS = 1000; // the least time from one standing question to the next
const STORED_TURNS = 100;
const ENDINGS = { length: "Cut off at the limit on length.", repetition: "Cut off, since it was repeating itself." };

let picture = null; // { name, url, visible }
let camera = null; // While it is on, it takes the picture's place.
let loading = null; // the reading of the latest file, or at first of the stored conversation
let turns = [];
let asking = null; // the turn that is being answered

function render() {
  const shown = !camera && picture?.visible;
  if (shown && $("preview").src !== picture.url) Object.assign($("preview"), { src: picture.url, alt: picture.name });
  if (!picture) $("preview").removeAttribute("src");
  $("preview").hidden = !shown;
  $("video").hidden = $("standing-choice").hidden = !camera;
  $("stage-note").hidden = Boolean(shown || camera);
  const unseen = picture && `This browser cannot show ${picture.name}, but you can ask about it.`;
  setText($("stage-note"), unseen ?? "Drop or paste a picture here.");
  setText($("camera"), camera ? "Stop camera" : "Start camera");
  if (!asking && document.activeElement === $("stop-answer")) $("question").focus();
  $("stop-answer").hidden = !asking;
  panel.section.classList.toggle("has-content", Boolean(picture) || turns.length > 0);
  $("delete-picture").disabled = !picture && !camera && !turns.length;
  $("restart").hidden = !turns.length;
  $("question").placeholder = turns.length && !camera ? "Ask a follow-up question" : "Describe this image.";
}

// The picture, or else the camera's frame that was last asked about.
function lastPicture() {
  const url = turns.findLast((turn) => turn.url)?.url;
  return url && url !== picture?.url ? { name: "The camera's frame", url, visible: true } : picture;
}

// Stores what is on the page, and resolves to whether that worked.
async function save() {
  const last = lastPicture();
  const conversation = last && { picture: last, turns: turns.flatMap((turn) => turn.record(last) ?? []).slice(-STORED_TURNS) };
  const saved = await store.save(conversation).then(() => true, () => false);
  const problem = last
    ? "The browser cannot store this conversation, so a reload will end it."
    : "The browser did not delete the stored conversation. Clear this site's data in its settings.";
  setText($("picture-storage-error"), saved ? "" : problem);
  return saved;
}

function restore() {
  const mine = (loading = panel.attempt(async () => {
    const stored = await store.load();
    if (!stored || loading !== mine || camera) return;
    picture = stored.picture;
    turns = stored.turns.map((record) => Turn.restore(record, picture));
    render();
    $("conversation").scrollTop = $("conversation").scrollHeight;
  }));
}

// Resolves as `save` does.
function startOver() {
  panel.abort();
  turns = [];
  for (const id of ["conversation", "last-answer"]) $(id).replaceChildren();
  panel.say("");
  render();
  return save();
}

async function deleteAll() {
  closeCamera();
  picture = loading = null;
  $("question").focus();
  if (await startOver()) panel.say("Deleted.");
}

// The frame that was last asked about stays, for follow-up questions.
function closeCamera() {
  panel.abort();
  camera?.close();
  camera = null;
  picture = lastPicture();
  panel.say("");
  render();
}

async function openCamera() {
  const onEnded = () => (closeCamera(), panel.fail("The camera has stopped."));
  const opened = (camera = new Camera($("video"), onEnded));
  panel.abort();
  panel.say("Opening the camera…");
  render();
  try {
    await opened.ready;
  } catch (error) {
    if (camera !== opened) return;
    closeCamera();
    return panel.fail(error);
  }
  // The answers about the picture go. A question that is waiting for this frame stays.
  picture = null;
  for (const turn of turns) if (turn !== asking) turn.element.remove();
  turns = turns.filter((turn) => turn === asking);
  if (!asking) panel.say("");
  render();
  save();
}

// The picture and its conversation stay until the file has proved to be a picture.
function choose(file) {
  const mine = (loading = panel.attempt(async () => {
    const chosen = await readPicture(file);
    if (loading !== mine) return;
    closeCamera();
    picture = chosen;
    startOver();
    panel.say(`Opened ${file.name}.`);
  }));
}

function responseFormat() {
  const schema = $("schema").value.trim();
  if (!schema) return undefined;
  try {
    JSON.parse(schema);
  } catch (error) {
    $("schema-choice").open = true;
    throw new Error(`The schema is not valid JSON (${error.message}).`);
  }
  return { type: "json_schema", json_schema: { schema } };
}

// A standing question's earlier answer stays until the new one is whole, so that it can be read.
async function answer(turn, format, signal) {
  const url = camera ? await camera.frame() : picture.url;
  const body = { messages: messages(camera ? [] : turns, url, turn.question), response_format: format, stream: true };
  const [began, delays, replacing] = [performance.now(), {}, Boolean(turn.answer)];
  let text = "";
  for await (const { choices: [choice], stats } of events("v1/chat/completions", body, signal)) {
    text += choice.delta.content ?? "";
    delays["to the first word"] ??= performance.now() - began;
    if (stats) delays["in all"] = performance.now() - began;
    if (stats || !replacing) turn.show({ url, text, delays, stats, note: ENDINGS[choice.stop_reason ?? choice.finish_reason] });
  }
  setText($("last-answer"), text);
  // A standing question may never end, but a frame each second would be too much to write.
  if (!replacing && camera && $("standing").checked) save();
}

async function keepAsking(turn, format, signal) {
  const onError = (error) => panel.fail(`${explain(error)} Trying again.`);
  while (camera && $("standing").checked) {
    signal.throwIfAborted();
    const pause = sleep(STANDING_MS);
    await retrying(() => answer(turn, format, signal), onError);
    panel.say("Watching…");
    await pause;
    await new Promise(requestAnimationFrame); // A hidden tab asks nothing.
  }
  signal.throwIfAborted();
}

async function ask(signal) {
  if (!camera && !picture) throw new Error("Choose a picture or start the camera first.");
  const typed = $("question").value.trim();
  if (!typed && turns.length && !camera) throw new Error("Type a follow-up question first.");
  const format = responseFormat();
  const turn = (asking = new Turn(typed || $("question").placeholder, { json: Boolean(format) }));
  turns.push(turn);
  $("question").value = "";
  panel.say("Looking…");
  render();
  try {
    if (!camera || !$("standing").checked) await answer(turn, format, signal);
    await keepAsking(turn, format, signal);
    panel.say("Answered.");
  } finally {
    if (!turn.url) {
      // No answer came, so the question goes back to where it can be asked again.
      turn.element.remove();
      turns = turns.filter((other) => other !== turn);
      if (asking === turn) $("question").value ||= typed;
    }
    if (asking === turn) asking = null;
    render();
    if (turns.includes(turn)) save();
  }
}

$("ask").addEventListener("submit", async (event) => {
  event.preventDefault();
  await loading;
  if (!asking || $("question").value.trim()) panel.run(ask); // A second Enter leaves the answer alone.
});
$("standing").addEventListener("change", () => {
  if (!$("standing").checked || asking) return;
  $("question").value ||= turns.at(-1)?.question ?? "";
  if ($("question").value) $("ask").requestSubmit();
});
$("stop-answer").addEventListener("click", () => (panel.abort(), panel.say("Stopped.")));
$("restart").addEventListener("click", () => (startOver(), $("question").focus()));
$("delete-picture").addEventListener("click", deleteAll);
$("camera").addEventListener("click", () => (camera ? closeCamera() : openCamera()));
panel.onFile($("picture"), choose);
panel.onModel = (model) => !model && camera && closeCamera(); // Its button is about to be out of reach.
addEventListener("paste", (event) => {
  const { files, types } = event.clipboardData;
  // Text that is copied from a document may come with a picture of itself.
  const typing = types.includes("text/plain") && event.target.closest?.("input, textarea, [contenteditable]");
  if (!panel.model || typing || !files.length) return;
  event.preventDefault();
  choose(files[0]);
  $("question").focus();
});

restore();
