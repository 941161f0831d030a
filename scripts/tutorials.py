"""Run a tutorial as printed, and put its output and its plots into the manual: `make tutorials`.

    python -m scripts.tutorials docs/tutorials/devices.md [--second-device]

What a block of Python prints goes into the block of text that follows it, if there is one.
"""

import contextlib
import io
import linecache
import re
import shutil
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(
    r"(?ms)(?P<source>^```python\n(?P<code>.*?)^```\n)(?P<output>\n```text\n.*?^```\n)?"
)


def run(page: Path, folder: Path) -> tuple[dict, str]:
    """The names that the page's code defines when run in `folder`, and the page with its output."""
    import matplotlib.pyplot as plt

    text, names = page.read_text(encoding="utf-8"), {"__name__": "__main__"}
    (folder / "examples").symlink_to(ROOT / "examples")
    # Reports quote source lines, so the blocks are also written out as one script.
    script = folder / f"{page.stem}.py"
    script.write_text("", encoding="utf-8")

    def run_block(block: re.Match) -> str:
        earlier = script.read_text(encoding="utf-8")
        script.write_text(earlier + block["code"], encoding="utf-8")
        linecache.checkcache(str(script))
        code = compile("\n" * earlier.count("\n") + block["code"], script, "exec")
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            exec(code, names)
        output = re.sub(r"(?m) +$", "", printed.getvalue()).rstrip()
        return block["source"] + (f"\n```text\n{output}\n```\n" if block["output"] else "")

    plt.switch_backend("agg")
    with contextlib.chdir(folder):
        text = BLOCK.sub(run_block, text)
    plt.close("all")
    return names, text


if __name__ == "__main__":
    page = Path(sys.argv[1]).resolve()
    if "--second-device" in sys.argv:
        from tests import simdevice

        simdevice.install()
    with tempfile.TemporaryDirectory() as folder:
        page.write_text(run(page, Path(folder))[1], encoding="utf-8")
        for plot in Path(folder).glob("*.png"):
            shutil.copy(plot, page.parent)
