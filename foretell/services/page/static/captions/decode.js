// Has the server decode a file, since it reads far more formats than a browser does.

import { LostError } from "../shared/errors.js";
import { authorization, getJson, refusal } from "../shared/server.js";

const STALL_MS = 30_000; // A large file's last bytes may wait in the system's buffers for a while.
const FORM_BYTES = 1024; // that a form adds to its file, at most

const megabytes = (bytes) => `${(bytes / 1e6).toLocaleString("en", { maximumSignificantDigits: 4 })} MB`;

// Resolves to { sound, warnings }, where `sound` is a Blob of 16-bit samples. `onProgress` gets the share sent.
export async function decode(file, onProgress, signal) {
  // An upload that fails for either of these causes would look like a lost connection.
  const { upload_bytes: most } = await getJson("captions/limits", signal);
  if (file.size + FORM_BYTES > most) {
    const sizes = `${file.name} has ${megabytes(file.size)}, and this server takes ${megabytes(most)}.`;
    throw new Error(`The file is too large: ${sizes} The command \`foretell transcribe\` takes any size.`);
  }
  await file.slice(0, 1).arrayBuffer().catch(() => Promise.reject(new Error(`The browser cannot read ${file.name}.`)));

  const { status, response: body } = await upload(file, onProgress, signal);
  signal.throwIfAborted();
  if (!status) throw new LostError();
  if (status !== 200) {
    const error = await refusal(status, body);
    throw error.code === "invalid_input" ? new Error(`Cannot caption ${file.name}: ${error.message}`) : error;
  }
  // The samples are followed by the warnings, and those by their size.
  const end = body.size - 4 - new DataView(await body.slice(-4).arrayBuffer()).getUint32(0, true);
  return { sound: body.slice(0, end), warnings: JSON.parse(await body.slice(end, -4).text()) };
}

// Only XMLHttpRequest reports an upload's progress in every browser.
async function upload(file, onProgress, signal) {
  signal.throwIfAborted();
  const request = new XMLHttpRequest();
  const form = new FormData();
  let timer;
  const moved = () => {
    clearTimeout(timer);
    timer = setTimeout(() => request.abort(), STALL_MS);
  };
  form.append("file", file);
  request.open("POST", "captions/decode");
  request.responseType = "blob";
  for (const header of Object.entries(authorization())) request.setRequestHeader(...header);
  request.onprogress = moved;
  request.upload.onprogress = ({ loaded, total }) => (moved(), onProgress(loaded / total));
  signal.addEventListener("abort", () => request.abort());
  moved();
  request.send(form);
  await new Promise((resolve) => (request.onloadend = resolve));
  clearTimeout(timer);
  return request;
}
