// WebSockets to the server, whose end of them is services/page/sockets.py.

import { sleep } from "./dom.js";
import { LostError, ServerError, mayPass } from "./errors.js";
import { apiKey, getJson } from "./server.js";

const STALL_MS = 4000; // The server sends a heartbeat every second.
const FIRST_RETRY_MS = 100;
const LONGEST_RETRY_MS = 1000;

let lastOpened = true;

// Opens a socket, and calls `onOpen(socket)` and then `onMessage(message, socket)` for each message, heartbeats
// included. It resolves when the server closes the socket after its work, and otherwise throws as `request` does.
//
// After a socket that did not open, `probe` is fetched before the next. A browser hides why a socket was refused,
// and Firefox waits up to a minute before it opens one to a server that has refused several.
export async function converse(path, { onOpen, onMessage, signal, probe = "v1/models" }) {
  if (!lastOpened) await getJson(probe, signal);
  signal?.throwIfAborted();
  lastOpened = false;
  // A browser cannot set a socket's headers, so the key goes as a subprotocol, which cannot hold / or =.
  const key = apiKey.get() ? [`openai-insecure-api-key.${encodeURIComponent(apiKey.get())}`] : [];
  const socket = new WebSocket(new URL(path, location.href).href.replace("http", "ws"), ["foretell", ...key]);
  let timer, abort;
  try {
    await new Promise((resolve, reject) => {
      const heard = () => {
        clearTimeout(timer);
        timer = setTimeout(() => reject(new LostError("The connection to the server has stalled.")), STALL_MS);
      };
      const guarded = (handle) => async (event) => {
        heard();
        try {
          await handle(event);
        } catch (error) {
          reject(error);
        }
      };
      heard();
      signal?.addEventListener("abort", (abort = () => reject(signal.reason)));
      socket.onopen = guarded(() => {
        lastOpened = true;
        return onOpen?.(socket);
      });
      socket.onclose = ({ code }) => (code === 1000 ? resolve() : reject(new LostError()));
      socket.onmessage = guarded(({ data }) => {
        const message = JSON.parse(data);
        if (message.type === "error") throw new ServerError(message.error);
        return onMessage(message, socket);
      });
    });
  } finally {
    clearTimeout(timer);
    signal?.removeEventListener("abort", abort);
    socket.onopen = socket.onmessage = socket.onclose = null;
    socket.close();
  }
}

// Calls `attempt` until it ends, or fails with an error that will not pass. `onError` hears of the others.
// The waits double, with jitter so that a restarted server's clients do not all come back at once.
export async function retrying(attempt, onError) {
  for (let wait = FIRST_RETRY_MS; ; wait = Math.min(2 * wait, LONGEST_RETRY_MS)) {
    const began = performance.now();
    try {
      return await attempt();
    } catch (error) {
      if (!mayPass(error)) throw error;
      onError(error);
    }
    if (performance.now() - began > STALL_MS) wait = FIRST_RETRY_MS;
    await sleep((wait * (1 + Math.random())) / 2);
  }
}
