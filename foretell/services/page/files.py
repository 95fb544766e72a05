"""The page's static files. A section keeps its markup, style and scripts in a folder of its own."""

import re
from collections.abc import Awaitable, Callable
from pathlib import Path

from fastapi import APIRouter, Request, Response

router = APIRouter()

_FOLDER = Path(__file__).with_name("static")
_PAGES = {"/": "index.html", "/overlay": "overlay/index.html"}
_INCLUDE = re.compile(r"<!-- include (\S+) -->")
_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data: blob:; media-src 'self' blob:;"
    " base-uri 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-cache",
}


def _read(name: str) -> str:
    return _INCLUDE.sub(lambda match: _read(match[1]), (_FOLDER / name).read_text("utf-8"))


def _serving(name: str) -> Callable[[Request], Awaitable[Response]]:
    content = _read(name).encode()

    async def get(request: Request) -> Response:
        return Response(content, headers=_HEADERS, media_type=_TYPES[Path(name).suffix])

    return get


_ASSETS = [
    f.relative_to(_FOLDER).as_posix() for f in _FOLDER.rglob("*") if f.suffix in _TYPES.keys() - {".html"}
]
for _path, _name in (_PAGES | {f"/page/{name}": name for name in _ASSETS}).items():
    router.add_route(_path, _serving(_name))
