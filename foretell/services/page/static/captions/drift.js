// Keeps a microphone's samples in step with the clock. A busy machine loses some, and a sound card runs a little
// fast or slow, which over an hour would move the subtitles.

const FRAMES = 10; // A frame may come late and the next ones catch up, so the drift is the least lag of this many.
const TOLERANCE = 640; // samples: 40 ms, or one frame of a video
const PAUSE_FRAMES = 3;
const SILENT_PEAK = 0.01;

export class Drift {
  #recent = [];

  // `lag` is how many samples the recording is behind the clock.
  // Returns the samples of silence to add before this frame or, as a negative number, those to leave out of it.
  correction(lag, { samples, peak }) {
    const recent = (this.#recent = [...this.#recent, { lag, peak }].slice(-FRAMES));
    if (recent.length < FRAMES) return 0;
    const [drift, peaks] = [Math.min(...recent.map((frame) => frame.lag)), recent.map((frame) => frame.peak)];
    const quiet = Math.max(Math.max(...peaks) / 4, SILENT_PEAK);
    let change = 0;
    // Silence goes in at the quietest moment, to fall between words. Samples are left out only within a pause.
    if (drift > TOLERANCE && peak === Math.min(...peaks)) change = drift;
    if (drift < -TOLERANCE && Math.max(...peaks.slice(-PAUSE_FRAMES)) < quiet) change = Math.max(drift, -samples.length);
    for (const frame of recent) frame.lag -= change;
    return change;
  }
}
