"""Secrets are found in a command line, so that none is stored."""

import pytest

from autotune.schema.secrets import secret_in


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("run --hub_token abc", "--hub_token"),
        ("run --push_to_hub_token=abc", "--push_to_hub_token"),
        ("run --hfToken 1-abc", "--hfToken"),
        ("run --token 'abc'", "--token"),
        ("run --wandb-api-key 0abc", "--wandb-api-key"),
        ("run --db-password abc", "--db-password"),
        ("run logger.api_key=abc", "logger.api_key"),
        ("bash -c 'HF_TOKEN=abc run'", "HF_TOKEN"),
        ("""run --settings '{"hf_token": "abc"}'""", "hf_token"),
        ("run hf_" + "a" * 34, "an access token"),
    ],
)
def test_a_secret_is_named_without_its_value(text, name):
    assert secret_in(text) == name


@pytest.mark.parametrize(
    "text",
    [
        "run --eos_token end --pad-token pad --image_token img",
        "run --calculate-per-token-loss --max_tokens 5 --experts-per-token 2 --tokenizer gpt2",
        "run --use_auth_token True",
        "run --use_auth_token --lr 3",
        "run --token-file token.txt --password /secrets/file",
        "bash -c 'run --hub_token \"$HF_TOKEN\"'",
    ],
)
def test_what_only_looks_like_a_secret_is_allowed(text):
    assert secret_in(text) is None
