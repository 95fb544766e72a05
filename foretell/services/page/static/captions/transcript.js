// The lines on the page: showing them, playing each, and correcting it in place.

import { $, element, setText } from "../shared/dom.js";
import { RATE } from "./microphone.js";

const MARGIN_SECONDS = 0.15; // of sound on each side of a line, since a word's time is not exact
const NEAR_END_PX = 60;
const NO_SOUND = "The browser had no room to keep the sound of this line.";

export function clock(seconds) {
  const time = new Date(1000 * Math.floor(seconds)).toISOString().slice(14, 19);
  return seconds < 3600 ? time.replace(/^0/, "") : `${Math.floor(seconds / 3600)}:${time}`;
}

export class Transcript {
  #panel;
  #recording;
  #tabbable = null; // The one row that Tab stops at. The arrow keys reach the others.
  #playing = null; // { row, source }
  #context;
  #beforeEdit = "";

  constructor(panel) {
    this.#panel = panel;
    const on = (kind, handle) =>
      $("lines").addEventListener(kind, (event) => {
        const row = event.target.closest(".line");
        if (row) handle(event, row, event.target.isContentEditable);
      });
    let wasEditing;
    on("pointerdown", ({ target }) => (wasEditing = target === document.activeElement));
    // A click that only moves the caret plays nothing. Nor does one on the words while the microphone is on,
    // since that is for a correction, and the microphone would hear the sound.
    on("click", (_, row, onText) => {
      if (!onText || !(wasEditing || this.#recording.openTake)) this.#panel.attempt(() => this.#play(row, !onText));
    });
    on("focusin", ({ target }, row) => {
      this.#makeTabbable(row);
      this.#beforeEdit = target.textContent;
    });
    on("input", (_, row) => this.#correct(row));
    on("keydown", (event, row, onText) => this.#press(event, row, onText));
  }

  show(recording) {
    this.#recording = recording;
    this.#stop();
    this.#tabbable = null;
    $("lines").ariaLive = "off"; // A screen reader should read new lines, and not all that come back.
    $("lines").replaceChildren();
    this.#append(recording.lines);
    $("transcript").scrollTop = $("transcript").scrollHeight;
  }

  // Adds lines and shows the present partial. It follows them, unless the user is reading or correcting above.
  update(lines) {
    const box = $("transcript");
    const following = box.scrollHeight - box.scrollTop - box.clientHeight < NEAR_END_PX;
    $("lines").ariaLive = this.#recording.openTake ? "polite" : "off";
    this.#append(lines);
    if (following && !document.activeElement.isContentEditable) box.scrollTop = box.scrollHeight;
  }

  #append(lines) {
    for (const { index, start, text } of lines) {
      const time = clock(start);
      const play = element("button", { tabIndex: -1, "aria-label": `Play ${time}` }, time);
      const editable = { contentEditable: "plaintext-only", role: "textbox", "aria-label": `Line at ${time}` };
      const words = element("p", { ...editable, tabIndex: -1, dir: "auto", spellcheck: false }, text);
      $("lines").append(element("div", { className: "line", "data-index": index }, play, words));
    }
    if (lines.length && !$("lines").contains(document.activeElement)) this.#makeTabbable($("lines").lastChild);
    setText($("settled"), this.#recording.partial?.settled ?? "");
    setText($("tentative"), this.#recording.partial?.tentative ?? "");
  }

  #makeTabbable(row) {
    for (const child of this.#tabbable?.children ?? []) child.tabIndex = -1;
    for (const child of row.children) child.tabIndex = 0;
    this.#tabbable = row;
  }

  #press(event, row, onText) {
    const { firstChild, lastChild } = $("lines");
    const rows = onText
      ? { Enter: row, Escape: row }
      : { ArrowUp: row.previousSibling, ArrowDown: row.nextSibling, Home: firstChild, End: lastChild };
    if (!(event.key in rows) || event.isComposing) return;
    event.preventDefault();
    if (event.key === "Escape") {
      row.lastChild.textContent = this.#beforeEdit;
      this.#correct(row);
    }
    rows[event.key]?.firstChild.focus();
  }

  #correct(row) {
    const text = row.lastChild.innerText.replace(/\s+/g, " ").trim().toWellFormed();
    this.#recording.correct(this.#recording.lines[row.dataset.index], text);
  }

  // With `toggle`, a line that is playing stops.
  async #play(row, toggle) {
    const wasPlaying = this.#playing?.row === row;
    this.#stop();
    if (wasPlaying && toggle) return;
    const { start, end } = this.#recording.lines[row.dataset.index];
    const span = [start - MARGIN_SECONDS, end + MARGIN_SECONDS].map((time) => Math.max(Math.round(time * RATE), 0));
    const context = (this.#context ??= new AudioContext()); // A browser allows this only during the click.
    const samples = await this.#recording.read(...span).catch(() => null);
    if (!samples) throw new Error(NO_SOUND);
    const buffer = new AudioBuffer({ length: samples.length, sampleRate: RATE });
    buffer.copyToChannel(Float32Array.from(samples, (sample) => sample / 32768), 0);
    this.#stop(); // another line may have started meanwhile
    const source = new AudioBufferSourceNode(context, { buffer });
    source.connect(context.destination);
    source.onended = () => this.#playing?.source === source && this.#stop();
    source.start();
    row.classList.add("playing");
    this.#playing = { row, source };
    if (this.#panel.section.querySelector(".feedback .error").textContent === NO_SOUND) this.#panel.say("");
  }

  #stop() {
    this.#playing?.source.stop();
    this.#playing?.row.classList.remove("playing");
    this.#playing = null;
  }
}
