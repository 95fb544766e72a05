"""The gateway's uploads, with no server behind it."""

import asyncio
import errno
import tempfile
from unittest import mock

import httpx2

from foretell.services.edge import routes


def test_an_upload_that_needs_a_full_disk_may_be_tried_again(monkeypatch):
    async def upload():
        transport = httpx2.ASGITransport(routes.create(mock.Mock(), mock.Mock()))
        async with httpx2.AsyncClient(transport=transport, base_url="http://localhost") as http:
            return await http.post("/v1/audio/transcriptions", files={"file": bytes(2 << 20)})

    monkeypatch.setattr(tempfile, "TemporaryFile", mock.Mock(side_effect=OSError(errno.ENOSPC, "No space")))
    reply = asyncio.run(upload())
    assert reply.status_code == 503
    assert reply.json()["error"]["message"] == "the server cannot store the upload: No space"
