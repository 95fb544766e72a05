// The camera, from its opening until it is closed.

import { closeDevice, openDevice } from "../shared/devices.js";
import { sleep } from "../shared/dom.js";
import { draw, snapshot } from "./picture.js";

const BLACK = 24; // of 255
const DARK_MS = 3000; // A view that is black for this long is taken to be a dark room.
const NO_FRAME_MS = 10_000;

export class Camera {
  #video;
  #stream;
  #closing = new AbortController();

  // `onEnded` is called if the device goes away. `ready` resolves once there is a real frame.
  constructor(video, onEnded) {
    this.#video = video;
    this.ready = this.#open(onEnded);
  }

  async #open(onEnded) {
    const { signal } = this.#closing;
    this.#stream = await openDevice("camera", { video: { facingMode: "environment", width: { ideal: 1280 } } });
    if (signal.aborted) closeDevice(this.#stream);
    signal.throwIfAborted();
    this.#stream.getVideoTracks()[0].addEventListener("ended", onEnded);
    this.#video.srcObject = this.#stream;
    this.#video.play().catch(() => {}); // A failure shows below, as a camera with no frame.
    // A camera's first frames are black, until it has set its exposure.
    for (const began = performance.now(); ; ) {
      await sleep(50);
      signal.throwIfAborted();
      const waited = performance.now() - began;
      if (this.#video.readyState >= HTMLMediaElement.HAVE_CURRENT_DATA) {
        const lit = draw(this.#video, 32, 32).pixels.some((value, index) => index % 4 < 3 && value > BLACK);
        if (lit || waited > DARK_MS) return;
      } else if (waited > NO_FRAME_MS) throw new Error("The camera gives no picture. Another program may be using it.");
    }
  }

  async frame() {
    await this.ready;
    this.#closing.signal.throwIfAborted();
    return snapshot(this.#video, this.#video.videoWidth, this.#video.videoHeight);
  }

  close() {
    this.#closing.abort();
    closeDevice(this.#stream);
    this.#video.srcObject = null;
  }
}
