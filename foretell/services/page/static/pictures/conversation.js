// The questions and answers: on the page, and as the messages of a request.

import { $, element } from "../shared/dom.js";
import { figures } from "../shared/figures.js";

const log = $("conversation");

export class Turn {
  url = null; // the picture that it is about
  #shown = null;
  #json;
  #answer;
  #footer = element("div");

  constructor(question, { json }) {
    this.question = question;
    this.#json = json;
    this.#answer = element("p", { className: json ? "answer json" : "answer", dir: "auto" });
    const asked = element("p", { className: "question", dir: "auto" }, question);
    this.element = element("div", { className: "turn" }, asked, this.#answer, this.#footer);
    log.append(this.element);
    log.scrollTop = log.scrollHeight;
  }

  // From what `record` gave.
  static restore({ question, json, aboutPicture, shown }, picture) {
    const turn = new Turn(question, { json });
    turn.show({ ...shown, url: aboutPicture ? picture.url : null });
    return turn;
  }

  // What is stored of it, or null before any answer. Only one `picture` is stored, and not each of the camera's frames.
  record(picture) {
    const [question, json, shown] = [this.question, this.#json, this.#shown];
    return shown && { question, json, shown, aboutPicture: this.url === picture.url };
  }

  get answer() {
    return this.#answer.textContent;
  }

  show({ url, text, delays, stats, note }) {
    const following = log.scrollHeight - log.scrollTop - log.clientHeight < 40;
    this.url = url;
    this.#shown = { text, delays, stats, note };
    this.#answer.textContent = text;
    this.#footer.replaceChildren(figures(delays, stats), element("small", {}, note ?? ""));
    if (following) log.scrollTop = log.scrollHeight;
  }
}

// Only the earlier turns that are about the same picture count.
export function messages(turns, url, question) {
  const earlier = turns.filter((turn) => turn.url === url && turn.answer);
  const texts = [...earlier.flatMap((turn) => [turn.question, turn.answer]), question];
  const all = texts.map((text, index) => ({ role: index % 2 ? "assistant" : "user", content: [{ type: "text", text }] }));
  all[0].content.unshift({ type: "image_url", image_url: { url } });
  return all;
}
