import { closeDevice, openDevice } from "../shared/devices.js";
import { $ } from "../shared/dom.js";
import { Panel } from "../shared/panel.js";
import { events } from "../shared/server.js";

export const panel = new Panel("vlm");

const LONGEST_SIDE = 2048;

function showCamera(stream) {
  closeDevice($("video").srcObject);
  Object.assign($("video"), { srcObject: stream, hidden: !stream });
  $("camera").textContent = stream ? "Stop camera" : "Start camera";
  $("preview").hidden = Boolean(stream) || !$("preview").naturalWidth;
}

// Through a canvas, so that any picture that the browser can show is sent, upright and at a useful size.
function snapshot() {
  const source = $("video").srcObject ? $("video") : $("preview");
  const [width, height] = [source.videoWidth ?? source.naturalWidth, source.videoHeight ?? source.naturalHeight];
  if (!width) throw new Error("Choose a picture or start the camera first.");
  const scale = Math.min(1, LONGEST_SIDE / Math.max(width, height));
  const canvas = document.createElement("canvas");
  [canvas.width, canvas.height] = [Math.ceil(width * scale), Math.ceil(height * scale)];
  const context = canvas.getContext("2d");
  context.drawImage(source, 0, 0, canvas.width, canvas.height);
  // PNG keeps transparency, for which the server picks a background that hides nothing.
  const { data } = context.getImageData(0, 0, canvas.width, canvas.height);
  for (let alpha = 3; alpha < data.length; alpha += 4) {
    if (data[alpha] < 255) return canvas.toDataURL("image/png");
  }
  return canvas.toDataURL("image/jpeg", 0.95);
}

async function ask(signal) {
  const content = [
    { type: "image_url", image_url: { url: snapshot() } },
    { type: "text", text: $("question").value },
  ];
  const [began, delays] = [performance.now(), {}];
  $("answer").textContent = "";
  panel.say("Looking…");
  const body = { messages: [{ role: "user", content }], stream: true };
  for await (const { choices, stats } of events("v1/chat/completions", body, signal)) {
    delays["to the first word"] ??= performance.now() - began;
    $("answer").append(choices[0].delta.content ?? "");
    panel.measure(delays, stats);
    if (stats) panel.say(choices[0].finish_reason === "length" ? "Cut off at the limit on length." : "Answered.");
  }
}

$("ask").addEventListener("submit", (event) => {
  event.preventDefault();
  panel.run(ask);
});

$("camera").addEventListener("click", () =>
  panel.run(async () => {
    showCamera($("video").srcObject ? null : await openDevice("camera", { video: { facingMode: "environment" } }));
    panel.say("");
  }),
);

panel.onFile($("picture"), (file) =>
  panel.run(async () => {
    URL.revokeObjectURL($("preview").src);
    $("preview").src = URL.createObjectURL(file);
    await $("preview")
      .decode()
      .then(
        () => panel.say(""),
        () => panel.fail(`The browser cannot read ${file.name} as a picture.`),
      );
    showCamera(null);
  }),
);
