"""`/v1/models`."""

import time
from typing import Any

from fastapi import APIRouter, Request

from foretell.services.adapters.models import NotServedError, models_of
from foretell.services.hop import About

router = APIRouter()

_STARTED = int(time.time())
_ALIASES = {"asr": ("whisper", "transcribe"), "tts": ("tts",), "vlm": ("gpt",)}
"""Parts of OpenAI's names. The first application that matches is the one that the name stands for."""


def _entry(about: About) -> dict[str, Any]:
    fields = {"id": about.model, "object": "model", "created": _STARTED, "owned_by": "foretell"}
    ours = {"application": about.application, "voices": about.voices, "final_model": about.final_model}
    return fields | {name: value for name, value in ours.items() if value}


async def _served(request: Request) -> list[About]:
    models = models_of(request)
    return [await models.about(name) for name in models.applications]


@router.get("/v1/models")
async def models(request: Request) -> dict[str, Any]:
    return {"object": "list", "data": [*map(_entry, await _served(request))]}


@router.get("/v1/models/{name:path}")
async def model(request: Request, name: str) -> dict[str, Any]:
    served = await _served(request)
    meant = next((kind for kind, parts in _ALIASES.items() if any(part in name for part in parts)), None)
    for about in sorted(served, key=lambda about: about.model != name):
        if about.model == name or about.application == meant:
            return _entry(about)
    raise NotServedError(f"there is no model {name!r}; /v1/models lists those that are served")
