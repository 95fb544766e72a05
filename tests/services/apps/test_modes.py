"""The modes that a server's own options choose, over gRPC."""

from foretell import Client, HotWord, ModelOptions, TranscribeOptions
from foretell.services.config import ServerOptions
from foretell.services.launcher import launch
from tests.speech import CTC, LANGUAGE_MODEL, PCM, finals, load, pcm, results


def test_streaming_ctc_with_fusion_and_hot_words_gives_the_in_process_finals():
    model = ModelOptions(model=CTC, language_model=LANGUAGE_MODEL, device="cpu")
    options = TranscribeOptions(hot_words=(HotWord("Greenfields", 2),), fusion_seconds=600, words=True)
    with (
        launch(ServerOptions(grpc_port=0, http_port=0, model=model)) as server,
        Client(server.grpc_address) as client,
    ):
        served = finals(client.stream([pcm(3.4, 7.8)], PCM, options))
    local = load(CTC, language_model=LANGUAGE_MODEL).stream([pcm(3.4, 7.8)], PCM, options)
    assert results(served) == results(local)
    assert "GREENFIELDS" in served[0].text
    assert served[0].stats.lossy == ("fusion", "hot_words")
