"""The gateway's way to the applications."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from starlette.requests import HTTPConnection

from foretell.api.defaults import RequestDefaults
from foretell.api.errors import UnavailableError
from foretell.api.modalities import MODALITIES
from foretell.client.client import AsyncClient
from foretell.services.config import ObservationKeys
from foretell.services.edge.pool import Pool
from foretell.services.hop import ID_KEY, About


class NotServedError(UnavailableError):
    """The application is not part of this server, so trying again will not help."""


@dataclass(frozen=True)
class Models:
    applications: Mapping[str, Pool]
    inner: AsyncClient
    key_digests: Sequence[str]
    defaults: Callable[[str], RequestDefaults]
    observation: ObservationKeys

    def client(self, application: str, connection: HTTPConnection) -> AsyncClient:
        """It passes the caller's own key on, for the replica to check."""
        self._check(application)
        client, state = copy.copy(self.inner), connection.state
        key = (("authorization", f"Bearer {state.key}"),) if self.key_digests else ()
        client._connection = replace(client._connection, metadata=((ID_KEY, state.request_id), *key))
        return client

    async def about(self, application: str) -> About:
        """As a replica last said."""
        self._check(application)
        about = self.applications[application].about or (await self.applications[application].wait())[0].about
        assert about is not None
        return about

    def _check(self, application: str) -> None:
        if application not in self.applications:
            title = MODALITIES[application].title
            raise NotServedError(f"{title} is not running here; `foretell serve {application}` starts it")


def models_of(connection: HTTPConnection) -> Models:
    models: Models = connection.app.state.models
    return models
