"""A server without Ray: the real gateway, front door and replicas' gRPC servers, all in this process."""

import asyncio
import importlib
import threading
from concurrent.futures import Future

from foretell.api.shutdown import Closeable
from foretell.client.client import AsyncClient
from foretell.services import access, ports
from foretell.services.adapters.models import Models
from foretell.services.config import LOOPBACK, Application, ServerOptions
from foretell.services.edge import gateway, routes
from foretell.services.edge.front_door import FrontDoor


class LocalServer(Closeable):
    """It starts in a fraction of a second, once its models are loaded. Its ports are free ones."""

    def __init__(self, options: ServerOptions) -> None:
        self._options, self._digests, self._port = options, access.read_digests(options.access), 0
        self.services = {}
        for name, module in options.applications.items():
            settings = options.model_of(name), options.scaling_of(name), options.limits, self._digests
            application = Application(
                name, *settings, options.defaults_of(name), observation=options.observation
            )
            self.services[name] = importlib.import_module(module).Service(application)
        self.start()

    def start(self) -> None:
        """After `close`, it takes the same HTTP port again, and remembers no stream."""
        started, self._stopping = Future[None](), threading.Event()
        self._thread = threading.Thread(target=asyncio.run, args=(self._serve(started),), daemon=True)
        self._thread.start()
        started.result(timeout=60)

    def close(self) -> None:
        """As a crash does, this cuts every connection with no last word."""
        self._stopping.set()
        self._thread.join()

    async def _serve(self, started: Future[None]) -> None:
        options, digests = self._options, self._digests
        contacts = {name: service.start(LOOPBACK) for name, service in self.services.items()}

        async def discover(name: str) -> list[tuple[str, str]]:
            return [contacts[name]]

        door = FrontDoor(options, digests, discover)
        async with AsyncClient(await door.start(f"{LOOPBACK}:0")) as inner:
            self.grpc_address = f"{LOOPBACK}:{door.port}"
            app = routes.create(
                Models(door.pools, inner, digests, options.defaults_of, options.observation), door
            )
            listener = ports.bind(LOOPBACK, self._port)
            self._port = listener.getsockname()[1]
            self.http_address = f"{LOOPBACK}:{self._port}"
            http = gateway.start(app, listener, options, digests)
            for pool in door.pools.values():
                await pool.wait(None)
            started.set_result(None)
            await asyncio.to_thread(self._stopping.wait)
            for listening in http.servers:
                listening.close()
            for connection in list(http.server_state.connections):
                connection.transport.abort()
            await http.finish(2)
            await door.stop(0)
        for service in self.services.values():
            service._server.stop(0).wait()
