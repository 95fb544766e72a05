"""Run the vision-language benchmarks on a quiet machine."""

import argparse
import os
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from benchmarks.vlm import compression, quality, receipts, speed, structured, video
from benchmarks.vlm.corpus import PROMPTS, read_photos, spread
from benchmarks.vlm.peers import Transformers, llama_cpp
from foretell import DescribeOptions, Describer, ModelOptions
from foretell.api.modalities import VLM

SUITES = ("speed", "json", "video", "reuse", "lamp", "compression", "tiles", "curve", "receipts")


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.vlm", description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"any of {', '.join(SUITES)}; all by default")
    parser.add_argument("--model", default=VLM.default_model)
    parser.add_argument("--draft", help="a trained file")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--data", type=Path, default=os.environ.get("FORETELL_DATA"), help="or FORETELL_DATA")
    parser.add_argument("--pictures", type=int, help="this many of images-eval instead of all")
    parser.add_argument(
        "--few", type=int, default=12, help="receipts, and pictures for the slower comparisons"
    )
    parser.add_argument("--receipts", type=Path, help="the data folder of ICDAR-2019-SROIE")
    parser.add_argument("--tokens", type=int, default=96, help="the most in an answer")
    parser.add_argument("--tiles", type=int, default=5, help="for `compression` and `curve`")
    parser.add_argument(
        "--llama-cpp",
        nargs=3,
        type=Path,
        metavar=("SERVER", "GGUF", "MMPROJ"),
        help="compare with llama-server too",
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.suites) - set(SUITES):
        parser.error(f"unknown suites: {', '.join(sorted(unknown))}")
    if "receipts" in arguments.suites and arguments.receipts is None:
        parser.error("name the data folder of ICDAR-2019-SROIE with --receipts")
    if arguments.data is None:
        parser.error("name the folder that holds images-eval and video with --data or FORETELL_DATA")
    return arguments


def main() -> None:
    arguments = _parse()
    suites, threads = set(arguments.suites or SUITES), arguments.threads
    model = ModelOptions(model=arguments.model, drafter=arguments.draft, device="cpu", threads=threads)
    options = DescribeOptions(max_tokens=arguments.tokens, tiles=1)
    photos = spread(read_photos(arguments.data / "images-eval"), arguments.pictures)
    videos = sorted((arguments.data / "video").glob("*.mp4"))
    bills = spread(receipts.read_receipts(arguments.receipts), arguments.few) if arguments.receipts else []
    with Describer(model) as describer:
        print(describer.info)
        if "speed" in suites:
            with ExitStack() as stack:
                peers: dict[str, speed.Peer] = {"transformers": Transformers(arguments.model, threads).ask}
                if arguments.llama_cpp:
                    peers["llama.cpp"] = stack.enter_context(llama_cpp(*arguments.llama_cpp, threads)).ask
                for peer in peers.values():
                    peer(photos[0].path, "Hello", 3)
                describer.describe(photos[0].path, options=replace(options, max_tokens=3))
                speed.compare(describer, photos, options, peers, arguments.few)
        if "json" in suites:
            structured.compare(describer, [photo.path for photo in photos], [bill.path for bill in bills])
        if "video" in suites:
            video.drafting(describer, videos, replace(options, max_tokens=speed.LONG))
        if "reuse" in suites:
            video.reuse(describer, videos, options)
        if "lamp" in suites:
            video.lamps(videos[0])
        if "compression" in suites:
            tiled = [[photo.path] for photo in spread(photos, arguments.few)]
            several = replace(options, tiles=arguments.tiles)
            compression.compare(describer, f"{arguments.tiles} tiles", tiled, PROMPTS["description"], several)
            runs = [frames[:4] for path in videos if len(frames := video.changed_frames(path)) >= 4]
            compression.compare(describer, "4 frames", runs, "Describe these frames in detail.", options)
        if "tiles" in suites:
            quality.default_tiles(describer, photos, options)
        if "receipts" in suites and bills:
            receipts.compare(describer, bills)
        if "curve" in suites:
            quality.curve(describer, photos, options, arguments.tiles)


if __name__ == "__main__":
    main()
