import re
import sys

from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from tokenizers.pre_tokenizers import WhitespaceSplit

from benchmarks.decoding.__main__ import main
from tests.tiny_llama import write_tiny_llama


def test_the_benchmark_prints_every_figure(tmp_path, monkeypatch, capsys):
    folder = write_tiny_llama(tmp_path, num_hidden_layers=1)
    tokenizer = Tokenizer(WordLevel({"?": 0, "the": 1, "a": 2, "and": 3}, "?"))
    tokenizer.pre_tokenizer = WhitespaceSplit()
    tokenizer.save(f"{folder}/tokenizer.json")
    arguments = ["--model", folder, "--small", folder, "--tokens", "4", "--threads", "1"]
    monkeypatch.setattr(sys, "argv", ["benchmarks.decoding", *arguments])
    main()
    out = capsys.readouterr().out
    assert re.findall(r"\(target (.*?):", out) == ["1.5", "4", "5%", "5%", "5%", "95%"]
    assert re.findall(r"\n(.*), best chain", out) == ["suffix", "recycling", "all three", "model"]
