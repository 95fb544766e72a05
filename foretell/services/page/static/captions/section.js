import { closeDevice, openDevice } from "../shared/devices.js";
import { $ } from "../shared/dom.js";
import { Panel } from "../shared/panel.js";
import { connect, request } from "../shared/server.js";

const LOST = "The connection to the server is lost.";

export const panel = new Panel("asr");

const PIECE_BYTES = 1 << 16;
const KEPT_TIMES = 1200; // frames whose time of sending is remembered

let signal;
let cues = [];
let heard = 0; // seconds: the microphone's next recording carries on from here
let stop = null; // ends the audio that is being sent

function showPartial({ settled = "", tentative = "" } = {}) {
  $("settled").textContent = settled;
  $("tentative").textContent = tentative;
}

function addLine(text) {
  if (text) $("finals").append(Object.assign(document.createElement("p"), { textContent: text, dir: "auto" }));
}

function setBusy(busy) {
  $("listen").textContent = busy ? "Stop" : "Start microphone";
  for (const id of ["recording", "language", "name", "line-width", "line-count"]) $(id).disabled = busy;
  $("clear").disabled = busy || !$("finals").hasChildNodes();
}

// Resolves when the stream is done. `feed` is called once it is open; `sentAt` gives when some audio left.
function caption(config, feed, sentAt = () => undefined) {
  const socket = connect("captions");
  const [box, delays] = [$("captions"), {}];
  let stats;
  let settled = cues.length; // the server may still replace the cues after these
  return new Promise((resolve, reject) => {
    signal.onabort = () => reject(new Error("Stopped before the end."));
    const names = { language: $("language").value, name: $("name").value.trim() };
    const size = { max_line_width: $("line-width").value || null, max_line_count: $("line-count").value || null };
    socket.onopen = () => socket.send(JSON.stringify({ ...config, ...names, ...size }));
    socket.onclose = () => reject(new Error(`${LOST} The captions so far are kept.`));
    socket.onmessage = ({ data }) => {
      const event = JSON.parse(data);
      const following = box.scrollHeight - box.scrollTop - box.clientHeight < 40;
      if (event.cues) {
        cues = [...cues.slice(0, settled), ...event.cues, ...(event.pending ?? [])];
        settled += event.cues.length;
        $("download").disabled = !cues.length;
      }
      if (event.type === "ready") feed(socket).catch(reject);
      else if (event.type === "error") reject(new Error(event.message));
      else if (event.type === "done") resolve(event);
      else if (event.type === "partial") showPartial(event);
      else if (event.type === "final") {
        showPartial();
        addLine(event.text);
        [heard, stats] = [event.end, event.stats];
      }
      const sent = event.end && sentAt(event.end);
      if (sent) delays[event.type === "final" ? "Latency of finals" : "Latency"] = performance.now() - sent;
      panel.measure(delays, stats);
      if (following) box.scrollTop = box.scrollHeight;
    };
  }).finally(() => {
    signal.onabort = socket.onmessage = null;
    addLine($("settled").textContent + $("tentative").textContent);
    showPartial();
    socket.close();
  });
}

async function listen() {
  const audio = { channelCount: 1, echoCancellation: false, noiseSuppression: false };
  const context = new AudioContext();
  let device;
  try {
    device = await openDevice("microphone", { audio });
    await context.audioWorklet.addModule("page/captions/worklet.js");
    const node = new AudioWorkletNode(context, "microphone", { channelCount: 1, channelCountMode: "explicit" });
    const sent = [];
    let position = heard;
    const config = { encoding: "s16le", sample_rate: context.sampleRate, start: heard };
    const feed = async (socket) => {
      node.port.onmessage = ({ data }) => {
        socket.send(data ?? "end");
        if (!data) return node.port.close();
        position += data.length / context.sampleRate;
        if (sent.push([position, performance.now()]) > KEPT_TIMES) sent.shift();
      };
      context.createMediaStreamSource(device).connect(node).connect(context.destination);
      stop = () => node.port.postMessage("stop");
      device.getAudioTracks()[0].onended = stop;
      panel.say("Listening…");
    };
    heard = (await caption(config, feed, (end) => sent.find(([time]) => time >= end - 0.001)?.[1])).duration;
    panel.say("Stopped.");
  } finally {
    closeDevice(device);
    await context.close();
  }
}

async function upload(file) {
  const began = performance.now();
  const { duration, stats } = await caption({}, async (socket) => {
    stop = () => panel.abort();
    for (let at = 0; at < file.size && socket.readyState === WebSocket.OPEN; ) {
      if (socket.bufferedAmount > 4 * PIECE_BYTES) await new Promise((resolve) => setTimeout(resolve, 50));
      else socket.send(await file.slice(at, (at += PIECE_BYTES)).arrayBuffer());
    }
    if (socket.readyState === WebSocket.OPEN) socket.send("end");
  });
  heard = duration;
  panel.measure({ [`${duration.toFixed(1)} s of audio in`]: performance.now() - began }, stats);
  panel.say(cues.length ? `Finished ${file.name}.` : `There is no speech in ${file.name}.`);
}

async function busy(work, text) {
  stop = () => {};
  setBusy(true);
  panel.say(text);
  await panel.run((given) => work((signal = given)));
  stop = null;
  setBusy(false);
}

function clear() {
  [cues, heard] = [[], 0];
  $("finals").replaceChildren();
  $("download").disabled = $("clear").disabled = true;
}

$("listen").addEventListener("click", () => (stop ? stop() : busy(listen, "Opening the microphone…")));
$("clear").addEventListener("click", clear);

// A file's subtitles start at zero, so they cannot follow earlier ones.
panel.onFile($("recording"), (file) => {
  if (cues.length && !confirm("Replace the captions so far?")) return;
  clear();
  busy(() => upload(file), `Transcribing ${file.name}…`);
});

$("download").addEventListener("click", () => {
  const text = cues.map((cue, index) => cue.replace(/^\d+/, index + 1)).join("");
  const href = URL.createObjectURL(new Blob([text], { type: "application/x-subrip" }));
  Object.assign(document.createElement("a"), { href, download: "captions.srt" }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
});

$("name").addEventListener("input", async () => {
  const stream = $("name").value.trim();
  try {
    const link = stream && (await (await request(`overlay/link?${new URLSearchParams({ stream })}`)).json());
    if (stream !== $("name").value.trim()) return;
    Object.assign($("overlay"), { href: link.url ?? "", hidden: !link });
    panel.say("");
  } catch (error) {
    $("overlay").hidden = true;
    panel.fail(error.message);
  }
});
