// Keeps a microphone's samples in step with the clock. A busy machine loses some, and a sound card runs a little
// fast or slow, which over an hour would move the subtitles.

const FRAMES = 10; // A frame may come late and the next ones catch up, so a drift must last this long.
const PAUSE_FRAMES = 3;
const SILENT_PEAK = 0.01;

export class Drift {
  #recent = [];

  // `lag` is how many samples the recording is behind the clock. A drift of up to a frame is left alone.
  // Returns the samples of silence to add before this frame or, if the frame is to be left out, a negative number.
  correction(lag, { samples, peak }) {
    const recent = (this.#recent = [...this.#recent, { lag, peak }].slice(-FRAMES));
    if (recent.length < FRAMES) return 0;
    const [lags, peaks] = ["lag", "peak"].map((field) => recent.map((frame) => frame[field]));
    const quiet = Math.max(Math.max(...peaks) / 4, SILENT_PEAK);
    let change = 0;
    // Silence goes in at the quietest moment, to fall between words. A frame is left out only within a pause.
    if (Math.min(...lags) > samples.length && peak === Math.min(...peaks)) change = Math.min(...lags);
    if (Math.max(...lags) < -samples.length && Math.max(...peaks.slice(-PAUSE_FRAMES)) < quiet) change = -samples.length;
    for (const frame of recent) frame.lag -= change;
    return change;
  }
}
