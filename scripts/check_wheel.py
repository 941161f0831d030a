"""Build the sdist and the wheel, and run the README's code on the wheel: `make check-wheel`.

It runs outside the checkout, in a new environment. To save a download of several gigabytes, the
dependencies that the wheel declares, and no others, are linked in from this environment.
"""

import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import venv
import zipfile
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[1]


def build(folder: Path) -> Path:
    """The wheel, built from the sdist so that both are checked."""
    source = folder / "source"
    # Without what earlier builds left behind, which could supply a file that is not declared.
    left_behind = shutil.ignore_patterns(".*", "*.egg-info", "__pycache__", "build", "dist", "site")
    shutil.copytree(ROOT, source, ignore=left_behind)
    command = ["build", "--quiet", "--no-isolation", "--outdir", folder, source]
    subprocess.run([sys.executable, "-m", *command], check=True)
    shutil.rmtree(source)
    (wheel,) = folder.glob("*.whl")
    return wheel


def check_contents(wheel: Path) -> None:
    expected = {"ppl_devices/py.typed"} | {
        path.relative_to(ROOT).as_posix()
        for path in (ROOT / "ppl_devices").rglob("[!.]*")
        if path.is_file() and "__pycache__" not in path.parts
    }
    with zipfile.ZipFile(wheel) as archive:
        found = {name for name in archive.namelist() if ".dist-info/" not in name}
    if found != expected:
        sys.exit(f"The wheel lacks {sorted(expected - found)} and adds {sorted(found - expected)}.")


def dependencies(project: metadata.Distribution) -> Iterable[metadata.Distribution]:
    """All that pip would install with `project`, as it is installed here."""
    found, seen, pending = {}, set(), [(project, "")]
    while pending:
        parent, extra = pending.pop()
        for wanted in map(Requirement, parent.requires or ()):
            if wanted.marker and not wanted.marker.evaluate({"extra": extra}):
                continue
            name = canonicalize_name(wanted.name)
            found[name] = metadata.distribution(name)
            new = {(name, each) for each in ("", *wanted.extras)} - seen
            seen |= new
            pending += [(found[name], each) for _, each in new]
    return found.values()


def install(wheel: Path, environment: Path) -> Path:
    """Returns the new environment's Python."""
    venv.create(environment, symlinks=True)
    python = environment / "bin" / "python"
    command = ["pip", "--python", python, "install", "--quiet", "--no-deps", "--no-index", wheel]
    subprocess.run([sys.executable, "-m", *command], check=True, cwd=environment)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": environment}))
    (project,) = metadata.distributions(path=[str(packages)])
    for dependency in dependencies(project):
        for entry in {file.parts[0] for file in dependency.files or ()} - {"..", "__pycache__"}:
            if not (link := packages / entry).is_symlink():
                link.symlink_to(dependency.locate_file(entry))
    return python


def main() -> None:
    os.environ.pop("PYTHONPATH", None)
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary).resolve()
        wheel = build(folder)
        check_contents(wheel)
        python = install(wheel, folder / "environment")
        for file in ("README.md", "scripts/run_readme.py"):
            shutil.copy(ROOT / file, folder)
        # An empty cache, so that the C++ which the wheel ships has to be compiled.
        os.environ["PPL_DEVICES_CACHE_DIR"] = str(folder / "compiled")
        for arguments in (["-m", "ppl_devices"], ["run_readme.py", "README.md"]):
            done = subprocess.run(
                [python, "-I", *arguments], cwd=folder, capture_output=True, text=True
            )
            if done.returncode:
                sys.exit(f"{done.stdout}{done.stderr}The wheel fails at: {' '.join(arguments)}")
    print(f"{wheel.name} holds the whole package, and runs the README's code.")


if __name__ == "__main__":
    main()
