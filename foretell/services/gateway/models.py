"""The gateway's way to the applications."""

from collections.abc import Awaitable, Callable, Collection
from dataclasses import dataclass

from starlette.requests import HTTPConnection

from foretell.api.errors import UnavailableError
from foretell.client.aio import AsyncClient
from foretell.services.tunnel import About

_PIPELINES = {
    "asr": "speech recognition",
    "vlm": "the vision-language model",
    "vla": "the robot policy",
    "tts": "speech generation",
}


class NotServedError(UnavailableError):
    """The application is not part of this server, so trying again will not help."""


@dataclass(frozen=True)
class Models:
    applications: Collection[str]
    inner: AsyncClient
    known: Callable[[str], Awaitable[About | None]]

    def client(self, application: str, connection: HTTPConnection) -> AsyncClient:
        self._check(application)
        return self.inner

    async def about(self, application: str) -> About:
        self._check(application)
        if (about := await self.known(application)) is None:
            raise UnavailableError("the model is not ready; try again later")
        return about

    def _check(self, application: str) -> None:
        if application not in self.applications:
            raise NotServedError(
                f"{_PIPELINES[application]} is not running here; `foretell serve {application}` starts it"
            )


def models_of(connection: HTTPConnection) -> Models:
    models: Models = connection.app.state.models
    return models
