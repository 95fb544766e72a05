// The Robots section, which watches a named control stream. Its server end is services/page/monitor.py.

import { $, element, setText, sleep } from "../shared/dom.js";
import { explain } from "../shared/errors.js";
import { duration } from "../shared/figures.js";
import { Panel } from "../shared/panel.js";
import { apiKey, getJson } from "../shared/server.js";
import { setting } from "../shared/settings.js";
import { converse, retrying } from "../shared/socket.js";
import { Plot } from "./plot.js";

export const panel = new Panel("vla");

const LIST_MS = 2000;
const GAP_MS = 3000; // A stream that is back within this time, as between episodes, is not said to have ended.

const watched = setting("robot", { shared: false }); // the name, until Stop
let episode; // { number, step, plot, tokens, passes, refusal }
let gap;

const newEpisode = (number) => ({ number, step: 0, plot: new Plot(), tokens: 0, passes: 0, refusal: "" });

function showObservation({ images, instruction, step, dry_steps: dry }) {
  const [list, cameras] = [$("robot-cameras"), Object.entries(images)];
  const figure = () => element("figure", {}, element("img"), element("figcaption"));
  if (list.children.length !== cameras.length) list.replaceChildren(...cameras.map(figure));
  cameras.forEach(([camera, src], index) => {
    const [image, caption] = list.children[index].children;
    Object.assign(image, { src, alt: "The robot's latest picture" });
    setText(caption, camera);
  });
  episode.step = step;
  setText($("robot-instruction"), instruction);
  for (const [id, count] of Object.entries({ episode: episode.number, step, dry })) setText($(`robot-${id}`), `${count}`);
  $("robot-dry").classList.toggle("bad", dry > 0);
  $("robot-view").hidden = false;
  $("robot-help").hidden = true;
}

function showChunk(chunk) {
  episode.plot.add(chunk);
  episode.tokens += chunk.stats.tokens;
  episode.passes += chunk.stats.passes;
  episode.refusal = chunk.error;
  if (chunk.delay !== null) setText($("robot-delay"), duration(1000 * chunk.delay));
  if (chunk.actions.length) panel.measure({ "of work for a chunk": 1000 * chunk.stats.seconds }, episode);
}

function show(name, { live, first, observation, chunks }) {
  const number = (observation ?? chunks.at(-1))?.episode;
  if (first) episode.number = undefined;
  if (number !== undefined && number !== episode.number) episode = newEpisode(number);
  if (observation) showObservation(observation);
  chunks.filter((chunk) => chunk.episode === episode.number).forEach(showChunk);
  episode.plot.draw(episode.step);

  const say = (ended, text) => {
    $("robot-view").classList.toggle("ended", ended);
    if (episode.refusal) panel.fail(`The policy refused an observation: ${episode.refusal}`);
    else panel.say(text);
  };
  clearTimeout(gap);
  if (live) say(false, `Watching ${name}.`);
  else gap = setTimeout(say, observation || episode.number !== undefined ? GAP_MS : 0, true, `Waiting for a stream named ${name}…`);
}

function watch(name) {
  clearTimeout(gap);
  watched.set(name);
  episode = newEpisode();
  $("robot").value = name;
  $("robot-view").hidden = true;
  $("robot-help").hidden = false;
  setText($("robot-delay"), "–");
  panel.measure({});
  showButton();
  const onMessage = (message, socket) => {
    if (message.type !== "update") return;
    show(name, message);
    // It asks for the next once this one is drawn, so a slow or hidden tab skips updates.
    requestAnimationFrame(() => socket.readyState === WebSocket.OPEN && socket.send("next"));
  };
  const onError = (error) => {
    clearTimeout(gap);
    $("robot-view").classList.add("ended");
    panel.fail(`${explain(error)} Trying again.`);
  };
  const path = `robots?stream=${encodeURIComponent(name)}`;
  panel.run((signal) => retrying(() => converse(path, { onMessage, signal }), onError));
}

function stop() {
  clearTimeout(gap);
  watched.set("");
  panel.abort();
  panel.say("Stopped watching. The robot goes on.");
  $("robot-view").classList.add("ended");
  showButton();
}

const isWatching = () => Boolean(watched.get()) && watched.get() === $("robot").value;
const showButton = () => setText($("watch-robot"), isWatching() ? "Stop watching" : "Watch");

// Both of the server's ports have the same host, TLS and keys.
function showCommand(port) {
  const address = `${location.protocol === "https:" ? "grpcs://" : ""}${location.hostname}:${port}`;
  const key = apiKey.get() ? "FORETELL_API_KEY=your-key " : "";
  const command = `${key}foretell rollout --server ${address} --name arm --realtime`;
  if ($("robot-command").textContent === command) return; // The user may have selected it.
  $("robot-command").replaceChildren(...command.split(/( )/).map((part) => (part === " " ? part : element("span", {}, part))));
}

// A restart may change the port.
const loadCommand = () => getJson("robots/port").then(showCommand, () => {});

// The first stream to appear is watched unasked, unless the user has chosen or stopped one.
async function listStreams() {
  for (let listed = ""; ; await sleep(LIST_MS)) {
    if (!panel.model || document.hidden) continue;
    if (!$("robot-help").hidden) loadCommand();
    const names = await getJson("robots/streams").catch(() => []); // The top bar reports the connection.
    if (names.length && watched.get() === null && !$("robot").value) watch(names[0]);
    const others = names.filter((name) => name !== watched.get());
    if (listed === others.join()) continue;
    listed = others.join();
    const onclick = ({ target }) => (watch(target.textContent), $("watch-robot").focus());
    $("robots-live").replaceChildren(...others.map((name) => element("button", { type: "button", onclick }, name)));
  }
}

$("robot").addEventListener("input", showButton);
$("watch").addEventListener("submit", (event) => {
  event.preventDefault();
  if (isWatching()) stop();
  else watch($("robot").value);
});
panel.onModel = (model) => {
  if (model) loadCommand();
  if (model && watched.get()) watch(watched.get());
  else panel.abort();
};
listStreams();
