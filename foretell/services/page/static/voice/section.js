// The Voice section. Speech plays as it is made, and then stays in a player.

import { $, element, saveFile } from "../shared/dom.js";
import { Panel } from "../shared/panel.js";
import { events } from "../shared/server.js";
import { remember } from "../shared/settings.js";
import { Sound } from "./sound.js";

export const panel = new Panel("tts");

let speaking = null; // the Sound that is being made or played
let wav = null; // the file in the player

function setSpeaking(sound) {
  speaking = sound;
  if (!sound && document.activeElement === $("hush")) $("speak").focus();
  $("hush").hidden = !sound;
}

function keep(sound) {
  URL.revokeObjectURL($("player").src);
  $("player").src = URL.createObjectURL((wav = sound.wav()));
  $("sound").hidden = false;
  panel.section.classList.add("has-content");
}

async function receive(sound, signal) {
  const choices = { input: $("text").value, voice: $("voice").value, speed: Number($("speed").value) };
  const body = { ...choices, response_format: "pcm", stream_format: "sse" };
  const [began, delays] = [performance.now(), {}];
  try {
    for await (const { audio, stats } of events("v1/audio/speech", body, signal)) {
      if (audio) sound.add(audio);
      delays["to the first sound"] ??= performance.now() - began;
      if (stats) delays[`for ${sound.seconds.toFixed(1)} s of speech`] = performance.now() - began;
      panel.measure(delays, stats);
    }
  } finally {
    if (sound.seconds && speaking === sound) keep(sound); // After Stop or an error, it is the part that came.
  }
}

async function speak(signal) {
  const sound = new Sound();
  $("player").pause();
  setSpeaking(sound);
  panel.say("Speaking…");
  try {
    await receive(sound, signal);
    await sound.played(signal);
    panel.say("Spoken.");
  } finally {
    sound.close();
    if (speaking === sound) setSpeaking(null);
  }
}

function stop() {
  panel.abort();
  panel.say("Stopped.");
}

$("say").addEventListener("submit", (event) => {
  event.preventDefault();
  panel.run(speak);
});
$("text").addEventListener("keydown", ({ key, ctrlKey, metaKey }) => {
  if (key === "Enter" && (ctrlKey || metaKey)) $("say").requestSubmit();
});
$("hush").addEventListener("click", stop);
$("player").addEventListener("play", () => speaking && stop());
$("save-sound").addEventListener("click", () => saveFile("speech.wav", wav));
remember($("speed"));
panel.onModel = (model) => {
  if (!model) return speaking && stop();
  $("voice").replaceChildren(...(model.voices ?? []).map((value) => element("option", { value }, value)));
  remember($("voice"));
};
