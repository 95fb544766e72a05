"""One round of benchmarks/serving's soak."""

from benchmarks.serving import soak
from tests.speech import pcm, wav


def test_cancellations_and_bad_input_harm_no_stream_and_leave_no_memory_held(server, tmp_path):
    (tmp_path / "a.wav").write_bytes(wav(pcm(end=3.5)))
    result = soak.run(server, [tmp_path / "a.wav"], 3, ["Open."])
    assert (result["errors"], len(result["rounds"])) == ([], 7)
    assert result["kv_rows"] == dict.fromkeys(("asr", "vlm", "vla", "tts"), 0)
