"""Find credentials in a command line. A sweep stores and shows its command, so it may hold none."""

import re

SERVICES = (
    r"auth|access|api|bearer|session|refresh|bot|registry|hf|hub|huggingface|ms|ngc"
    r"|git|github|gitlab|slack|wandb|comet|neptune|mlflow|databricks"
)
SECRET_NAME = (
    rf"(?:(?:[\w.-]*[_.-])?(?:{SERVICES})[_.-]?)?token"
    rf"|(?:[\w.-]*[_.-])?(?:secret|password|passwd|(?:api|access|secret|wandb)[_.-]?key)"
)
# A switch, the next flag, a variable, a field of the template and a file's path are not secrets.
HARMLESS_VALUE = r"(?:true|false|none|null|yes|no|[01])(?![\w.-])|[-$/~{]|\./"
SECRET_OPTION = re.compile(
    rf"(?:(?<![\w.-])--?(?P<flag>{SECRET_NAME})(?:=|\s+)"
    rf"""|(?<![\w.-])(?P<key>{SECRET_NAME})(?:=|"\s*:\s*))"""
    rf"""["']?(?!{HARMLESS_VALUE})[^\s"']""",
    re.IGNORECASE,
)
# Hugging Face's, GitHub's, OpenAI's and AWS's credentials have prefixes of their own.
KNOWN_CREDENTIAL = re.compile(
    r"\b(?:hf_[A-Za-z0-9]{30,}|gh[pos]_[A-Za-z0-9]{30,}|sk-[\w-]{32,}|AKIA[A-Z0-9]{16})\b"
)


def secret_in(text: str) -> str | None:
    """Return a name for the first secret in the text, never its value, or None if it has none."""
    option = SECRET_OPTION.search(text)
    if option:
        return f"--{option['flag']}" if option["flag"] else option["key"]
    return "an access token" if KNOWN_CREDENTIAL.search(text) else None
