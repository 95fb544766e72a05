// The recordings in this browser. One tab at a time has each, so that two never write into the same one.

import { setting } from "../shared/settings.js";
import { lock } from "../shared/storage.js";
import { Recording } from "./recording.js";
import * as store from "./store.js";

const currentId = setting("recording");
const held = new Map(); // By id, { recording, release }: the current one, and those that are not yet stored.

async function claim(id) {
  const release = await lock(id);
  if (!release) throw new Error("Those captions are open in another tab.");
  return release;
}

function release(id) {
  held.get(id)?.release();
  held.delete(id);
}

// Makes a recording the tab's current one, and lets the last one go once it is stored.
function makeCurrent(recording) {
  const last = held.get(currentId.get())?.recording;
  currentId.set(recording.state.id);
  last?.stored.then(() => last.state.id !== currentId.get() && release(last.state.id));
  return recording;
}

export async function create() {
  const recording = Recording.create();
  held.set(recording.state.id, { recording, release: await claim(recording.state.id) });
  return makeCurrent(recording);
}

export async function open(id) {
  if (!held.has(id)) {
    const release = await claim(id);
    const [state, lines] = await store.load(id).catch(() => []);
    if (!state) {
      release();
      throw new Error("Those captions are no longer in this browser.");
    }
    held.set(id, { recording: new Recording(state, lines), release });
  }
  return makeCurrent(held.get(id).recording);
}

// What the tab had before a reload. A new tab gets what the last one had, unless that tab is still open.
export const restore = () => (currentId.get() ? open(currentId.get()).catch(create) : create());

export async function remove(id) {
  if (!held.has(id)) held.set(id, { release: await claim(id) });
  held.get(id).recording?.discard();
  await store.remove(id).finally(() => release(id));
}

// The states of all but the current recording, the newest first.
export async function others() {
  const unstored = [...held.values()].flatMap(({ recording }) => recording?.state ?? []);
  const states = new Map([...(await store.list().catch(() => [])), ...unstored].map((state) => [state.id, state]));
  return [...states.values()]
    .filter(({ id, takes }) => id !== currentId.get() && takes.length)
    .sort((a, b) => b.created - a.created);
}

export const hasUnstoredText = () => [...held.values()].some(({ recording }) => recording?.unstored === "text");
