// The microphone. The page loads this file first and on its own, so that after a reload it records again while the
// other scripts and the stored captions are still loading. Each import that is added here delays that.

import { closeDevice, openDevice } from "../shared/devices.js";
import { sleep } from "../shared/dom.js";
import { setting } from "../shared/settings.js";

export const RATE = 16000;

const START_MS = 5000;
const FLUSH_MS = 500;
const RELOAD_MS = 60_000; // A page that comes back within this time opens the microphone again.

const lastHeard = setting("listening", { shared: false }); // a recording's id and its last frame's time, until Stop

const peakOf = (samples) => samples.reduce((most, sample) => Math.max(most, sample), 0) / 32768;

// It opens at once, for the recording with this id, and holds its frames until `record` is called.
export class Microphone {
  #closing = new AbortController();
  #held = [];
  #onFrame = (frame) => this.#held.push(frame);
  #unclaimed = setTimeout(() => this.close(), RELOAD_MS); // If the rest of the page fails to load, it has no Stop.
  #ended;

  constructor(id) {
    this.id = id;
    const { signal } = this.#closing;
    this.#ended = capture((frame) => {
      if (!signal.aborted) lastHeard.set(`${id} ${Date.now()}`);
      this.#onFrame(frame);
    }, signal);
    this.#ended.catch(() => {}); // `record` reports it.
  }

  // Calls `onFrame({ samples, time, peak })` ten times a second, and resolves once `signal` has stopped it.
  record(onFrame, signal) {
    clearTimeout(this.#unclaimed);
    if (signal.aborted) this.close();
    signal.addEventListener("abort", () => this.close());
    this.#onFrame = onFrame;
    for (const frame of this.#held.splice(0)) onFrame(frame);
    return this.#ended;
  }

  close() {
    clearTimeout(this.#unclaimed);
    lastHeard.set("");
    this.#closing.abort();
  }
}

async function capture(onFrame, signal) {
  const stopped = new Promise((resolve) => signal.addEventListener("abort", () => resolve(null)));
  const opening = openDevice("microphone", { audio: { echoCancellation: false, noiseSuppression: false } });
  const awake = navigator.wakeLock?.request("screen").catch(() => null); // A phone that locks stops recording.
  let context;
  try {
    context = new AudioContext({ sampleRate: RATE, latencyHint: "playback" });
    // A page on plain HTTP has no worklets, and `opening` says why.
    const loading = context.audioWorklet?.addModule(new URL("worklet.js", import.meta.url));
    const [device] = (await Promise.race([Promise.all([opening, loading]), stopped])) ?? []; // The browser may be asking its user.
    if (!device) return;
    const node = new AudioWorkletNode(context, "microphone", { channelCount: 1, channelCountMode: "explicit" });
    const flushed = new Promise((resolve) => {
      node.port.onmessage = ({ data }) => (data ? onFrame({ ...data, peak: peakOf(data.samples) }) : resolve());
    });
    context.createMediaStreamSource(device).connect(node).connect(context.destination);
    await Promise.race([context.resume(), sleep(START_MS), stopped]);
    if (context.state !== "running" && !signal.aborted) {
      throw new Error("The browser will not record until you press Start microphone.");
    }
    const unplugged = new Promise((resolve) => (device.getAudioTracks()[0].onended = resolve));
    await Promise.race([stopped, unplugged]);
    node.port.postMessage("stop");
    await Promise.race([flushed, sleep(FLUSH_MS)]);
    node.port.onmessage = null;
    if (!signal.aborted) throw new Error("The microphone has been disconnected.");
  } finally {
    opening.then(closeDevice, () => {});
    awake?.then((lock) => lock?.release());
    context?.close();
  }
}

const [id, time] = (lastHeard.get() ?? "").split(" ");

// The microphone that was on when this tab left the page, if there was one.
export const reopened = Date.now() - time < RELOAD_MS ? new Microphone(id) : null;
