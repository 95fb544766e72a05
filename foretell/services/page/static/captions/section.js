// The Captions section: its buttons and its status.
//
// Sound goes into a Recording, from the microphone or a file, whether or not the server can be reached.
// A Captioner works through it, and a Transcript shows the lines.

import { $, setText } from "../shared/dom.js";
import { explain } from "../shared/errors.js";
import { Panel } from "../shared/panel.js";
import { retrying } from "../shared/socket.js";
import { Captioner } from "./captioner.js";
import { decode } from "./decode.js";
import { showEarlier } from "./earlier.js";
import * as library from "./library.js";
import { Microphone, RATE, reopened } from "./microphone.js";
import { loadLanguages, setNameInUse, showLink, streamOptions } from "./options.js";
import { save } from "./save.js";
import { Transcript, clock } from "./transcript.js";

export const panel = new Panel("asr");

const LONGEST_PAUSE_MS = 3_600_000; // After a longer one, the microphone starts new captions.
const DELAYS = { partial: "behind the speaker", final: "to finish a line" };
const UNSTORED = {
  sound: "The browser's storage is full, so not every line can be heard. The text is kept.",
  text: "The browser cannot store these captions. Save them before you leave or reload this page.",
};

const transcript = new Transcript(panel);

let recording, captioner;
let replacedId = null; // the recording that was on the page before this one
let input = null; // { kind, controller } while the microphone is on or a file is being read
let run = null; // { began, from, lastFrame, delays, stats, warnings } of the present captioning, for its figures

function render() {
  const working = input !== null || (captioner.running && recording.state.file !== null);
  const hasWords = recording.lines.length > 0 || recording.partial !== null;
  panel.section.classList.toggle("has-content", recording.end > 0);
  setText($("listen-label"), working ? "Stop" : "Start microphone");
  $("listen").classList.toggle("busy", working);
  $("listen").disabled = !working && !panel.model;
  $("recording").disabled = input !== null || !panel.model;
  $("clear").disabled = input !== null || !recording.end;
  $("earlier-list").inert = input !== null;
  $("undo").hidden = input !== null || replacedId === null;
  $("resume").hidden = captioner.running || !recording.pendingTake;
  $("progress").hidden = !working || input?.kind === "microphone";
  if (input === null && recording.end) $("progress").value = recording.state.captioned / recording.end;
  for (const button of $("save").querySelectorAll("button")) button.disabled = !hasWords;
  setText($("storage-error"), UNSTORED[recording.unstored] ?? "");
}

function show(next) {
  captioner?.stop();
  replacedId = recording?.end ? recording.state.id : null;
  recording = next;
  recording.onStorage = render;
  captioner = new Captioner(recording, { settings: streamOptions, onEvent, onBreak, onEnd });
  panel.section.classList.toggle("has-content", recording.end > 0);
  transcript.show(recording);
  panel.say("");
  panel.measure({});
  for (const id of ["save-status", "save-error"]) setText($(id), "");
  if (recording.pendingTake) caption();
  render();
  listEarlier();
}

function listEarlier() {
  const onOpen = (id) => reopen(id).then(() => $("earlier").firstElementChild.focus());
  const onDelete = (id) =>
    panel.attempt(async () => {
      await library.remove(id);
      if (id === replacedId) replacedId = null;
      panel.say("Deleted.");
      render();
      await listEarlier();
      ($("earlier").hidden ? $("listen") : $("earlier").firstElementChild).focus();
    });
  return showEarlier({ onOpen, onDelete });
}

const reopen = (id) => panel.attempt(async () => show(await library.open(id)));

function caption(warnings = []) {
  run = { began: performance.now(), from: recording.state.captioned, delays: {}, warnings };
  captioner.start();
  render();
}

function onEvent(event, lines) {
  const { file } = recording.state;
  if (event.type === "ready") {
    if (event.name_in_use) setNameInUse(true);
    panel.say(file !== null ? `Captioning ${file}…` : recording.openTake ? "Listening…" : "Captioning the last words…");
  } else if (event.type === "partial" || event.type === "final") {
    const { tokens = 0, passes = 0 } = run.stats ?? {};
    if (event.stats) run.stats = { tokens: tokens + event.stats.tokens, passes: passes + event.stats.passes };
    if (file !== null) measureFile();
    else {
      // The time since the last frame, and the sound between the result's end and that frame.
      const delay = performance.now() - run.lastFrame + 1000 * (recording.end / RATE - event.end);
      if (recording.openTake && run.lastFrame) run.delays[event.type] = delay;
      const known = Object.keys(DELAYS).filter((type) => type in run.delays);
      panel.measure(Object.fromEntries(known.map((type) => [DELAYS[type], run.delays[type]])), run.stats);
    }
  }
  transcript.update(lines);
  render();
}

