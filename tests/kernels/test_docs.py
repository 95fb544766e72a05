import re
from pathlib import Path


def test_the_manual_s_example_prints_what_it_says(capsys):
    manual = (Path(__file__).parents[2] / "docs/kernels.md").read_text()
    (example,) = re.findall(r"```python\n(.*?)```", manual, re.DOTALL)
    exec(example, {})
    assert capsys.readouterr().out.splitlines() == re.findall(r"print\(.*\)  # (.*)", example) != []
