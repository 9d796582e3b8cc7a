"""A test set that no longer changes. It has its own copy of its images."""

from cluster.errors import Failure
from cluster.storage import Storage
from stages.corpus.corpus import Corpus
from stages.corpus.rows import Role
from stages.curate.publishing import copy_to_shards, write_index
from stages.output import Output, Record, commit, read_records
from stages.shards.dataset import Dataset
from stages.shards.pool import Pool
from stages.shards.summary import summarise
from stages.shards.writer import ROWS_PER_PART
from stages.stage import Context

FOLDER = "frozen"


class Frozen(Record):
    output: Output


def frozen_set(storage: Storage, name: str) -> Dataset | None:
    for record in read_records(storage, Frozen, [_path_of(name)]).values():
        if damaged := storage.damaged(record.output.stored):
            remedy = "restore it, or give freeze_test another name"
            raise Failure(f"The frozen test set's {damaged[0].path} is damaged; {remedy}.")
        return Dataset(storage, record.output)
    return None


def freeze(context: Context, name: str, test: Dataset) -> None:
    if not len(test):
        raise Failure("The test split is empty, so there is nothing to freeze; give it more.")
    with Corpus.sized_for(context, [test]) as corpus:
        corpus.add([test], Role.FROZEN)
        pool = Pool.open(context.storage, f"{FOLDER}/{name}/shards")
        tars = {tar.path: tar for tar in copy_to_shards(corpus, pool, ROWS_PER_PART)}
        parts = write_index(corpus, f"{FOLDER}/{name}/{context.attempt}")
    mine = Frozen(output=summarise(parts, tars, ["test"]))
    if commit(context.storage, _path_of(name), mine).output.digest != mine.output.digest:
        raise Failure(f"Another run has just frozen a test set as {name}; run again to use it.")


def _path_of(name: str) -> str:
    return f"{FOLDER}/{name}/manifest.json"
