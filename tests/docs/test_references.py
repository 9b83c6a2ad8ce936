"""What the manual names exists, and so does what the source names of the manual."""

import functools
import importlib.util
import re
import subprocess
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

from outrider_cli.main import outrider
from outrider_protos.engine_flags import FLAGS
from tests.support.programs import program

ROOT = Path(__file__).parents[2]
MANUAL = sorted((ROOT / "docs").glob("*.md"))
PAGES = [*MANUAL, ROOT / "README.md", ROOT / "CONTRIBUTING.md"]
OPTION = re.compile(r"(?<![\w-])--[a-z][a-z0-9-]*")
CALL = re.compile(r"(?:^|[ (]|bin/)outrider ([^|&)]*)")
# Their options are not Outrider's.
OTHER_PROGRAMS = re.compile(
    r"\b(aider|claude|curl|docker|llama-server|make|perf|pipx|py-spy|systemctl|wsl|python -m) "
)
# The manual may write `model add` for `outrider model add`.
GROUPS = tuple(f"{name} " for name, each in outrider.commands.items() if hasattr(each, "commands"))


def each_of(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: str(page.relative_to(ROOT)))


@functools.cache
def tokens(page):
    blocks = MarkdownIt().enable("table").parse(page.read_text())
    return [each for block in blocks for each in (block, *(block.children or ()))]


def links(page):
    found = (each.attrs.get("href") or each.attrs.get("src") for each in tokens(page))
    return [each for each in found if each and not each.startswith("https://")]


def anchors(page):
    """As GitHub makes them of the headings."""
    pairs = zip(tokens(page), tokens(page)[1:], strict=False)
    headings = (text.content for start, text in pairs if start.type == "heading_open")
    return {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}


def leads_somewhere(link, page):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


def code(page):
    """Each piece of inline code, and each line of a shell block."""
    for each in tokens(page):
        if each.type == "code_inline":
            yield each.content
        elif each.type == "fence" and each.info == "sh":
            lines = each.content.replace("\\\n", "").splitlines()
            yield from (line.partition("# ")[0] for line in lines)


def all_commands(command=outrider):
    yield command
    for each in getattr(command, "commands", {}).values():
        yield from all_commands(each)


def options_of(*commands):
    parameters = (each for command in commands for each in command.params)
    return {"--help"} | {name for each in parameters for name in each.opts + each.secondary_opts}


def unknown_in(line):
    """The commands and options in a line that Outrider does not have."""
    # llama-server's flags are checked where they are an option's value.
    values = " ".join(re.findall(r"--engine-arg[ =]('[^']*'|\S+)", line))
    line = re.sub(r"(?<=--engine-arg)[ =]('[^']*'|\S+)", "", line)
    unknown = set(OPTION.findall(values)) - set(FLAGS)
    if called := CALL.search(f"outrider {line}" if line.startswith(GROUPS) else line):
        command = outrider
        for word in called[1].split():
            if not hasattr(command, "commands") or word.startswith("-"):
                break
            if word not in command.commands:
                return {word}
            command = command.commands[word]
        return unknown | set(OPTION.findall(called[1])) - options_of(command)
    if OTHER_PROGRAMS.search(line):
        return set()
    return unknown | set(OPTION.findall(line)) - options_of(*all_commands()) - set(FLAGS)


@functools.cache
def tracked():
    listing = [program("git"), "ls-files", "--cached", "--others", "--exclude-standard"]
    names = subprocess.check_output(listing, cwd=ROOT, text=True).splitlines()
    return [ROOT / name for name in names if (ROOT / name).is_file()]


@functools.cache
def source():
    files = (each for each in tracked() if each.suffix not in (".md", ".png"))
    return "\n".join(each.read_text(errors="replace") for each in files if each != Path(__file__))


@each_of([*PAGES, ROOT / "CHANGELOG.md"])
def test_every_link_leads_to_a_file_and_a_heading(page):
    assert [each for each in links(page) if not leads_somewhere(each, page)] == []


@pytest.mark.parametrize("link", ["gone.md", "guide.md#gone", "#gone", "../docs/gone.png"])
def test_a_broken_link_is_noticed(link):
    assert not leads_somewhere(link, ROOT / "docs" / "README.md")


@each_of(PAGES)
def test_every_option_is_set_as_code_and_so_is_checked(page):
    prose = " ".join(each.content for each in tokens(page) if each.type == "text")
    assert OPTION.findall(prose) == []


@each_of(PAGES)
def test_every_command_and_option_exists(page):
    # The benchmarks' page also names the options of the benchmarks and of their peers.
    lines = filter(CALL.search, code(page)) if page.name == "performance.md" else code(page)
    assert {line: unknown for line in lines if (unknown := unknown_in(line))} == {}


@pytest.mark.parametrize(
    ("line", "unknown"),
    [
        ("outrider model add a b --replica 1", "--replica"),
        ("KEY=$(outrider key add kim --lan)", "--lan"),
        ("outrider model sett a", "sett"),
        ("key revoke kim", "revoke"),
        ("outrider model set a --engine-arg '--tmep 1'", "--tmep"),
        ("--queue-lenght N", "--queue-lenght"),
    ],
)
def test_a_wrong_command_or_option_is_noticed(line, unknown):
    assert unknown_in(line) == {unknown}


@each_of(PAGES)
def test_every_variable_exists(page):
    known = {each.envvar for command in all_commands() for each in command.params}
    known |= set(re.findall(r"OUTRIDER_\w+", source()))
    assert set(re.findall(r"OUTRIDER_[A-Z_]+\b", page.read_text())) - known == set()


@each_of(PAGES)
def test_every_source_file_exists(page):
    named = [each for each in code(page) if re.fullmatch(r"[\w./-]+\.(py|proto|lua|js)", each)]
    assert [name for name in named if not any(each.match(name) for each in tracked())] == []


@each_of(PAGES)
def test_every_make_target_exists(page):
    targets = re.findall(r"(?m)^([\w-]+):", (ROOT / "Makefile").read_text())
    calls = (re.match(r"make((?: [a-z-]+)+)", each) for each in code(page))
    assert {name for call in calls if call for name in call[1].split()} - set(targets) == set()


@each_of(PAGES)
def test_every_benchmark_exists(page):
    named = re.findall(r"python -m (bench\.[a-z][\w.]*)", page.read_text())
    assert [name for name in named if not importlib.util.find_spec(name)] == []


def test_every_page_that_the_source_names_exists():
    named = set(re.findall(r"(?<![\w/])docs/[\w-]+\.md(?:#[\w-]+)?", source()))
    assert named
    assert [each for each in named if not leads_somewhere(each, ROOT / "README.md")] == []


@each_of([ROOT / "README.md", ROOT / "docs" / "README.md"])
def test_the_contents_list_every_page(page):
    assert set(MANUAL) - {page} <= {page.parent / each for each in links(page)}


def test_the_manual_stays_short():
    assert len(MANUAL) <= 20
    assert sum(len(each.read_text().split()) for each in MANUAL) <= 22_000
