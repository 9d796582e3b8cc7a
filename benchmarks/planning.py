"""The driver's memory on a very long list, up to the first finished shard. Nothing is requested."""

import argparse
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks.common import SHARDMILL, timed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=10_000_000)
    rows = parser.parse_args().rows
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch, "p.yaml")
        file.write_text("steps: {web: {stage: ingest, source: urls.csv}}")
        with Path(scratch, "urls.csv").open("w") as urls:
            urls.write("url,caption\n")
            # With no allow_hosts, each is refused before any connection.
            urls.writelines(
                f"http://127.0.1.{n % 200}/{n}.jpg,photo number {n}\n" for n in range(rows)
            )
        print(f"plan: {timed([SHARDMILL, 'plan', file]).seconds:.1f} s", flush=True)
        started, peak = time.monotonic(), 0
        with psutil.Popen([SHARDMILL, "run", file]) as driver:
            while driver.poll() is None and not any(
                Path(scratch).glob(".shardmill/images/*/*.json")
            ):
                peak = max(peak, driver.memory_info().rss)
                time.sleep(0.5)
            driver.terminate()
            print(
                f"run: {time.monotonic() - started:.0f} s to the first shard, "
                f"peak RSS {peak / 1e6:.0f} MB"
            )


if __name__ == "__main__":
    main()
