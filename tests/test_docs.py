"""Every code sample in the README and the docs runs, or says what it needs."""

import re
import shlex
import sys
import types
from pathlib import Path

import pytest
from ranks import run_alone

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"(<!-- needs: [^\n]+ -->\n+)?^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
FILE_NAME = re.compile(r"# ([\w./-]+\.\w+)\n")


def samples(page):
    blocks = BLOCK.findall(page.read_text(encoding="utf-8"))
    return [(language, code) for needs, language, code in blocks if not needs]


def run_samples(blocks):
    from litflock.scripts.cli import main

    page = sys.modules["page"] = types.ModuleType("page")
    # As `python` does, so that a sample can import a file that an earlier one wrote.
    sys.path.insert(0, str(Path.cwd()))
    for language, code in blocks:
        if named := FILE_NAME.match(code):
            Path(named[1]).write_text(code, encoding="utf-8")
        elif language == "python":
            exec(code, vars(page))
        elif language == "sh":
            for line in filter(
                None, (shlex.split(each, comments=True) for each in code.replace("\\\n", " ").splitlines())
            ):
                assert line[0] == "litflock", f"{shlex.join(line)} cannot run here: say what it needs"
                try:
                    main(line[1:])
                except SystemExit as ending:
                    assert not ending.code, shlex.join(line)
    return len(blocks)


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if samples(page)], ids=lambda page: page.name)
def test_samples_run(page):
    assert run_alone(run_samples, samples(page)) == len(samples(page))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    text = BLOCK.sub("", page.read_text(encoding="utf-8"))
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.+)$", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings], anchor


def test_the_api_reference_is_current():
    from litflock.scripts.api_reference import reference

    assert (ROOT / "docs/api.md").read_text(encoding="utf-8") == reference()
