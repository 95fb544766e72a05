// An audio worklet: posts the microphone's samples as 16-bit frames of 100 ms.

registerProcessor(
  "microphone",
  class extends AudioWorkletProcessor {
    frame = new Int16Array(Math.round(sampleRate / 10));
    filled = 0;

    constructor() {
      super();
      // Any message asks for what is left, which is followed by null.
      this.port.onmessage = () => {
        this.port.postMessage(this.frame.slice(0, this.filled));
        this.port.postMessage(null);
      };
    }

    process([[samples = []]]) {
      for (const sample of samples) {
        this.frame[this.filled++] = 32767 * Math.max(-1, Math.min(1, sample));
        if (this.filled === this.frame.length) {
          this.port.postMessage(this.frame);
          this.filled = 0;
        }
      }
      return true;
    }
  },
);
