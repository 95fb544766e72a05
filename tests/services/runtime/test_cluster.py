"""A head and a worker, in namespaces with no route out, with deploy/serve.yaml run as it is."""

import json
import subprocess
import sys

import pytest

from tests.services.harness import MODEL, ROOT, need_programs
from tests.speech import SENTENCES, load, spoken


@pytest.mark.skipif(sys.platform != "linux", reason="this test needs network namespaces")
def test_streams_run_on_both_nodes_and_outlive_the_worker():
    from benchmarks.serving.cluster import UNSHARE

    need_programs("unshare", "nsenter", "ip", "ss")
    if subprocess.run([*UNSHARE, "ip", "link", "add", "type", "veth"], capture_output=True).returncode:
        pytest.skip("this user may not join network namespaces")
    load(MODEL.model, MODEL.precision)  # so that it is cached
    command = [sys.executable, "-m", "benchmarks.serving.cluster", "--model", MODEL.model]
    run = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=290)
    assert run.returncode == 0, run.stderr
    result = json.loads(run.stdout)
    assert (result["strangers"], "6379" in result["exposed"]) == (False, True)
    assert not {"50051", "8000", "9000", "9001", "8265", "44227"} & set(result["exposed"])
    assert min(result["streams"].values()) > 0
    assert result["results"] == [result["expected"]] * 4
    assert spoken(*(text for text, _, _ in result["expected"])) == spoken(*SENTENCES)
