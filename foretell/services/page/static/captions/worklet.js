// An audio worklet: posts the microphone's samples as 16-bit frames of 100 ms, each with the time of its end.
// The time is read here, because the page's own thread may get to a frame late.

const SILENCE = new Float32Array(128); // A browser may give a silent input no channel at all.

registerProcessor(
  "microphone",
  class extends AudioWorkletProcessor {
    frame = new Int16Array(sampleRate / 10);
    filled = 0;

    constructor() {
      super();
      // Any message asks for what is left, which is followed by null.
      this.port.onmessage = () => {
        if (this.filled) this.post();
        this.port.postMessage(null);
      };
    }

    post() {
      this.port.postMessage({ samples: this.frame.slice(0, this.filled), time: Date.now() });
      this.filled = 0;
    }

    process([[samples = SILENCE]]) {
      for (const sample of samples) {
        this.frame[this.filled++] = 32767 * Math.max(-1, Math.min(1, sample));
        if (this.filled === this.frame.length) this.post();
      }
      return true;
    }
  },
);
