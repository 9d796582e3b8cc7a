import re
import shutil
import signal
import urllib.request
from ipaddress import ip_address

import pytest

OWN_STAGE = """\
from stages.hashing import digest
from stages.output import Output
from stages.settings import Reference
from stages.stage import Stage


def pixels(row):
    return row.width * row.height


class Area(Stage):
    produces = "scores"
    of: Reference

    def run(self, context):
        print("a stage may print")
        total = sum(context.cluster.map(pixels, context.dataset(self.of).rows()))
        return Output(digest=digest(total), metrics={"pixels": total})
"""


def test_it_works_beside_a_users_own_pipeline_and_stages(standalone):
    for name in ("pipeline.py", "stages/__init__.py", "cluster.py"):
        standalone.write(name, "raise ImportError('This is the user\\'s own.')")
    standalone.write("mine.py", OWN_STAGE)
    standalone.colours(each=1)
    standalone.define(
        data={"stage": "labels", "source": "photos"}, area={"stage": "mine:Area", "of": "data"}
    )
    first = standalone.command("run", "pipeline.yaml", "--json")
    assert first["steps"]["area"]["metrics"] == {"pixels": 3 * 40 * 32}

    process = standalone.start("run", "pipeline.yaml", environment={"PYTHONPROFILEIMPORTTIME": "1"})
    imported = set(re.findall(r"\| +(\w+)", process.communicate()[1]))
    assert "pydantic" in imported
    assert imported.isdisjoint({"ray", "mlflow", "torch"})

    viewer = standalone.start("ui", "pipeline.yaml")
    address = viewer.stdout.readline().partition("#")[0]
    with urllib.request.urlopen(
        f"{address}api/2.0/mlflow/runs/get?run_id={first['run_id']}"
    ) as reply:
        assert b"FINISHED" in reply.read()
    viewer.send_signal(signal.SIGINT)
    viewer.communicate()
    assert viewer.returncode == 0


def test_exit_codes(standalone):
    standalone.write("photos/cat/1.png", "junk")
    standalone.define(data={"stage": "labels", "source": "photos"})
    assert "Did you mean data?" in standalone.command(
        "run", "pipeline.yaml", "--until", "dta", code=2
    )
    assert (
        "STEP.KEY=VALUE"
        in standalone.command("plan", "pipeline.yaml", "--set", "x", "--json", code=2)["error"]
    )
    assert "--bogus" in standalone.command("run", "pipeline.yaml", "--bogus", code=2)
    assert "absent.yaml" in standalone.command("run", "absent.yaml", code=2)
    assert standalone.command("plan", "pipeline.yaml").split() == ["data", "labels", "run", "new"]
    assert (
        standalone.command("run", "pipeline.yaml", "--json", code=1)["steps"]["data"]["status"]
        == "failed"
    )


@pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")
def test_the_demo_learns_and_touches_neither_the_network_nor_the_home_folder(standalone, tmp_path):
    def traced(name, *arguments):
        calls = "trace=connect,bind,sendto,sendmsg,sendmmsg"
        prefix = [
            "strace",
            "-f",
            "--seccomp-bpf",
            "-qq",
            "-s",
            "0",
            "-e",
            calls,
            "-o",
            tmp_path / name,
        ]
        return standalone.command(*arguments, "--json", prefix=prefix)

    steps = traced("one", "demo", "demo")["steps"]
    assert steps["scores"]["metrics"]["zero_shot/top1"] > 0.9
    assert [steps["papers"]["metrics"][name] for name in ("samples", "regions")] == [3, 9]
    traced(
        "two", "run", "demo/digits.yaml", "--set", "model.workers=2", "--set", "model.max_steps=2"
    )

    trace = (tmp_path / "one").read_text() + (tmp_path / "two").read_text()
    addresses = set(re.findall(r'(?:inet_addr\(|inet_pton\(AF_INET6, )"([^"]+)"', trace))
    assert "127.0.0.1" in addresses
    assert [a for a in addresses if not ip_address(a.removeprefix("::ffff:")).is_loopback] == []
    assert "htons(53)" not in trace
    assert list((tmp_path / "home").iterdir()) == []


def test_from_init_to_a_takedown(standalone):
    standalone.captioned(["a caption"] * 3)
    for path in standalone.folder.glob("photos/*.txt"):
        path.unlink()
    assert "dedup: near" in standalone.command("init", "photos")
    standalone.command("run", "pipeline.yaml")
    assert standalone.command("report", "pipeline.yaml").strip().endswith(".html")
    assert re.search(
        r"clean +curate +kept in", standalone.command("lineage", "pipeline.yaml", "1.jpg")
    )
    assert "add --yes" in standalone.command("forget", "pipeline.yaml", "photos/1.jpg")
    assert "Erased" in standalone.command("forget", "pipeline.yaml", "photos/1.jpg", "--yes")
    next(standalone.root.glob("images/*/*.tar")).unlink()
    assert "photos shard 0" in standalone.command("verify", "pipeline.yaml", code=1)
    assert "such as 3,7" in standalone.command(
        "reprocess", "pipeline.yaml", "photos", "--shards", "a", code=2
    )
    redone = standalone.command("reprocess", "pipeline.yaml", "photos", "--shards", "0", "--json")
    assert redone["steps"]["photos"]["metrics"]["processed"] == 2
    assert "To free" in standalone.command("gc", "pipeline.yaml")
