// Sends a recording's sound to the server, one take at a time, and adds the results to the recording.
//
// It resumes as the gRPC clients do. After any break, a new socket starts at the end of the last final, and is
// given the finals before it. A reload is one more such break, since the recording is stored.

import { converse, retrying } from "../shared/socket.js";
import { RATE } from "./microphone.js";

const MESSAGE_SAMPLES = RATE;
const UNSENT_BYTES = 1 << 20; // More is sent when the next message or frame comes, and heartbeats never stop.
const MOST_CRASHES = 5; // with no progress between them: the sound itself may be what stops the model

export class Captioner {
  #recording;
  #listener;
  #controller = null;
  #send = null; // Sends what is new on the open socket.
  #crashes = 0;

  // `listener` has settings(), onEvent(event, addedLines), onBreak(error), and onEnd(error) with null for success.
  constructor(recording, listener) {
    this.#recording = recording;
    this.#listener = listener;
  }

  get running() {
    return this.#controller !== null;
  }

  // Starts, or opens a new socket so that changed settings apply. The utterance under way is heard again.
  async start() {
    this.stop();
    const { signal } = (this.#controller = new AbortController());
    let failure = null;
    this.#crashes = 0;
    try {
      for (let take; (take = this.#recording.pendingTake); ) {
        await retrying(() => this.#caption(take, signal), this.#listener.onBreak);
      }
    } catch (error) {
      failure = error;
    }
    if (signal.aborted) return;
    this.#controller = null;
    this.#listener.onEnd(failure);
  }

  stop() {
    this.#controller?.abort();
    this.#controller = this.#send = null;
  }

  // Call it when the recording has more sound, or its take has ended.
  wake() {
    this.#send?.().catch(() => {}); // The next message calls it again, and that call reports the error.
  }

  async #caption(take, signal) {
    const recording = this.#recording;
    const { id, file, captioned, earlier } = recording.state;
    const start = Math.max(take.start, captioned);
    let send;
    const onOpen = (socket) => {
      const config = { start_sample: start, live: file === null, stream_id: id, earlier };
      socket.send(JSON.stringify({ ...config, ...this.#listener.settings() }));
    };
    const onMessage = (event, socket) => {
      if (event.type === "ready") this.#send = send = sender(socket, recording, take, start);
      if (event.type !== "heartbeat") this.#listener.onEvent(event, this.#record(event, take));
      return send?.();
    };
    try {
      await converse("captions", { onOpen, onMessage, signal });
    } catch (error) {
      if (recording.state.captioned > captioned) this.#crashes = 0;
      if (send && error.code === "unavailable" && ++this.#crashes > MOST_CRASHES) {
        throw new Error("The model keeps stopping at the same place. The server's log has the cause.");
      }
      throw error;
    }
  }

  // Returns the lines that the event adds.
  #record(event, take) {
    const recording = this.#recording;
    if (event.type === "final" && !event.interrupted) return recording.addFinal(event);
    // The server stopped within an interrupted final, so the next socket will hear that utterance whole.
    if (event.type === "final") recording.partial = { ...event, settled: "", tentative: event.text };
    else if (event.type === "partial") recording.partial = event;
    else if (event.type === "progress") recording.markCaptioned(Math.round(event.time * RATE));
    else if (event.type === "done") recording.markCaptioned(take.end);
    return [];
  }
}

// Returns a function that sends as much more of the take as the socket has room for, and then its end.
function sender(socket, recording, take, sent) {
  let [sending, ended] = [false, false];
  const usable = () => socket.readyState === WebSocket.OPEN && !ended;
  return async () => {
    if (sending) return;
    sending = true;
    try {
      while (usable() && sent < take.end && socket.bufferedAmount < UNSENT_BYTES) {
        const to = Math.min(take.end, sent + MESSAGE_SAMPLES);
        const samples = (await recording.read(sent, to)) ?? new Int16Array(to - sent);
        if (usable()) socket.send(samples);
        sent = to;
      }
      if (usable() && sent >= take.end && take !== recording.openTake) {
        socket.send("end");
        ended = true;
      }
    } finally {
      sending = false;
    }
  };
}
