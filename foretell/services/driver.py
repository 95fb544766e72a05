"""The process that owns Ray. Only the launcher runs it, in the environment that Ray needs."""

import importlib
import json
import logging
import os
import shutil
import sys
import threading
from pathlib import Path

from foretell.api.options import ModelOptions
from foretell.services import notices, patches, processes
from foretell.services.config import LOOPBACK, ServerOptions

# Only batches above 100 kB pass through the store, and each is dropped as soon as it is read.
_OBJECT_STORE_BYTES = 256 << 20


def _deploy(options: ServerOptions, folder: Path, proxy_ports: tuple[int, int]) -> None:
    import ray
    from ray import serve

    from foretell.services import edge

    patches.prepare_driver()
    ray.init(
        address="local",
        num_cpus=len(options.applications),
        resources={"TPU": 0},  # Finding a TPU would make Ray ask a metadata server about it.
        object_store_memory=_OBJECT_STORE_BYTES,
        include_dashboard=False,
        log_to_driver=False,
        runtime_env={"worker_process_setup_hook": f"{patches.__name__}.prepare_worker"},
        _temp_dir=str(folder),
    )
    grpc_port, http_port = proxy_ports
    logging_config = {"log_level": logging.WARNING, "enable_access_log": False}
    serve.start(
        http_options={"host": LOOPBACK, "port": http_port},
        grpc_options={
            "port": grpc_port,
            "grpc_servicer_functions": ["foretell.services.tunnel.add_to_server"],
            "enable_reflection": False,
        },
        logging_config=logging_config,
    )
    # Serve's proxy routes gRPC only to applications that have an HTTP prefix.
    targets = []
    for name, path in options.applications.items():
        application = importlib.import_module(path).build(options.model_of(name))
        targets.append(serve.RunTarget(application, name, f"/{name}", logging_config))
    serve.run_many([*targets, serve.RunTarget(edge.build(options, grpc_port), "edge", None, logging_config)])


def _stop_with_launcher(folder: Path) -> None:
    """The launcher holds the other end of standard input, which closes when it stops or dies."""
    while os.read(sys.stdin.fileno(), 1):
        pass
    processes.kill_session(os.getpid())
    processes.reap_children()
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(0)  # Ray's exit handlers would wait for the processes that were just killed.


def main() -> None:
    plan = json.loads(sys.argv[1])
    folder = Path(plan["folder"])
    models = {name: ModelOptions(**fields) for name, fields in plan["options"]["model"].items()}
    options = ServerOptions(**{**plan["options"], "model": models})
    processes.adopt_orphans()
    watcher = threading.Thread(target=_stop_with_launcher, args=(folder,), daemon=True)
    watcher.start()
    notices.publish()
    with notices.fatal_errors():
        _deploy(options, folder, plan["proxy_ports"])
    notices.announce_ready()
    watcher.join()


if __name__ == "__main__":
    main()