function measureFile() {
  const audio = clock((recording.state.captioned - run.from) / RATE);
  panel.measure({ [`for ${audio} of audio`]: performance.now() - run.began }, run.stats);
}

function onBreak(error) {
  const kept = input ? "Still recording: the captions will catch up." : "The rest will be captioned when it is back.";
  panel.fail(`${explain(error)} Trying again. ${kept}`);
}

function onEnd(error) {
  const { file } = recording.state;
  const outcome = file === null ? "Stopped." : `${recording.lines.length ? "Finished" : "There is no speech in"} ${file}.`;
  if (file !== null) measureFile();
  if (error) panel.fail(`${explain(error)} The sound is kept.`);
  else if (run.warnings.length) panel.fail(`${outcome} ${explain(new Error(run.warnings.join("; ")))}`);
  else panel.say(outcome);
  render();
}

// Runs `work` with a signal that Stop aborts.
async function take(kind, status, work) {
  input = { kind, controller: new AbortController() };
  setNameInUse(false);
  panel.say(status);
  render();
  await panel.attempt(() => work(input.controller.signal));
  input = null;
  render();
}

// `microphone` is given if it is open already.
const listen = (microphone) =>
  take("microphone", "Opening the microphone…", async (signal) => {
    let started = false;
    const onFrame = (frame) => {
      recording.addFrame(frame);
      if (!started) caption();
      started = true;
      run.lastFrame = performance.now();
      captioner.wake();
      $("level").style.setProperty("--level", Math.sqrt(frame.peak).toFixed(1));
    };
    // A file's times start at zero, so the microphone cannot go on from one.
    if (recording.end && recording.ageOf(recording.end) > LONGEST_PAUSE_MS) show(await library.create());
    try {
      await (microphone ?? new Microphone(recording.state.id)).record(onFrame, signal);
      panel.say(captioner.running ? "Captioning the last words…" : "Stopped.");
    } catch (error) {
      if (started) run.warnings.push(error.message); // so that it is still shown after the last words
      throw error;
    } finally {
      recording.openTake = null;
      captioner.wake();
    }
  });

// The captions on the page stay until the file has proved to be audio.
const read = (file) =>
  take("file", `Reading ${file.name}…`, async (signal) => {
    const onProgress = (share) => (share < 1 ? ($("progress").value = share) : $("progress").removeAttribute("value"));
    onProgress(0);
    const onError = (error) => panel.fail(`${explain(error)} Trying again.`);
    const { sound, warnings } = await retrying(() => decode(file, onProgress, signal), onError);
    show(await library.create());
    recording.addFile(file.name, sound);
    caption(warnings);
  });

function stop() {
  input?.controller.abort();
  if (recording.state.file !== null) captioner.stop();
  if (input?.kind !== "microphone") panel.say("Stopped.");
  render();
}

$("listen").addEventListener("click", () => ($("listen").matches(".busy") ? stop() : listen()));
$("resume").addEventListener("click", () => {
  caption();
  $("listen").focus();
});
$("clear").addEventListener("click", async () => {
  show(await library.create());
  panel.say("Cleared. The captions are under Earlier captions.");
  $("undo").focus();
});
$("undo").addEventListener("click", () => reopen(replacedId).then(() => $("listen").focus()));
$("save").addEventListener("click", async ({ target }) => {
  if (!target.matches("button")) return;
  const report = (status, error = "") => (setText($("save-status"), status), setText($("save-error"), error));
  report("Saving…");
  await save(recording, target.value).then(report, (error) => report("", explain(error, panel.section)));
});
const applyOptions = () => (captioner.running || recording.openTake) && caption(run.warnings);
for (const id of ["language", "name"]) $(id).addEventListener("change", applyOptions);
panel.onFile($("recording"), read);
panel.onModel = (model) => {
  render();
  if (model) panel.attempt(async () => (await Promise.all([loadLanguages(), showLink()]))[0] && applyOptions());
};
addEventListener("focus", listEarlier); // Another tab may have changed them.
addEventListener("beforeunload", (event) => library.hasUnstoredText() && event.preventDefault());

show(await library.restore());
if (reopened?.id === recording.state.id) listen(reopened);
else reopened?.close(); // This tab is a copy of the one that is recording.
