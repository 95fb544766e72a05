// Follows the stream that the URL names. It sends nothing.

import { connect } from "../shared/server.js";

const RETRY_MS = 1000;
const KEPT = 40; // finals

const $ = (id) => document.getElementById(id);
const query = new URLSearchParams(location.search);
const number = (name, usual) => (Number(query.get(name)) > 0 ? Number(query.get(name)) : usual);

let finals = [];
let timer;

function show({ settled = "", tentative = "" } = {}) {
  $("settled").textContent = [...finals, settled].join(" ").trimStart();
  $("tentative").textContent = tentative;
}

function clear() {
  finals = [];
  show();
}

// A lost connection is not announced, since the audience would see it.
function follow() {
  const socket = connect(`overlay?${query}`);
  socket.onclose = () => setTimeout(follow, RETRY_MS);
  socket.onmessage = ({ data }) => {
    const event = JSON.parse(data);
    $("problem").textContent = event.type === "error" ? event.message : "";
    document.body.dataset.state = event.type;
    if (event.type !== "partial" && event.type !== "final") return;
    if (event.text) finals = [...finals.slice(-KEPT), event.text];
    show(event);
    clearTimeout(timer);
    timer = setTimeout(clear, 1000 * number("clear", 5));
  };
}

$("window").style.setProperty("--lines", Math.ceil(number("lines", 2)));
follow();
