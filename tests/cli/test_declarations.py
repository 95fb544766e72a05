"""An option's flag, validation, wire conversion and reference all follow from its one declaration."""

import json
import os
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

from google.protobuf.descriptor_pb2 import FieldDescriptorProto, FileDescriptorProto

from foretell.api.v1 import speech_pb2

ROOT = Path(__file__).parents[2]

DECLARATION = '    patience: float = option(1.0, "Of beam search.", ge=0, le=4)\n'

# It runs the command against a server that decodes the options as the real one does.
PROGRAM = """
import concurrent.futures, contextlib, io, json, runpy, sys
import grpc
from foretell import Done, Stats, TranscribeOptions
from foretell.api import wire
from foretell.api.v1 import speech_pb2, speech_pb2_grpc
from foretell.cli.app import run

received = []

class Server(speech_pb2_grpc.SpeechServiceServicer):
    def StreamTranscribe(self, requests, context):
        received.append(wire.decode(TranscribeOptions, next(requests).config.options).patience)
        context.send_initial_metadata(((wire.OPEN_KEY, "1"),))
        list(requests)
        yield wire.encode_oneof(speech_pb2.StreamTranscribeResponse, Done(duration=0, stats=Stats()))

server = grpc.server(concurrent.futures.ThreadPoolExecutor(1))
speech_pb2_grpc.add_SpeechServiceServicer_to_server(Server(), server)
address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
server.start()
sample, printed, statuses = sys.argv[1], io.StringIO(), []
for flags in ([], ["--patience", "2.5"], ["--patience", "0"], ["--patience", "5"], ["--help"]):
    sys.argv = ["foretell", "transcribe", sample, "--server", address, *flags]
    with contextlib.redirect_stdout(printed), contextlib.redirect_stderr(printed):
        try:
            run()
        except SystemExit as ending:
            statuses.append(ending.code)
server.stop(None)
reference = runpy.run_path("docs/generate.py")["render"]("<!-- flags: transcribe -->\\n<!-- end -->")
print(json.dumps([received, statuses, printed.getvalue(), reference]))
"""


def test_a_new_request_option_needs_only_its_declaration_and_its_proto_field(tmp_path):
    skipped = shutil.ignore_patterns("*.safetensors", "__pycache__", "*.png", "*.jpg")
    for folder in ("foretell", "docs"):
        shutil.copytree(ROOT / folder, tmp_path / folder, ignore=skipped)

    source = tmp_path / "foretell/api/options.py"
    source.write_text(source.read_text().replace("    task: Task =", DECLARATION + "    task: Task ="))

    # What `make proto` makes of `optional double patience = 99;`
    proto = FileDescriptorProto.FromString(speech_pb2.DESCRIPTOR.serialized_pb)
    (message,) = (each for each in proto.message_type if each.name == "TranscribeOptions")
    field = {"type": FieldDescriptorProto.TYPE_DOUBLE, "label": FieldDescriptorProto.LABEL_OPTIONAL}
    message.field.add(
        name="patience", number=99, proto3_optional=True, oneof_index=len(message.oneof_decl), **field
    )
    message.oneof_decl.add(name="_patience")
    stub = tmp_path / "foretell/api/v1/speech_pb2.py"
    call = f"AddSerializedFile({proto.SerializeToString()!r})"
    stub.write_text(re.sub(r"AddSerializedFile\(.*\)", lambda _: call, stub.read_text()))

    command = [sys.executable, "-c", PROGRAM, ROOT / "examples/sample.ogg"]
    environment = {**os.environ, "PYTHONPATH": str(tmp_path)}
    result = subprocess.run(
        command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=120
    )
    assert result.returncode == 0, result.stderr
    received, statuses, printed, reference = json.loads(result.stdout)
    assert (received, statuses) == ([1, 2.5, 0], [0, 0, 0, 2, 0])
    assert "error: --patience must be between 0 and 4, not 5.0" in printed
    assert re.search(r"--patience \S+ +Of beam search. \[default: 1.0\]", printed)
    assert "| `--patience X` | 1.0 | 0 to 4 | Of beam search. |" in reference


def test_the_reference_is_up_to_date():
    generator = runpy.run_path(str(ROOT / "docs/generate.py"))
    for page in generator["PAGES"]:
        text = page.read_text("utf-8")
        assert "<!-- end -->" in text
        assert generator["render"](text) == text, "run `make docs`"
