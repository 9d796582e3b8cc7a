"""The MLflow database that lives in the root."""

import sqlite3
from contextlib import closing
from pathlib import Path

LOCATIONS = (
    ("experiments", "artifact_location"),
    ("runs", "artifact_uri"),
    ("logged_models", "artifact_location"),
    ("model_versions", "storage_location"),
)


def artifacts_beside(database: Path) -> str:
    return (database.parent / "artifacts").as_uri()


def follow_move(database: Path) -> None:
    """MLflow stores absolute locations, and has no call to change them if the root moves."""
    new = artifacts_beside(database)
    ours = (
        "select artifact_location from experiments where artifact_location like 'file:%/artifacts'"
    )
    with closing(sqlite3.connect(database, timeout=60)) as connection, connection:
        for old in {location for (location,) in connection.execute(ours)} - {new}:
            for table, column in LOCATIONS:
                connection.execute(
                    f"update {table} set {column} = replace({column}, ?, ?)", (old, new)
                )
