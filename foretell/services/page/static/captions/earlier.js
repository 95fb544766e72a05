// The list of earlier recordings, each of which can be opened or deleted.

import { $, element } from "../shared/dom.js";
import * as library from "./library.js";
import { RATE } from "./microphone.js";
import { clock } from "./transcript.js";

const WHEN = { dateStyle: "medium", timeStyle: "short" };

// `onOpen` and `onDelete` are given a recording's id.
export async function showEarlier({ onOpen, onDelete }) {
  const rows = (await library.others()).map(({ id, file, opening, created, takes }) => {
    const title = file ?? (opening || "No words");
    const details = `${new Date(created).toLocaleString(undefined, WHEN)} · ${clock(takes.at(-1).end / RATE)}`;
    const open = element("button", { className: "plain open", onclick: () => onOpen(id) });
    open.append(element("span", { dir: "auto" }, title), element("small", {}, details));
    const onclick = () => confirm(`Delete “${title}” and its sound for good?`) && onDelete(id);
    const remove = element("button", { className: "plain delete", "aria-label": `Delete ${title}`, onclick }, "Delete");
    return element("li", {}, open, remove);
  });
  $("earlier-list").replaceChildren(...rows);
  $("earlier").hidden = !rows.length;
}
