"""openpi's WebSocket protocol and OpenVLA's `POST /act`. Neither marks episodes: each call stands alone."""

import json
import re
import time
from collections.abc import AsyncGenerator, Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

import numpy as np
from fastapi import APIRouter, Request, WebSocket
from pydantic import TypeAdapter, ValidationError
from starlette.datastructures import QueryParams

from foretell.api.control import ControlOptions, Observation
from foretell.api.errors import InputError
from foretell.services.adapters import arrays
from foretell.services.adapters.errors import FieldError
from foretell.services.adapters.models import models_of
from foretell.services.adapters.transport import JSON, Reply, accepted, loads, receive
from foretell.services.config import ObservationKeys

router = APIRouter()

_OPTIONS = TypeAdapter(ControlOptions)
_INTERNAL_ERROR = 1011  # openpi's close code for every error
_CAMERA = "camera."
_HINT = "[vla.observation] in the server's configuration maps keys, and gives a default instruction"


class Keys:
    """Where a message keeps each part of an observation. The URL's query overrides the server's keys.

    The query may also set options.
    """

    def __init__(self, query: Mapping[str, str], cameras: Sequence[str], configured: ObservationKeys) -> None:
        fields: dict[str, Any] = dict(query)
        self._cameras = cameras
        self._prompt, self._instruction = (
            fields.pop("prompt", configured.prompt),
            configured.default_instruction,
        )
        self._state = fields.pop("state").split(",") if "state" in fields else configured.state
        named = {key.removeprefix(_CAMERA): fields.pop(key) for key in query if key.startswith(_CAMERA)}
        self._named = configured.cameras | named if cameras else named or configured.cameras
        if cameras and (unknown := self._named.keys() - cameras):
            raise InputError(
                f"a key is given for the camera {min(unknown)!r}; the policy has {list(cameras)}"
            )
        declared = ControlOptions.declared()
        for name in fields:
            if name not in declared:
                raise FieldError(name, "there is no such option")
            if declared[name].is_tuple:
                fields[name] = fields[name].split(",")
        try:
            self.options = _OPTIONS.validate_python({**fields, "explicit": [*fields]})
        except ValidationError as error:
            first = error.errors()[0]
            raise FieldError(str((*first["loc"], "the query")[0]), first["msg"]) from None

    def read(self, message: Mapping[Any, Any]) -> Observation:
        flat = dict(_flattened(message))

        def find(name: str) -> list[str]:
            return [key for key in flat if key.rpartition("/")[2] == name][:1]

        def get(key: str) -> Any:
            if key not in flat:
                raise InputError(f"the observation has no {key!r}; it has {sorted(flat)}. {_HINT}")
            return flat[key]

        images = {}
        for place, camera in enumerate(self._cameras or self._named or ["image"]):
            usual = [key for name in ("image", "wrist_image")[place : place + 1] for key in find(name)]
            key = self._named.get(camera) or (*find(camera), *usual, camera)[0]
            images[camera] = _picture(key, get(key))
        key = self._prompt or (*find("prompt"), *find("instruction"), "prompt")[0]
        prompt = get(key) if key in flat or self._instruction is None else self._instruction
        try:
            parts = [np.asarray(get(key), np.float64).ravel() for key in self._state or find("state")]
            prompt = prompt.decode() if isinstance(prompt, bytes) else prompt
        except InputError:
            raise
        except (TypeError, ValueError, OverflowError):
            raise InputError("the state must be numbers, and the prompt text") from None
        return Observation(images, prompt, np.concatenate([[], *parts]))  # type: ignore[arg-type]


def _flattened(message: Mapping[Any, Any]) -> Iterator[tuple[str, Any]]:
    """One level of nesting, such as ALOHA's `images`, reads as `images/NAME`."""
    for key, value in message.items():
        if isinstance(value, dict):
            yield from ((f"{key}/{name}", item) for name, item in value.items())
        else:
            yield str(key), value


def _picture(key: str, value: object) -> np.ndarray:
    if isinstance(value, np.ndarray) and value.dtype == np.uint8 and value.ndim == 3:
        if value.shape[2] == 3:
            return value
        if value.shape[0] == 3:
            return value.transpose(1, 2, 0)
    found = f"{value.dtype} {list(value.shape)}" if isinstance(value, np.ndarray) else type(value).__name__
    raise InputError(
        f"{key!r} must be a uint8 array of [height, width, 3] or [3, height, width], not {found}"
    )


@router.websocket("/")
async def openpi(socket: WebSocket) -> None:
    async def report(error: dict[str, Any]) -> None:
        await socket.send_text(error["message"])

    async with accepted(socket, report, _INTERNAL_ERROR):
        models, timing = models_of(socket), dict[str, float]()
        about, client = await models.about("vla"), models.client("vla", socket)
        # openpi's client appends its port to the whole URL, and its examples always give it one.
        query = QueryParams(re.sub(r":\d+$", "", socket.url.query))
        keys = Keys(query, about.cameras, models.observation)
        await socket.send_bytes(arrays.pack({"model": about.model, "cameras": about.cameras}))
        while True:
            data, began = await receive(socket), time.perf_counter()
            if isinstance(data, str):
                raise InputError("an observation must be a binary message")
            chunk = await client.act(keys.read(arrays.unpack(data)), keys.options)
            timing["infer_ms"] = 1000 * (time.perf_counter() - began)
            reply = {
                "actions": np.array(chunk.actions),
                "server_timing": timing,
                "stats": asdict(chunk.stats),
            }
            await socket.send_bytes(arrays.pack(reply))
            timing["prev_total_ms"] = 1000 * (time.perf_counter() - began)


@router.post("/act")
async def openvla(request: Request) -> Reply:
    models = models_of(request)
    keys = Keys(request.query_params, (await models.about("vla")).cameras, models.observation)
    fields = loads(await request.body(), object_hook=arrays.from_json)
    if twice := isinstance(fields.get("encoded"), str):
        fields = loads(fields["encoded"], object_hook=arrays.from_json)
    observation, options = keys.read(fields), keys.options
    if (norm_key := fields.get("unnorm_key")) is not None:
        options = replace(options, norm_key=norm_key)

    async def act() -> AsyncGenerator[str, None]:
        """Its clients expect one action, unless the query asks for a chunk."""
        chunk = await models.client("vla", request).act(
            observation, replace(options, horizon=options.horizon or 1)
        )
        text = json.dumps(arrays.to_json(np.array(chunk.actions if options.horizon else chunk.actions[0])))
        yield json.dumps(text) if twice else text

    return Reply(act(), JSON)
