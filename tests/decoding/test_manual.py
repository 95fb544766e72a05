import re
from pathlib import Path


def test_the_manual_s_example_prints_what_it_says(capsys):
    manual = (Path(__file__).parents[2] / "docs/decoding.md").read_text()
    (example,) = re.findall(r"```python\n(.*?)```", manual, re.DOTALL)
    exec(example, {})
    (expected,) = re.findall(r"print\(.*\)  # (.*)", example)
    assert capsys.readouterr().out.strip() == expected
