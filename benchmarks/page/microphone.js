// Stands in for the page's audio worklet, so that a test or benchmark decides what the microphone hears and when.
// Its frames are the worklet's own: 100 ms of samples, and the time at which they ended.
() => {
  const RATE = 16000;
  const FRAME = RATE / 10;
  let port = null;

  window.AudioWorkletNode = class extends GainNode {
    constructor(context) {
      super(context);
      this.port = port = {
        postMessage() {
          port = null;
          setTimeout(() => this.onmessage({ data: null }));
        },
      };
    }
  };

  window.microphone = {
    isOn: () => Boolean(port?.onmessage),

    // Hear the seconds from `from` to `to` of a talk that began at `origin`. `tones` are [pitch, start, end].
    hear(tones, origin, from, to) {
      const samples = new Int16Array(Math.round((to - from) * 10) * FRAME);
      for (const [pitch, start, end] of tones) {
        const [first, last] = [start, end].map((time) => Math.round((time - from) * RATE));
        for (let at = Math.max(first, 0); at < Math.min(last, samples.length); at++) {
          samples[at] = 8000 * Math.sin((2 * Math.PI * pitch * (at - first)) / RATE);
        }
      }
      for (let at = 0; at < samples.length; at += FRAME) {
        const time = origin + 1000 * (from + (at + FRAME) / RATE);
        port.onmessage({ data: { samples: samples.slice(at, at + FRAME), time } });
      }
    },
  };
};
