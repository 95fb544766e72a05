"""transformers in fp32 and llama.cpp's server, on the same checkpoint: greedy, one tile, nothing cached."""

import base64
import json
import socket
import subprocess
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

from benchmarks.vlm.runs import Run
from foretell.models.checkpoint import Checkpoint

_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class _Clock:
    """A streamer, which is given the prompt and then each token."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, tokens: object) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


class Transformers:
    def __init__(self, model: str, threads: int) -> None:
        folder, self._threads = Checkpoint(model).folder, threads
        self._processor = AutoProcessor.from_pretrained(folder, do_image_splitting=False)
        self._model = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
        for parameter in self._model.parameters():
            parameter.data = parameter.data.clone()  # in memory, and aligned

    def ask(self, path: Path, prompt: str, tokens: int) -> Run:
        before = torch.get_num_threads()
        torch.set_num_threads(self._threads)
        began, clock = time.perf_counter(), _Clock()
        content = [{"type": "image"}, {"type": "text", "text": prompt}]
        text = self._processor.apply_chat_template(
            [{"role": "user", "content": content}], add_generation_prompt=True
        )
        inputs = self._processor(text=text, images=[Image.open(path).convert("RGB")], return_tensors="pt")
        if inputs["pixel_values"].shape[1] != 1:
            raise RuntimeError("transformers cut the picture into more than one tile")
        output = self._model.generate(**inputs, max_new_tokens=tokens, do_sample=False, streamer=clock)
        torch.set_num_threads(before)
        answer = self._processor.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
        later = len(clock.times) - 2  # the first token comes with the prompt's pass
        return Run(answer.strip(), later, later, clock.times[-1] - clock.times[1], clock.times[1] - began)


class LlamaCpp:
    def __init__(self, port: int) -> None:
        self._address = f"http://127.0.0.1:{port}"

    def call(self, route: str, body: object = None) -> Any:
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(self._address + route, data, {"Content-Type": "application/json"})
        with _DIRECT.open(request) as reply:
            return json.load(reply)

    def ask(self, path: Path, prompt: str, tokens: int) -> Run:
        """The times are the server's own. It reads even a single tile twice, so its first token is late."""
        url = "data:image/jpeg;base64," + base64.b64encode(path.read_bytes()).decode()
        content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": prompt}]
        body = {"messages": [{"role": "user", "content": content}], "max_tokens": tokens}
        reply = self.call(
            "/v1/chat/completions", body | {"temperature": 0, "top_k": 1, "cache_prompt": False}
        )
        timings, text = reply["timings"], reply["choices"][0]["message"]["content"]
        if timings["prompt_n"] > 192:
            raise RuntimeError(f"llama.cpp read {timings['prompt_n']} tokens, which is more than two tiles")
        count = timings["predicted_n"]
        return Run(text.strip(), count, count, timings["predicted_ms"] / 1000, timings["prompt_ms"] / 1000)


@contextmanager
def llama_cpp(program: Path, model: Path, projector: Path, threads: int) -> Iterator[LlamaCpp]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [program, "-m", model, "--mmproj", projector, "-t", str(threads), "-c", "1024", "-np", "1"]
    command += ["--host", "127.0.0.1", "--port", str(port), "--offline", "--no-webui", "--cache-ram", "0"]
    with TemporaryFile("w+") as log, subprocess.Popen(command, stdout=log, stderr=log) as server:
        try:
            peer = LlamaCpp(port)
            while True:
                try:
                    peer.call("/health")
                    break
                except OSError:
                    if server.poll() is not None:
                        log.seek(0)
                        raise RuntimeError(f"{program} ended:\n{log.read()}") from None
                    time.sleep(0.2)
            yield peer
        finally:
            server.terminate()
