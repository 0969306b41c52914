"""`trainer.command` is split into words and filled in without a shell."""

import shlex

import pytest

from autotune.schema.errors import BadInput
from autotune.schema.logs import compiled
from autotune.schema.template import Template

VALUES = {
    "tp": 2,
    "compile": True,
    "fused_loss": False,
    "recompute": "none",
    "scaling": None,
    "zero": 0,
}


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("run --tp {tp} --tp={tp}x{tp}", ["run", "--tp", "2", "--tp=2x2"]),
        ("run {compile} {fused_loss} {scaling}", ["run", "true", "false", "null"]),
        (
            "run {compile:--compile} {fused_loss:--fused} {recompute:--recompute} {zero:--shard}",
            ["run", "--compile"],
        ),
        ("run '' 'two words' \"{tp} ranks\"", ["run", "", "two words", "2 ranks"]),
        ("""run {{tp}} '{"tp": {tp}}' {}""", ["run", "{tp}", '{"tp": 2}', "{}"]),
        ("run \\\n  --tp {tp}\n", ["run", "--tp", "2"]),
        (
            "run $HOME a~ ~key *.py $(date) a>b",
            ["run", "$HOME", "a~", "~key", "*.py", "$(date)", "a>b"],
        ),
        (
            "bash -c 'run --out=$HOME/x' '$HOME/run --now' x=~",
            ["bash", "-c", "run --out=$HOME/x", "$HOME/run --now", "x=~"],
        ),
        ("run {flags} last", ["run", "--a", "b c", "last"]),
    ],
)
def test_fields_are_filled_in(text, words):
    assert list(Template(text).filled(VALUES, ["--a", "b c"]).words) == words


def test_a_path_starts_as_it_would_in_a_shell(monkeypatch):
    monkeypatch.setenv("HOME", "/home/my name")
    monkeypatch.setenv("DATA", "/data")
    template = Template("CACHE=~/cache run ~ ~/ckpt --out=~/out $DATA/text {tp}")
    command = template.filled(VALUES | {"tp": "~/x"})
    assert command.environment == {"CACHE": "/home/my name/cache"}
    assert command.words[1:] == (
        "/home/my name",
        "/home/my name/ckpt",
        "--out=/home/my name/out",
        "/data/text",
        "~/x",
    )


def test_a_value_stays_one_word_and_is_not_read_again():
    value = "a b; {tp} 'c' $(d)"
    command = Template("run {extra.x}").filled({"extra.x": value})
    assert command.words == ("run", value)
    assert shlex.split(str(command)) == ["run", value]


def test_leading_variables_are_the_environment():
    template = Template("A=1 B='{tp} x' run C=3")
    command = template.filled(VALUES)
    assert command.environment == {"A": "1", "B": "2 x"}
    assert command.words == ("run", "C=3")
    assert template.fields == {"tp"}
    assert str(command) == "A=1 B='2 x' run C=3"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        *(
            (f"run {operator} other", "without a shell")
            for operator in ("|", "&&", ";", ">", ">>", "2>&1", "<", "&")
        ),
        ("cd there; run", "without a shell"),
        ("run >log.txt", "without a shell"),
        ("run 'open", "no closing quotation"),
        ("run --x={flags}", "must stand alone"),
        ("A=1", "names no program"),
        ("{compile:python} train.py", "names no program"),
        ("run a\0b", "NUL"),
        ("HF_TOKEN=abc run", "sets HF_TOKEN"),
        ("env WANDB_API_KEY=abc run", "sets WANDB_API_KEY"),
        ("MLFLOW_TRACKING_URI=http://me:abc@127.0.0.1:1 run", "a URI's password"),
        ("run --store postgresql://me:abc@127.0.0.1/runs", "a URI's password"),
    ],
)
def test_a_bad_template_is_refused(text, message):
    with pytest.raises(BadInput, match=message):
        Template(text)


def test_a_quoted_operator_is_the_programs_own():
    words = Template("""bash -c 'a | b; c > d' --separator ';' ">" """).filled({}).words
    assert words == ("bash", "-c", "a | b; c > d", "--separator", ";", ">")


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        ("(", "not a regular expression"),
        (r"(\d+)", "needs a group"),
        (r"(?P<step_time>\d+)", "mean step_time_s"),
    ],
)
def test_a_bad_pattern_is_refused(pattern, message):
    with pytest.raises(BadInput, match=message):
        compiled(pattern)


def test_a_tokenizers_token_is_not_a_secret():
    command = Template("EOS_TOKEN=end run tcp://127.0.0.1:{tp}").filled(VALUES)
    assert command.environment == {"EOS_TOKEN": "end"}
