"""Start a server, caption the bundled sample at speaking pace, and shut down. `make demo` runs this."""

import subprocess
import sys
from pathlib import Path

from foretell import ForetellError
from foretell.services.config import ServerOptions
from foretell.services.launcher import launch

SAMPLE = Path(__file__).with_name("sample.ogg")


def main() -> int:
    print("Starting a server. The first start downloads the model.", file=sys.stderr)
    with launch(ServerOptions(grpc_port=0, http_port=0)) as server:
        command = ["foretell", "transcribe", str(SAMPLE), "--realtime", "--server", server.grpc_address]
        print("$", *command, file=sys.stderr)
        return subprocess.run([sys.executable, "-m", *command]).returncode


if __name__ == "__main__":
    try:
        sys.exit(main())
    except ForetellError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
