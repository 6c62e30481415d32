import re
from pathlib import Path

import numpy as np


def test_the_guide_runs_and_prints_what_its_comments_say():
    text = (Path(__file__).parents[2] / "docs" / "functions.md").read_text()
    code = "\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL))
    printed = []
    exec(code, {"print": printed.append})
    comments = re.findall(r"^print\(.*?(?:# (.*))?$", code, re.MULTILINE)
    assert any(comments)
    for value, comment in zip(printed, comments, strict=True):
        if comment:
            np.testing.assert_allclose(value, np.array(comment.strip("[]").split(","), float), 5e-3)
