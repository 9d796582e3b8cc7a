import json

import boto3
import pytest
from moto.server import ThreadedMotoServer

from tests.helpers import COLOURS, picture


@pytest.fixture
def s3():
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    environment = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{server.get_host_and_port()[1]}",
        "AWS_ACCESS_KEY_ID": "test",
        "AWS_SECRET_ACCESS_KEY": "test",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
    }
    with pytest.MonkeyPatch.context() as patch:
        for name, value in environment.items():
            patch.setenv(name, value)
        client = boto3.Session().client("s3")
    client.create_bucket(Bucket="bucket")
    yield client, environment
    server.stop()


def test_source_root_and_export_on_s3(standalone, s3):
    client, environment = s3
    for number in range(12):
        name = list(COLOURS)[number % 3]
        client.put_object(
            Bucket="bucket", Key=f"photos/{name}/{number}.png", Body=picture(number, COLOURS[name])
        )
    standalone.define(
        {"root": "s3://bucket/root"},
        data={"stage": "labels", "source": "s3://bucket/photos/"},
        clean={"stage": "curate", "from_": "data", "dedup": "near", "shard_size": 5},
        model={
            "stage": "pretrain",
            "method": "coca",
            "from_": "data",
            "max_steps": 3,
            "checkpoint_every": 1,
        },
        scores={"stage": "evaluate", "model": "model", "from_": "data"},
    )

    def command(*arguments):
        return standalone.command(*arguments, "--json", environment=environment)

    assert command("run", "pipeline.yaml")["steps"]["scores"]["metrics"]["samples"] == 12
    assert {step["status"] for step in command("run", "pipeline.yaml")["steps"].values()} == {
        "cached"
    }
    command("export", "pipeline.yaml", "data", "s3://bucket/out")
    assert json.load(client.get_object(Bucket="bucket", Key="out/sizes.json")["Body"]) == {
        "00000.tar": 12
    }

    assert command("forget", "pipeline.yaml", "s3://bucket/photos/red/0.png", "--yes")["retrain"]
    assert command("gc", "pipeline.yaml", "--yes")["removed"]
    assert command("verify", "pipeline.yaml")["damaged"] == []
