// The browser's database of recordings, their lines and their sound.

import { database, result } from "../shared/storage.js";

const STORES = { recordings: "id", lines: ["id", "index"], sound: ["id", "end"] }; // with their keys
const FREED_PIECES = 3000; // five minutes of the microphone's

const transact = database("foretell", STORES);

const between = (id, after = -1, upTo = Infinity) => IDBKeyRange.bound([id, after], [id, upTo], true);

export const list = () => transact("readonly", ({ recordings }) => result(recordings.getAll()));

export const load = (id) =>
  transact("readonly", ({ recordings, lines }) =>
    Promise.all([result(recordings.get(id)), result(lines.getAll(between(id)))]),
  );

// The pieces that end within a span of samples, and the next one, which may start within it.
export const soundOf = (id, from, to) =>
  transact("readonly", async ({ sound }) => {
    const requests = [sound.getAll(between(id, from, to)), sound.getAll(between(id, to), 1)];
    return (await Promise.all(requests.map(result))).flat();
  });

// All is written or nothing is, so the place that `state` says is captioned always agrees with the lines.
export const put = (state, changedLines, pieces) =>
  transact("readwrite", ({ recordings, lines, sound }) => {
    for (const piece of pieces) sound.put({ id: state.id, ...piece });
    for (const line of changedLines) lines.put({ id: state.id, ...line });
    recordings.put(state);
  });

export const remove = (id) =>
  transact("readwrite", ({ recordings, lines, sound }) => {
    recordings.delete(id);
    for (const store of [lines, sound]) store.delete(between(id));
  });

// Makes room, by deleting the oldest sound that already has its captions. Ids are in order of time.
export const freeSound = () =>
  transact("readwrite", async ({ recordings, sound }) => {
    for (const { id, captioned } of await result(recordings.getAll())) {
      const keys = await result(sound.getAllKeys(between(id, -1, captioned), FREED_PIECES));
      if (keys.length) return void sound.delete(between(id, -1, keys.at(-1)[1]));
    }
  });
