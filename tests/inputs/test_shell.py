"""A shell script is followed without being run, and gives the words that Bash itself would."""

import subprocess

import pytest

from autotune.inputs.shell.interpreter import commands_in
from autotune.inputs.shell.unresolved import is_unresolved, shown
from autotune.schema.errors import BadInput

ARGUMENTS = ["first", "two words", "--last"]
SCRIPTS = [
    'A=1 B="x $A"\ntrain $A ${B} "$B" \'$B\' a\\ b "" pre${A}post --x=$A',
    'train ${NO:-4} "${NO:-a b}" ${NO:-a b} ${NO:-"c d"} ${NO:+--on} ${1:+--on $1} "${NO-}"',
    ': ${A:=3}\n: "${B:=$A}"\nE=\ntrain $A $B ${E:-x} ${E-y} ${A:?needed} ${NO:-${NONE:-$A}}',
    "A=8; B=3\nW=$(($A*B + 2))\ntrain $W $((A / B)) $((-A / B)) $((A % B)) $(expr $A \\* 2)",
    (
        'L=(\n --a 1 # why\n --b "x y"\n)\nL+=(--c)\n'
        'train ${L[@]} "${L[@]}" "${L[*]}" ${#L[@]} ${L[1]}'
    ),
    'E=()\nL=(a b c)\ntrain "${E[@]}" "${L[@]:1}" x',
    'A=1\nS="\n  --x $A \\\n  --y ${A} $A\n\t--z\n$A\n"\nS+=" --w"\nS="$S \\\n --v"\ntrain $S',
    "train --a 1 \\\n  --b 2 \\\n\t--c  # the end\n# train --not this",
    'train "$@" $# $2\nshift\ntrain "$1" "${@:2}"',
    (
        'M=7B\nif [ "$M" = 1B ]; then N=1; elif [[ $M == 7* && -z $NO ]]; then N=2; else N=3; fi\n'
        "train $N"
    ),
    (
        'N=4\n[ $N -gt 2 ] && A=--big\n[ -n "$NO" ] || B=--unset\n(( N < 2 )) && A=--small\n'
        "train $A $B"
    ),
    'if [ ! -z "$1" ]; then A=1; fi\nif ! [ "$1" != first ]; then B=2; fi\ntrain $A $B',
    (
        "case $1 in\n a|b) N=1;;\n fir*) N=2;;\n *) N=3;;\nesac\ncase x in y) ;; *) M=4;; esac\n"
        "train $N $M"
    ),
    (
        'go() { local size=$1; train --size $size; }\ngo 5\nfor n in 1 2; do L="$L -$n"; done\n'
        "train $L"
    ),
    "P=/a/b/c.tar.gz\ntrain ${P##*/} ${P%.*} ${P%%.*} ${P#*/} \"([0]*3+[1]*5)\" 'Et|(t|)*2L'",
    'C="train --name \\"a b\\" --n $1"\necho $C\neval $C',
    "A=1 B=2 # both\n\n# and\nC=3 D=4\nif true; then train $A $D; fi\nE=5 F=6\nG=(7)\ntrain $F $G",
    "A=1 B=2\nexport C=$A\nD=4 E=5\n[ $D = 4 ] && train $C $E",
    "export A=1\nV=2 train --a $A 2>&1 | cat",
    'A=1\n(A=2; cd ..)\ntrain $A "$(pwd)" $(dirname a/b/c.sh) $(dirname c.sh) "$(realpath x)"',
    'UP="$(cd .. &>/dev/null && pwd)"\ncd .. || exit\ntrain "$UP" "$PWD"',
]


def words_of(here, text, arguments=(), environment=None):
    (here / "run.sh").write_bytes(text.encode())
    commands = commands_in(here / "run.sh", arguments, environment)
    return [list(command.words[1:]) for command in commands if command.words[0] == "train"]


@pytest.mark.parametrize("text", SCRIPTS)
def test_the_words_are_those_of_bash(here, text):
    spy = "L=\ntrain() { printf '%s\\0' \"$@\" >&3; echo >&3; }\nexec 3>&1 >/dev/null\n"
    done = subprocess.run(
        ["bash", "-c", spy + text, "-", *ARGUMENTS], capture_output=True, text=True
    )
    expected = [line.split("\0")[:-1] for line in done.stdout.splitlines()]
    assert expected
    assert words_of(here, f"L=\n{text}", ARGUMENTS) == expected
    assert words_of(here, f"L=\n{text}".replace("\n", "\r\n"), ARGUMENTS) == expected


def test_nothing_is_run_and_what_only_a_run_could_tell_is_marked(here):
    text = "touch a\nN=$(touch b; echo 2)\nD=<your data>/x\ntrain $N `touch c` $((N * 2)) $1 $D 5"
    [words] = words_of(here, text)
    assert list(map(is_unresolved, words)) == [True] * 5 + [False]
    assert [shown(words[0]), shown(words[3])] == ["$(touch b; echo 2)", "$1"]
    assert [path.name for path in here.iterdir()] == ["run.sh"]


def test_an_undecided_condition_keeps_what_its_branches_agree_on(here):
    text = (
        'S="--a 1"; L=(--b); N=1; M=1\n'
        'if [ -d /data ]; then S+=" --c"; L+=(--d); N=2; else M=1; fi\ntrain $S ${L[@]} $N $M'
    )
    [words] = words_of(here, text)
    assert list(map(shown, words)) == ["--a", "1", "$S", "--b", "$L", "$N", "1"]


def test_the_environment_a_sourced_file_and_an_inner_shell_are_followed(here):
    (here / "model.sh").write_text("LAYERS=${LAYERS:-2}\nHEADS=4\n")
    text = 'source model.sh\nrun="train $LAYERS $HEADS"\nsrun -l --mpi=pmix sh -c "${run}"'
    assert words_of(here, text, environment={"LAYERS": "6"}) == [["6", "4"]]


@pytest.mark.parametrize(
    "line",
    [
        'source "$(dirname "$0")/sizes/model.sh"',
        'HERE="$(cd -- "$(dirname -- "${BASH_SOURCE[0]}")" && pwd)"\n. "$HERE/sizes/model.sh"',
        'here=$(CDPATH= cd -- "$(dirname -- "$0")" && pwd)\n. "$here/sizes/model.sh"',
        "cd sizes\nsource ./model.sh",
        "cd sizes; cd -; source sizes/model.sh",
        "mkdir build; cd build; cd ..; source sizes/model.sh",
        "bash -c 'cd sizes'; source sizes/model.sh",
    ],
)
def test_a_file_is_sourced_from_beside_the_script(here, line):
    (here / "sizes").mkdir()
    (here / "sizes/model.sh").write_text('source "$(dirname "${BASH_SOURCE[0]}")/heads.sh"')
    (here / "sizes/heads.sh").write_text("HEADS=4")
    assert words_of(here, f"{line}\ntrain ${{HEADS:-1}}") == [["4"]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("f() { f; }\nf", "calls itself too deeply"),
        ("A=xx\n" + "A=$A$A\n" * 30, "A grows to over"),
    ],
)
def test_a_script_without_an_end_is_refused(here, text, message):
    with pytest.raises(BadInput, match=message):
        words_of(here, text)


@pytest.mark.parametrize("text", SCRIPTS)
def test_a_script_that_is_cut_short_is_still_read(here, text):
    for end in range(0, len(text), 3):
        assert words_of(here, f"train 1\n{text[:end]}")[:1] in ([["1"]], [])
