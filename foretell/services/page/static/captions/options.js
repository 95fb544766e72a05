// What a stream is opened with: its language, and its name with the overlay's link.

import { $, element, setText } from "../shared/dom.js";
import { getJson } from "../shared/server.js";
import { remember, setting } from "../shared/settings.js";
import { retrying } from "../shared/socket.js";

const NAME = /^[A-Za-z0-9._-]*$/; // as in api/options.py

const language = setting("language"); // A stream may resume before the list has come.
let nameInUse = false;

for (const id of ["name", "overlay-size", "line-width", "line-count"]) remember($(id));
$("name").addEventListener("input", () => setNameInUse(false));
$("overlay-size").addEventListener("change", showLink);
$("language").addEventListener("change", () => language.set($("language").value));

const name = () => $("name").value.trim();

// A stream that was refused its name does not ask again as it resumes, or it might take it during a break.
export const streamOptions = () => ({
  language: language.get(),
  name: NAME.test(name()) && !nameInUse ? name() : "",
});

export function setNameInUse(inUse) {
  nameInUse = inUse;
  showLink();
}

// The server's languages, by their names. Resolves to whether the chosen one had to change.
export async function loadLanguages() {
  const codes = await retrying(() => getJson("captions/languages"), () => {});
  const names = new Intl.DisplayNames(["en"], { type: "language" });
  const options = codes.map((code) => element("option", { value: code }, names.of(code)));
  options.sort((a, b) => a.text.localeCompare(b.text));
  $("language").replaceChildren($("language").options[0], ...options);
  const gone = Boolean(language.get()) && !codes.includes(language.get());
  if (gone) language.set("");
  $("language").value = language.get() ?? "";
  return gone;
}

export async function showLink() {
  const stream = name();
  let problem = "";
  if (!NAME.test(stream)) problem = "A name has only A to Z, digits, dots, dashes and underscores.";
  else if (nameInUse) problem = `Another stream is named “${stream}”, so these captions are not on its overlay.`;
  setText($("name-error"), problem);
  $("name").ariaInvalid = Boolean(problem);
  $("overlay-help").hidden = Boolean(stream);
  $("overlay-link").hidden = !stream || Boolean(problem);
  $("overlay").removeAttribute("href");
  if ($("overlay-link").hidden) return;
  const ask = () => (stream === name() ? getJson(`overlay/link?stream=${stream}`) : null);
  const link = await retrying(ask, () => {});
  const size = $("overlay-size").value;
  if (link && stream === name()) $("overlay").href = link.url + (size && `&size=${size}`);
}
