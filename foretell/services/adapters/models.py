"""The gateway's way to the applications."""

import copy
from collections.abc import Awaitable, Callable, Collection, Sequence
from dataclasses import dataclass, replace

from starlette.requests import HTTPConnection

from foretell.api.defaults import RequestDefaults
from foretell.api.errors import UnavailableError
from foretell.api.modalities import MODALITIES
from foretell.client.client import AsyncClient
from foretell.services.tunnel import ID_KEY, About


class NotServedError(UnavailableError):
    """The application is not part of this server, so trying again will not help."""


@dataclass(frozen=True)
class Models:
    applications: Collection[str]
    inner: AsyncClient
    known: Callable[[str], Awaitable[About | None]]
    key_digests: Sequence[str]
    defaults: Callable[[str], RequestDefaults]

    def client(self, application: str, connection: HTTPConnection) -> AsyncClient:
        """It passes the caller's own key on, for the replica to check."""
        self._check(application)
        client, state = copy.copy(self.inner), connection.state
        key = (("authorization", f"Bearer {state.key}"),) if self.key_digests else ()
        client._connection = replace(client._connection, metadata=((ID_KEY, state.request_id), *key))
        return client

    async def about(self, application: str) -> About:
        self._check(application)
        if (about := await self.known(application)) is None:
            raise UnavailableError("the model is not ready; try again later")
        return about

    def _check(self, application: str) -> None:
        if application not in self.applications:
            title = MODALITIES[application].title
            raise NotServedError(f"{title} is not running here; `foretell serve {application}` starts it")


def models_of(connection: HTTPConnection) -> Models:
    models: Models = connection.app.state.models
    return models
