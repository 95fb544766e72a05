"""The environment that keeps Ray private and quiet. Ray reads most of it as it is imported."""

import os
import site
from pathlib import Path

from foretell.services.runtime import notices

# These keep Ray on this machine, so they override the user's own.
_FIXED = {
    # Despite its name it applies to Linux too. It is the only way to a loopback node address, and it
    # skips the search for a route to a public DNS server. A cluster's nodes state their addresses.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    # Under `uv run`, Ray would rebuild the environment for each worker.
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    # These modes open more ports on every interface.
    "RAY_SERVE_ENABLE_DIRECT_INGRESS": "0",
    "RAY_SERVE_ENABLE_HA_PROXY": "0",
    # Ray's compiled servers would describe their methods to callers without the token.
    "GRPC_CPP_EXPERIMENTAL_DISABLE_REFLECTION": "true",
    # A head node would serve its dashboard's metrics to anyone. It carries on if it cannot bind the port.
    "DASHBOARD_METRIC_PORT": "-1",
}

# Ray's inner ports unpickle what they are sent, so they keep Ray's default: a fresh token, or a cluster's.
_REMOVED = (
    "RAY_AUTH_MODE",
    "RAY_AUTH_TOKEN",
    "RAY_AUTH_TOKEN_PATH",
    "RAY_ADDRESS",
    "RAY_USE_TLS",
    "FORETELL_API_KEY",
)

_DEFAULTS = {
    # `--device cuda:1` means the same card as it does in process.
    "RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1",
    # glibc would keep up to eight heaps a core for the threads of calls, and trims only the first in full.
    "MALLOC_ARENA_MAX": "1",
    # Ray runs workers, and so the model, at a low priority.
    "RAY_worker_niceness": "0",
    # Replicas have an environment of their own, so a prestarted worker would not be used.
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    # Serve runs gRPC on a replica's first event loop, and gRPC logs errors if a second one uses it too.
    "RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD": "0",
    # Book-keeping for a dashboard that is not running.
    "RAY_enable_metrics_collection": "0",
    "RAY_task_events_report_interval_ms": "0",
    "RAY_event_stats": "0",
    # Tickers sized for large clusters that change quickly. Here they take time from the model.
    "RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "0.5",
    "RAY_SERVE_METRICS_EXPORT_INTERVAL_MS": "10000",
    "RAY_raylet_report_resources_period_milliseconds": "1000",
    "RAY_raylet_check_gc_period_milliseconds": "1000",
    "RAY_memory_monitor_refresh_ms": "2000",
    "REPORTER_UPDATE_INTERVAL_MS": "60000",
    # Logs are for diagnosis, and go when the server stops.
    "RAY_ROTATION_MAX_BYTES": str(16 << 20),
    "RAY_ROTATION_BACKUP_COUNT": "1",
}


def prepare(folder: Path, token: str | None = None) -> dict[str, str]:
    """Make a private home in `folder` and return the environment for Ray's processes."""
    # Ray probes cloud metadata addresses at start, usage statistics or not, unless this file is in
    # its home. A private home also keeps Ray's token out of the user's.
    home = folder / "home"
    home.mkdir(mode=0o700)
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    if token:
        (home / ".ray").mkdir()
        (home / ".ray" / "auth_token").write_text(token)

    # What is found through the home folder must stay where it was.
    cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser()
    pinned: dict[str, str | Path] = {
        "XDG_CACHE_HOME": cache,
        "HF_HOME": cache / "huggingface",
        "TRITON_CACHE_DIR": Path(os.environ.get("TRITON_HOME") or "~") / ".triton" / "cache",
        "PYTHONUSERBASE": site.getuserbase(),
    }
    pinned |= {name: os.environ[name] for name in (*pinned, "HF_HUB_CACHE") if os.environ.get(name)}
    return {
        **_DEFAULTS,
        **{name: value for name, value in os.environ.items() if name not in _REMOVED},
        **{name: str(Path(path).expanduser()) for name, path in pinned.items()},
        **_FIXED,
        **({"RAY_AUTH_MODE": "token"} if token else {}),
        "HOME": str(home),
        "USERPROFILE": str(home),
        # Whatever Ray keeps in its default folder would be in /tmp/ray, which any user can create first.
        "RAY_TMPDIR": str(folder),
        notices.PATH_VARIABLE: str(folder / "notices.jsonl"),
    }
