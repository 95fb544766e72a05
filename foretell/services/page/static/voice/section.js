import { $ } from "../shared/dom.js";
import { Panel } from "../shared/panel.js";
import { events } from "../shared/server.js";

export const panel = new Panel("tts");

const RATE = 24000;
const LEAD_SECONDS = 0.05;

async function speak(signal) {
  const context = new AudioContext({ sampleRate: RATE });
  signal.addEventListener("abort", () => context.close());
  const body = { input: $("text").value, response_format: "pcm", stream_format: "sse" };
  const [began, delays] = [performance.now(), {}];
  let [end, source] = [0, null];
  panel.say("Speaking…");
  for await (const { audio, stats } of events("v1/audio/speech", body, signal)) {
    delays["to the first sound"] ??= performance.now() - began;
    panel.measure(delays, stats);
    if (!audio) continue;
    const samples = new Int16Array(Uint8Array.from(atob(audio), (letter) => letter.charCodeAt(0)).buffer);
    const buffer = context.createBuffer(1, samples.length, RATE);
    buffer.copyToChannel(Float32Array.from(samples, (sample) => sample / 32768), 0);
    source = new AudioBufferSourceNode(context, { buffer });
    source.connect(context.destination);
    end = Math.max(end, context.currentTime + LEAD_SECONDS);
    source.start(end);
    end += buffer.duration;
  }
  if (source && context.currentTime < end) await new Promise((resolve) => (source.onended = resolve));
  panel.say("Spoken.");
}

$("say").addEventListener("submit", (event) => {
  event.preventDefault();
  panel.run(speak);
});

$("hush").addEventListener("click", () => {
  panel.abort();
  panel.say("Stopped.");
});
