// One talk or one file: its sound, its lines, and how far it is captioned. Each change is stored at once.
//
// Positions count samples from the start. A microphone's follow the clock, so that subtitles fit a video of the
// talk: when it has been off, as during a reload, the sound goes on in a new take, after a gap.

import { sleep } from "../shared/dom.js";
import { newId } from "../shared/storage.js";
import { Drift } from "./drift.js";
import { RATE } from "./microphone.js";
import * as store from "./store.js";

const CONTEXT_FINALS = 8; // as in api/events.py
const LONGEST_DRIFT = RATE; // Sound that comes later than this has had a gap, as when a laptop sleeps.
const RETRY_MS = 2000;

export class Recording {
  openTake = null; // The take that the microphone is adding to.
  partial = null; // The utterance that has no final yet.
  unstored = null; // "sound" once the browser has had no room for some, and "text" while it has none for the lines.
  onStorage = () => {};
  stored = Promise.resolve(); // It resolves when all changes so far are stored.

  #recent = []; // Pieces of sound, { start, end, data }, that are in memory because they may have to be sent again.
  #drift;
  #unwritten = [];
  #changedLines = new Set();
  #dirty = false;
  #writing = false;
  #discarded = false;

  constructor(state, lines = []) {
    this.state = state;
    this.lines = lines;
  }

  static create() {
    const [id, created] = [newId(), Date.now()];
    // `origin` is the microphone's time at position 0, and `earlier` is the last finals, for resuming.
    return new Recording({ id, created, file: null, origin: null, takes: [], captioned: 0, earlier: [], opening: "" });
  }

  get end() {
    return this.state.takes.at(-1)?.end ?? 0;
  }

  // Milliseconds since the microphone heard a position.
  ageOf(position) {
    return this.state.origin === null ? Infinity : Date.now() - this.state.origin - (1000 * position) / RATE;
  }

  // The first take that is not fully captioned.
  get pendingTake() {
    return this.state.takes.find((take) => take.end > this.state.captioned || take === this.openTake);
  }

  addFrame(frame) {
    const [{ state }, { samples, time }] = [this, frame];
    const began = time - (1000 * samples.length) / RATE;
    const lag = Math.round(((began - (state.origin ??= began)) * RATE) / 1000) - this.end;
    if (lag < -LONGEST_DRIFT) state.origin += (1000 * lag) / RATE; // The clock has been set back.
    if (!this.openTake || lag > LONGEST_DRIFT) {
      const start = this.end + Math.max(lag, 0);
      state.takes.push((this.openTake = { start, end: start }));
      this.#drift = new Drift();
    }
    const correction = this.#drift.correction(this.end > this.openTake.start ? lag : 0, frame);
    if (correction > 0) this.#extend(new Int16Array(correction));
    if (correction > -samples.length) this.#extend(samples.slice(Math.max(-correction, 0)));
  }

  #extend(samples) {
    this.#addSound({ start: this.end, end: (this.openTake.end += samples.length), data: samples.buffer });
  }

  // `data` is a Blob of 16-bit samples.
  addFile(name, data) {
    const take = { start: 0, end: data.size / 2 };
    Object.assign(this.state, { file: name, takes: [take] });
    this.#addSound({ ...take, data });
  }

  #addSound(piece) {
    this.#recent.push(piece);
    this.#unwritten.push(piece);
    this.#save();
  }

  // Adds a line for each of the final's segments, and returns them.
  addFinal({ text, language, start, end, confidence, segments, words }) {
    const added = segments.map((segment, number) => {
      const [from, until] = [number ? segment.start : -1, segments[number + 1]?.start ?? Infinity];
      const own = words.filter((word) => word.start >= from && word.start < until);
      return {
        index: this.lines.length + number,
        text: segment.text,
        language: segment.language,
        start: segment.start,
        end: segment.end,
        words: own.map((word) => [word.word, word.start, word.end]),
      };
    });
    this.lines.push(...added);
    for (const line of added) this.#changedLines.add(line);
    const { state } = this;
    if (text) state.earlier = [...state.earlier, { text, language, start, end, confidence }].slice(-CONTEXT_FINALS);
    state.opening ||= text.slice(0, 80);
    this.markCaptioned(Math.round(end * RATE));
    return added;
  }

  markCaptioned(position) {
    const captioned = (this.state.captioned = Math.max(this.state.captioned, position));
    this.partial = null;
    // A file's sound stays, since a Blob takes none of the page's memory and may be too large to store.
    this.#recent = this.#recent.filter(({ end, data }) => end > captioned || data instanceof Blob);
    this.#save();
  }

  correct(line, text) {
    line.text = text;
    this.#changedLines.add(line);
    this.#save();
  }

  // The samples of a span, with silence where there are none. Null if the browser has kept none of them.
  async read(from, to) {
    const recent = this.#recent.filter(({ start, end }) => start < to && end > from);
    const older = recent[0]?.start <= from ? [] : await store.soundOf(this.state.id, from, to);
    let samples = null;
    for (const { start, end, data } of [...older, ...recent]) {
      const [first, last] = [Math.max(from, start), Math.min(to, end)];
      if (first >= last) continue;
      const bytes = data.slice(2 * (first - start), 2 * (last - start));
      const part = new Int16Array(bytes instanceof Blob ? await bytes.arrayBuffer() : bytes);
      (samples ??= new Int16Array(to - from)).set(part, first - from);
    }
    return samples;
  }

  discard() {
    this.#discarded = true;
  }

  #save() {
    this.#dirty = true;
    if (!this.#writing) this.stored = this.#writeChanges();
  }

  // One write is under way at a time, and takes all that has changed. If there is no room, the lines come first.
  async #writeChanges() {
    this.#writing = true;
    while (this.#dirty && !this.#discarded) {
      this.#dirty = false;
      const pieces = this.#unwritten.splice(0);
      if (await this.#write(pieces)) {
        this.#report(this.unstored && "sound");
        continue;
      }
      const needed = pieces.filter(({ end, data }) => end > this.state.captioned && !(data instanceof Blob));
      this.#unwritten = needed.concat(this.#unwritten);
      await store.freeSound().catch(() => {});
      const hasText = await this.#write([]);
      this.#report(hasText ? "sound" : "text");
      this.#dirty ||= !hasText || needed.length > 0;
      if (this.#dirty) await sleep(RETRY_MS);
    }
    this.#writing = false;
  }

  async #write(pieces) {
    if (this.#discarded) return true;
    const lines = [...this.#changedLines];
    this.#changedLines.clear();
    try {
      await store.put(structuredClone(this.state), lines, pieces);
      return true;
    } catch {
      for (const line of lines) this.#changedLines.add(line);
      return false;
    }
  }

  #report(unstored) {
    if (unstored === this.unstored) return;
    this.unstored = unstored;
    this.onStorage();
  }
}
