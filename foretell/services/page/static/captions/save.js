// Saves a recording's lines as SRT, VTT or text. The server makes the cues, by the same rules as everywhere.

import { $, saveFile } from "../shared/dom.js";
import { mayPass } from "../shared/errors.js";
import { getJson, lost, request } from "../shared/server.js";
import { RATE } from "./microphone.js";

const LOOKALIKES = { "<": "‹", ">": "›", "{": "｛", "}": "｝", "\\": "⧵", "&": "＆" }; // as in media/lines.py

// Resolves to a sentence that says what was saved.
export async function save(recording, format) {
  const { file, created } = recording.state;
  const day = new Date(created).toLocaleString("sv").slice(0, 16).replace(" ", "-").replace(":", "");
  const name = `${file?.replace(/\.[^.]*$/, "") || `captions-${day}`}.${format}`;
  const lines = shownLines(recording);
  let [text, note] = [lines.map((line) => `${line.text}\n`).join(""), ""];
  if (format !== "txt") {
    try {
      text = await subtitles(lines, format, recording.end / RATE);
    } catch (error) {
      if (!mayPass(error)) throw error;
      text = oneCueALine(lines, format);
      note = " Without the server, each line is one subtitle. Save again when it is back, to have them laid out.";
    }
  }
  saveFile(name, new Blob([text], { type: "application/octet-stream" })); // so that no browser adds .txt
  return `Saved ${name}.${note}`;
}

// All that is on the page, and so the utterance that has no final yet too.
function shownLines({ lines, partial }) {
  const last = partial ? [{ ...partial, text: (partial.settled + partial.tentative).trim(), words: [] }] : [];
  return [...lines, ...last]
    .filter((line) => line.text)
    .map(({ text, language, start, end, words }) => ({ text, language, start, end, words }));
}

async function subtitles(lines, format, duration) {
  const size = { max_line_width: $("line-width").value || null, max_line_count: $("line-count").value || null };
  const body = [{ format, duration, ...size }, ...lines].map((row) => JSON.stringify(row)).join("\n");
  await getJson("v1/models"); // Cues may take a while, so this finds a stalled connection first.
  return (await request("captions/subtitles", { method: "POST", body })).text().catch(lost);
}

// What can be saved while the server is out of reach. No text can act as a player's markup.
function oneCueALine(lines, format) {
  const two = (number) => String(Math.floor(number)).padStart(2, "0");
  const time = (seconds) => {
    const rest = new Date(Math.floor(1000 * seconds)).toISOString().slice(13, 23);
    return two(seconds / 3600) + (format === "srt" ? rest.replace(".", ",") : rest);
  };
  const cues = lines.map(({ text, start, end }, index) => {
    const safe = text.replace(/[<>{}\\]|&(?=#?\w+;)/g, (mark) => LOOKALIKES[mark]);
    return `${index + 1}\n${time(start)} --> ${time(end)}\n${safe}\n\n`;
  });
  return (format === "vtt" ? "WEBVTT\n\n" : "") + cues.join("");
}
