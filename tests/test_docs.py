"""The generated page is current, the tutorial's commands work, and every link leads somewhere."""

import re
import runpy
import shlex
from pathlib import Path

import tiny

from mpcache.cli.main import main

DOCS = tiny.REPOSITORY / "docs"


def test_the_page_of_commands_is_current_and_has_every_option():
    page = (DOCS / "commands.md").read_text()
    assert page == runpy.run_path(DOCS / "make_commands.py")["reference_page"](), "Run `make docs`."
    for command, section in zip(main.commands.values(), page.split("\n## ")[1:], strict=True):
        flags = {flag for option in command.params for flag in option.opts if flag.startswith("--")}
        assert flags <= set(re.findall(r"--[\w-]+", section))


def test_the_commands_of_the_tutorial(cli, monkeypatch):
    monkeypatch.setattr("mpcache.study.fit.tuning_candidates", lambda *_: [])
    for number in range(180):
        colour = list(tiny.COLOURS)[number % 3]
        tiny.save(tiny.picture(number, colour), Path(f"inbox/{colour}{number}.png"))
    tiny.save(tiny.picture(0), Path("new/photo.jpg"))
    page = (DOCS / "tutorial.md").read_text()
    commands = [shlex.split(line) for line in re.findall(r"^\$ (.*)", page, re.MULTILINE)]
    assert len(commands) >= 8
    for program, *words in commands:
        if program == "python":
            assert "red" in tiny.python(*words)
        elif "--unlabelled" in words:  # later flags win, so this swaps in the tiny backbone
            cli(*words, *tiny.FLAGS, "--backbone-args", '{"depth": 3}', "--blocks", "1")
        else:
            cli(*words)
        if words[0] == "suggest":
            table = Path(words[-1], "labels.csv")
            table.write_text(re.sub(r'("([a-z]+)\d+.png",)""', r"\1\2", table.read_text()))
        if words[0] == "audit":
            table = Path("audit/labels.csv")
            table.write_text(re.sub(r'(red\d+.png"?,"?)red', r"\1blue", table.read_text(), count=1))
    assert Path("photos-fit/previous/1/model.onnx").exists()


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_leads_somewhere():
    for page in (*tiny.REPOSITORY.glob("*.md"), *DOCS.glob("*.md")):
        text = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
        for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
            target = page.parent / name if name else page
            assert target.exists(), (page, name)
            assert not anchor or anchor in anchors_of(target), (page, name, anchor)
