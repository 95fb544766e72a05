"""A clear error, in place of a failed import, when an optional part is not installed."""

from importlib.util import find_spec

from foretell.api.errors import UnavailableError

# Several, since an environment may have torch for other reasons.
_MODEL_STACK = ("torch", "onnxruntime", "huggingface_hub", "safetensors", "tokenizers")


def require_server_extra(purpose: str, *more_modules: str) -> None:
    """Check that the extra `server` is installed, without importing any of it."""
    for module in (*_MODEL_STACK, *more_modules):
        if find_spec(module) is None:
            raise UnavailableError(
                f"{purpose} needs {module}: install the extra foretell[server]"
                " (in a checkout, pip install '.[server]')"
            )


def require_sim_extra(purpose: str, module: str = "metaworld") -> None:
    if find_spec(module) is None:
        raise UnavailableError(
            f"{purpose} needs {module}: install the extra foretell[sim] (in a checkout, pip install '.[sim]')"
        )
