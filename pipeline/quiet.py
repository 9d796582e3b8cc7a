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


def redact(text: str) -> str:
    """Without the passwords of the URLs in it."""
    return re.sub(r"(://[^/\s:@]*):[^/\s]*@", r"\1:***@", text)
