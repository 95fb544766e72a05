import { closeDevice, openDevice } from "../shared/devices.js";
import { sleep } from "../shared/dom.js";
import { RATE } from "./recording.js";

const START_MS = 5000;
const FLUSH_MS = 500;

const peakOf = (samples) => samples.reduce((most, sample) => Math.max(most, sample), 0) / 32768;

// Calls `onFrame({ samples, time, peak })` ten times a second, and resolves once `signal` has stopped it.
export async function capture(onFrame, signal) {
  const stopped = new Promise((resolve) => signal.addEventListener("abort", () => resolve(null)));
  const opening = openDevice("microphone", { audio: { echoCancellation: false, noiseSuppression: false } });
  const awake = navigator.wakeLock?.request("screen").catch(() => null); // A phone that locks stops recording.
  let context;
  try {
    const device = await Promise.race([opening, stopped]); // The browser may be asking its user.
    if (!device) return;
    context = new AudioContext({ sampleRate: RATE, latencyHint: "playback" });
    await context.audioWorklet.addModule(new URL("worklet.js", import.meta.url));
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
