"""Has the cluster answer for the images that are new, then writes the table and the index."""

from cluster.worker import Deferred
from stages.corpus.corpus import Corpus
from stages.corpus.rows import Role
from stages.corpus.unknown import LOCATION, fill_on_devices
from stages.hashing import digest
from stages.model_source import digest_of_model, is_small, place_of
from stages.output import Output
from stages.predict.parts import PartWriter, id_types, integer_columns
from stages.predict.question import Question
from stages.predict.stage import Predict
from stages.predict.tables import ANSWERS
from stages.shards.dataset import Dataset, require_samples
from stages.shards.memo import Memo
from stages.shards.summary import summarise
from stages.shards.writer import account_for, log_samples
from stages.stage import Context

REVISION = 1
IMAGES_PER_TASK, PAGES_PER_TASK = 512, 32


def predict(context: Context, stage: Predict) -> Output:
    dataset, question = context.dataset(stage.from_), Question.taken_from(stage)
    require_samples(stage.from_, dataset)
    model = digest_of_model(stage.model, context, "model")
    name = digest([REVISION, model, question.chosen(), stage.precision])[:16]
    memo = Memo(context.storage, f"answers-{name}", ANSWERS)
    place = place_of(stage.model, context)
    answerer = Deferred("stages.predict.worker:Answerer", place, question, stage.precision, memo)
    with Corpus.sized_for(context, [dataset]) as corpus:
        sections = [dataset.section(n, n + 1) for n in range(len(dataset.output.files))]
        ids = id_types(stage, corpus.map(integer_columns, sections))
        corpus.add([dataset], Role.INPUT, lambda block: block.select([*LOCATION, "layout"]))
        size = PAGES_PER_TASK if dataset.has_pages else IMAGES_PER_TASK
        small = is_small(stage.model, context, "model")
        new = fill_on_devices(corpus, memo, lambda block: block, size, answerer, small)
        corpus.announce("writing the table")
        writer = PartWriter(stage, memo, context.attempt_folder, ids, _columns(dataset, memo))
        written = corpus.map(writer, list(enumerate(sections)))
    parts, tars = [part for part, _ in written], {tar.path: tar for tar in dataset.output.tars}
    output = summarise(parts, tars, filter(None, dataset.output.subsets))
    log_samples(context, account_for(context, parts, output, max_rejected=1))
    output = output.with_fields(
        tables=[table for _, table in written], stored_with=dataset.output.stored_with
    )
    return output.with_metrics(processed=new, shards_built=0, shards_reused=len(output.tars))


def _columns(dataset: Dataset, memo: Memo) -> list[str]:
    """Those that the task fills, going by the first answers."""
    answers = memo.look_up(next(dataset.parts(LOCATION))).flatten()
    given = [
        name for name, own in zip(ANSWERS.names, answers, strict=True) if own.null_count < len(own)
    ]
    return list(dict.fromkeys(["key", "source", *["page"] * dataset.has_pages, *given, "error"]))
