"""Runs parts of Lightning's own tests without and with the strategy, and names those that only the strategy fails.

    python tests/lightning_suite/run.py ARCHIVE [pytest's arguments]

ARCHIVE is the source of the installed version of Lightning, with its tests, as a .tar.gz, a .zip or a folder.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from fnmatch import fnmatchcase
from pathlib import Path
from xml.etree import ElementTree

HERE = Path(__file__).resolve().parent
PARTS = (
    "callbacks/test_early_stopping.py",
    "checkpointing/test_model_checkpoint.py",
    "trainer/optimization",
    "trainer/logging_/test_train_loop_logging.py",
    "trainer/logging_/test_eval_loop_logging.py",
    "loops/test_training_loop.py",
    "loops/test_evaluation_loop.py",
)


def unpacked_tests(source: Path, folder: Path) -> Path:
    """A copy of `tests_pytorch` alone, so that the installed Lightning is the one that runs."""
    if source.is_file():
        options = {} if source.suffix == ".zip" else {"filter": "data"}
        shutil.unpack_archive(source, source := folder / "source", **options)
    found = [*source.glob("tests/tests_pytorch"), *source.glob("*/tests/tests_pytorch")]
    if not found:
        sys.exit("That holds no tests/tests_pytorch. Take the archive of Lightning's repository: PyPI's has no tests.")
    return shutil.copytree(found[0], folder / "tests" / "tests_pytorch")


def passes(tests: Path, *arguments: str) -> dict[str, bool]:
    """Whether each test has passed. Those that were skipped are left out."""
    report = tests.parents[1] / "report.xml"
    report.unlink(missing_ok=True)
    parts = [str(tests / part) for part in PARTS if (tests / part).exists()]
    path = os.pathsep.join([str(HERE), str(tests.parent), *filter(None, [os.getenv("PYTHONPATH")])])
    command = [sys.executable, "-m", "pytest", "-q", "--continue-on-collection-errors", f"--junitxml={report}"]
    # The tests on MNIST would download it.
    command += ["--rootdir", str(tests), "-k", "not mnist", *arguments, *parts]
    subprocess.run(command, cwd=tests.parents[1], env={**os.environ, "PYTHONPATH": path}, check=False)
    if not report.exists():
        sys.exit("Lightning's tests could not start. Install what its requirements/pytorch/test.txt lists.")
    cases = (case for case in ElementTree.parse(report).iter("testcase") if case.find("skipped") is None)
    return {
        f"{case.get('classname')}::{case.get('name')}": case.find("failure") is None and case.find("error") is None
        for case in cases
    }


def reason_for(test: str) -> str | None:
    lines = (line for line in (HERE / "differences.txt").read_text().splitlines() if line and line[0] != "#")
    name = test.partition("::")[2].partition("[")[0]
    return next((line.partition(": ")[2] for line in lines if fnmatchcase(name, line.partition(":")[0])), None)


def main(source: str = "", *arguments: str) -> int:
    if not (source and Path(source).exists()):
        sys.exit("Name the source archive of the installed Lightning: make test-lightning ARCHIVE=FILE.tar.gz")
    with tempfile.TemporaryDirectory() as folder:
        tests = unpacked_tests(Path(source), Path(folder))
        plain = passes(tests, "--tb=no", *arguments)
        ours = passes(tests, "--tb=line", "-p", "under_gossip", *arguments)
    differences = {test: reason_for(test) for test, passed in plain.items() if passed and not ours.get(test)}
    for test, reason in differences.items():
        print(f"{test}: {reason or 'NOT EXPECTED'}")
    unexpected = list(differences.values()).count(None)
    print(
        f"Of {len(plain)} tests, {sum(ours.values())} pass under gossip, {len(plain) - sum(plain.values())} fail "
        f"without it, {len(differences) - unexpected} differ as expected, and {unexpected} differ otherwise."
    )
    return int(unexpected > 0 or not any(plain.values()))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
