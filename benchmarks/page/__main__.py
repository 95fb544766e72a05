"""Caption a talk in a real browser, through dropped connections, a reload and a restart of the server.

`hour` speaks tones faster than real time, to a stand-in recognizer. `speech` plays real speech in real time,
to the default model. It needs Chromium, since the stand-in for a sound card in Firefox keeps poor time.
"""

import argparse
import os
from pathlib import Path

from benchmarks.page import browsers, hour, speech


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.page", description=__doc__)
    parser.add_argument("suite", choices=("hour", "speech"))
    parser.add_argument("--browser", choices=browsers.PROGRAMS, default="chromium")
    parser.add_argument("--minutes", type=float, help="60 for `hour`, and 2.5 for `speech`")
    parser.add_argument(
        "--data", type=Path, default=os.environ.get("FORETELL_DATA"), help="holds speech-eval"
    )
    arguments = parser.parse_args()
    if arguments.suite == "speech" and arguments.data is None:
        parser.error("give --data, or set FORETELL_DATA")
    with browsers.launch(arguments.browser) as browser:
        print(arguments.browser, browser.driver.capabilities["browserVersion"])
        if arguments.suite == "hour":
            hour.measure(browser, 60 * (arguments.minutes or 60))
        else:
            speech.measure(browser, arguments.data / "speech-eval", 60 * (arguments.minutes or 2.5))


if __name__ == "__main__":
    main()
