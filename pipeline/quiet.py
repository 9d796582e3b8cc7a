"""Keeps MLflow from calling out, and secrets from being shown."""

import re

MLFLOW_ENVIRONMENT = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1",  # Its default backs off for four minutes a call.
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "20",
}


SIGNED = re.compile(
    r"([?&;](?:[\w.-]*(?:signature|credential|token|secret|password|api_?key)|sig|key)=)[^&<\s\"'\\]+",
    re.I,
)


def redact(text: str) -> str:
    """Without the passwords, signatures and tokens of the URLs in it."""
    text = re.sub(r"(://[^/\s:@]*):[^/\s]*@", r"\1:***@", text)
    return SIGNED.sub(r"\1***", re.sub(r"(https?://)[^/\s:@]+@", r"\1***@", text))
