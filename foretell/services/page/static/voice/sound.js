// Speech as it arrives, in pieces of 16-bit samples: played at once, and kept for a WAV file.

import { sleep } from "../shared/dom.js";

const RATE = 24000;
const LEAD_SECONDS = 0.05;

export class Sound {
  #context = new AudioContext({ sampleRate: RATE });
  #pieces = [];
  #end = 0; // on the context's clock
  seconds = 0;

  add(base64) {
    const samples = new Int16Array(Uint8Array.from(atob(base64), (letter) => letter.charCodeAt(0)).buffer);
    const buffer = this.#context.createBuffer(1, samples.length, RATE);
    buffer.copyToChannel(Float32Array.from(samples, (sample) => sample / 32768), 0);
    const source = new AudioBufferSourceNode(this.#context, { buffer });
    source.connect(this.#context.destination);
    if (this.#end <= this.#context.currentTime) this.#end = this.#context.currentTime + LEAD_SECONDS;
    source.start(this.#end);
    this.#end += buffer.duration;
    this.seconds += buffer.duration;
    this.#pieces.push(samples);
  }

  async played(signal) {
    while (!signal.aborted && this.#context.currentTime < this.#end + (this.#context.outputLatency || 0)) await sleep(30);
    signal.throwIfAborted();
  }

  close() {
    this.#context.close();
  }

  wav() {
    const { size } = new Blob(this.#pieces);
    const [long, short] = [(...values) => Uint32Array.from(values), (...values) => Uint16Array.from(values)];
    const format = [short(1, 1), long(RATE, 2 * RATE), short(2, 16)]; // PCM and mono; its rates; a sample's size
    const header = ["RIFF", long(36 + size), "WAVEfmt ", long(16), ...format, "data", long(size)];
    return new Blob([...header, ...this.#pieces], { type: "audio/wav" });
  }
}
