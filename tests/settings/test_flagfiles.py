import random
import subprocess
import sys
from pathlib import Path

import pytest
from absl import flags

from probing_jax.errors import InputError
from probing_jax.settings import flagfiles
from probing_jax.settings.flagfiles import expand, format_flag


@pytest.fixture(autouse=True)
def folders(tmp_path, monkeypatch):
    (tmp_path / "shipped").mkdir()
    monkeypatch.setattr(flagfiles, "shipped_folder", lambda: tmp_path / "shipped")
    monkeypatch.setenv("HOME", "/home/ada")
    monkeypatch.chdir(tmp_path)


def read(text, encoding="utf-8"):
    Path("a.flags").write_bytes(text.encode(encoding))
    return expand(["--flagfile=a.flags"])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_encodings_and_line_ends(encoding, newline):
    arguments = read(newline.join(["--a=café", "", "  # why", "// and why", "--b"]), encoding)
    assert [(a.text, a.origin) for a in arguments] == [("--a=café", "a.flags, line 1"), ("--b", "a.flags, line 5")]


@pytest.mark.parametrize(
    ("line", "value"),
    [
        ("\t--a=5  ", "5"),
        ("--a=5 # five --b", "5"),
        ("--a=5   #five", "5"),
        ("--a=5 // five", "5"),
        ("--a = 5", "5"),
        ("--a -1", "-1"),
        ("--a=5 \\", "5"),
        ("--a # on", None),
        ("--a=", ""),
        ("--a= # nothing", ""),
        ("--a=c#,http://localhost/#x", "c#,http://localhost/#x"),
        ("--a=Is {text} = rude?", "Is {text} = rude?"),
        ('--a=" x # y --z" # why', " x # y --z"),
        ('--a="Q:\\n{text}"', "Q:\n{text}"),
        ("--a='C:\\new'", "C:\\new"),
        ("--a=\u201cx y\u201d", "x y"),
        ("--a=~/x,~/y,z~/", "/home/ada/x,/home/ada/y,z~/"),
        ('--a="~/my data"', "/home/ada/my data"),
        ("--a=~", "/home/ada"),
    ],
)
def test_a_line_works_as_meant(line, value):
    assert [(a.name, a.value) for a in read(line)] == [("a", value)]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("--a=1 --b=2", "two flags"),
        ("--a --b", "two flags"),
        ('--a="1" --b=2', "two flags"),
        ("a=1", "not a flag"),
        ("\u2013a=1", "not a flag"),
        ("--a: 1", "not a flag"),
        ("--a=Question #1", "could start a comment"),
        ('--a="open', "enclose the whole"),
        ('--a="x","y"', "enclose the whole"),
        ('--a="data\\my.csv"', "backslash"),
        ("--flagfile", "needs the name"),
        ("--flagfile=b.flag", "no flagfile 'b.flag'.*Did you mean 'a.flags'"),
        ("--flagfile=./a.flags", "includes itself"),
    ],
)
def test_a_bad_line_is_refused_with_its_place(line, cause):
    with pytest.raises(InputError, match=f"^a.flags, line 2: .*{cause}"):
        read(f"--fine\n{line}")


def test_the_command_line_is_read_in_pairs():
    arguments = expand(["--layers", "-1", "--dry_run", "--dir=~/x", "--template", " a # b", "-h"])
    assert [a.text for a in arguments] == ["--layers=-1", "--dry_run", "--dir=/home/ada/x", "--template= a # b", "--h"]
    with pytest.raises(InputError, match="'b' is left over"):
        expand(["--models=a", "b"])
    with pytest.raises(InputError, match=r"Write --flagfile=qwen\.flags"):
        expand(["qwen.flags"])


def test_files_are_sought_here_then_beside_their_parent_then_among_the_shipped():
    Path("sub").mkdir()
    Path("sub/top.flags").write_text("--flagfile=1.flags\n--flagfile 2.flags\n--flagfile=3.flags\n--flagfile=3.flags")
    for folder, count in [(".", 1), ("sub", 2), ("shipped", 3)]:
        for number in range(1, count + 1):
            Path(folder, f"{number}.flags").write_text(f"--from={folder}")
    arguments = expand(["--from=first", "--flagfile", "sub/top.flags", "--from=last"])
    assert [a.value for a in arguments] == ["first", ".", "sub", "shipped", "shipped", "last"]


def test_nesting_and_growth_are_limited():
    for number in range(40):
        Path(f"{number}.flags").write_text("--a\n" * 50 + f"--flagfile={number + 1}.flags\n" * 2)
    Path("40.flags").write_text("")
    with pytest.raises(InputError, match="limit of 32"):
        expand(["--flagfile=0.flags"])
    with pytest.raises(InputError, match="limit of 10,000"):
        expand(["--flagfile=10.flags"])


def test_any_value_reads_back_exactly():
    rng = random.Random(0)
    pieces = [*" \t\n\r\"'\\#~/,=a\0\x85\u2028\ufeff\u201cé😀\udc80", "--b", "//", "~/", "\\n", "{text}"]
    values = ["".join(rng.choices(pieces, k=rng.randrange(6))) for _ in range(3000)]
    assert [a.value for a in read("\n".join(format_flag("a", value) for value in values))] == values


def test_absl_reads_written_lists_and_booleans():
    parsed = flags.FlagValues()
    flags.DEFINE_list("names", ["default"], "", flag_values=parsed)
    flags.DEFINE_bool("on", True, "", flag_values=parsed)
    for names in (["a,b", 'c "d"', "e"], []):
        parsed(["run", *(a.text for a in read(f"{format_flag('names', names)}\n{format_flag('on', False)}"))])
        assert (parsed.names, parsed.on) == (names, False)


def test_importing_needs_only_the_standard_library():
    code = "import sys, probing_jax.settings.flagfiles; sys.exit(bool({'numpy', 'pandas', 'jax'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parents[2]).returncode == 0
