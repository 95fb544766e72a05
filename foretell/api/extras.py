"""A clear error, in place of a failed import, when an optional part is not installed."""

from importlib.util import find_spec

from foretell.api.errors import UnavailableError

# Several, since an environment may have torch for other reasons.
_MODEL_STACK = ("torch", "onnxruntime", "huggingface_hub", "safetensors", "tokenizers")


def require_extra(extra: str, purpose: str, *modules: str) -> None:
    """Check that these modules of an extra are installed, without importing them."""
    for module in modules:
        if find_spec(module) is None:
            raise UnavailableError(
                f"{purpose} needs {module}: install the extra foretell[{extra}]"
                f" (in a checkout, pip install '.[{extra}]')"
            )


def require_server_extra(purpose: str, *more_modules: str) -> None:
    require_extra("server", purpose, *_MODEL_STACK, *more_modules)
