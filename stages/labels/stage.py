"""The `labels` stage."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Self

from pydantic import Field, model_validator

from cluster.listing import File
from stages.errors import SettingsError
from stages.events import Note
from stages.ingest.base import ImageStage, column_of
from stages.labels.labeller import Labeller
from stages.labels.names import commas_separate, is_id
from stages.labels.prompts import DEFAULT_PROMPTS, Prompts
from stages.output import Output
from stages.settings import Location, Reference, Words
from stages.sources.entry import Wanted, as_texts
from stages.stage import Context, Stage

if TYPE_CHECKING:
    from stages.shards.index import Row


class Labels(ImageStage):
    """Stores labelled images, with captions rendered from the labels."""

    source: Location | None = None
    """Class folders, a tar for each class, WebDataset shards with .cls members, COCO instance
    JSON, or a table of images and labels."""
    from_: Reference | None = Field(None, alias="from")
    """In place of `source`: an earlier step, whose images and splits are reused."""
    label_column: Words = ()
    """The column or columns of labels. By default they are looked for."""
    label_separator: str | None = None
    """The characters between a cell's labels. By default `;`, `|` and, unless they look like
    synonyms, commas."""
    names: Location | None = None
    """A file that maps ids to names."""
    prompts: Prompts = DEFAULT_PROMPTS
    """Each sample's caption is one of these, with its names in place of `{}`."""

    @model_validator(mode="after")
    def _names_its_column(self) -> Self:
        if self.from_ and not self.label_column:
            raise ValueError("with from, name the column of labels with label_column")
        return self

    def wanted(self) -> Wanted:
        columns = self.label_column
        return Wanted("label", columns, self.image_column, self.kept_columns(), self.images)

    def source_files(self) -> dict[str, list[File]]:
        files = super().source_files()
        _names_in(files)  # Refuse a bad file now, before any work.
        return files

    def check_input(self, setting: str, reference: Reference, earlier: Stage) -> None:
        super().check_input(setting, reference, earlier)
        if isinstance(earlier, ImageStage) and earlier.source:
            for name in {*self.label_column, *self.kept_columns()} - {*earlier.kept_columns()}:
                message = f"{reference.step} does not keep {name}; add it to its keep_columns."
                raise SettingsError(message, "label_column")

    def split_names(self) -> list[str] | None:
        return None if self._inherits_splits else super().split_names()

    def stores_shards(self) -> bool:
        return not self.from_

    @property
    def _inherits_splits(self) -> bool:
        return bool(self.from_ and not (self.splits or self.split_by or self.split_column))

    def run(self, context: Context) -> Output:
        from stages.ingest.build import build_dataset
        from stages.sources.image_tables import Tables

        if self.from_:
            return self._relabel(context, self.from_)
        source = self.open_source(context.files["source"])
        cells = {text for entry in source.entries(context) for text in entry.texts}
        describe = self._labeller(context, cells, in_table=isinstance(source, Tables))
        return build_dataset(context, self, source.entries(context), describe)

    def _relabel(self, context: Context, earlier: Reference) -> Output:
        from stages.shards.writer import log_samples, write_dataset

        dataset = context.dataset(earlier)

        def cells_of(row: "Row") -> list[str]:
            values = (column_of(row, name, "label_column") for name in self.label_column)
            return [text for value in values for text in as_texts(value)]

        cells = {cell for row in dataset.rows() for cell in cells_of(row)}
        describe = self._labeller(context, cells, in_table=True)
        bare = (row._replace(captions=(), original_captions=()) for row in dataset.rows())
        rows: Iterator[Row] = (self.within_limits(describe(row, cells_of(row))) for row in bare)
        if not self._inherits_splits:
            rows = map(self.with_split, rows)
        splits = self.split_names() or filter(None, dataset.output.subsets)
        tars = {tar.path: tar for tar in dataset.output.tars}
        output = write_dataset(context, rows, tars, splits, self.max_rejected)
        log_samples(context, output)
        output = output.with_fields(stored_with=dataset.output.stored_with)
        return output.with_metrics(processed=0, shards_built=0, shards_reused=len(output.tars))

    def _labeller(self, context: Context, cells: set[str], in_table: bool) -> Labeller:
        names = _names_in(context.files)
        separators = self.label_separator
        if separators is None:
            separators = (";|," if commas_separate(cells) else ";|") if in_table else ""
        if not names and cells and all(is_id(cell.removesuffix(".0")) for cell in cells):
            context.log(Note("The labels are numbers. If they stand for names, set `names`."))
        return Labeller(cells, separators, names, self.prompts)


def _names_in(files: Mapping[str, list[File]]) -> dict[str, str]:
    if "names" not in files:
        return {}
    from stages.labels.name_files import read_names

    return {key: name for file in files["names"] for key, name in read_names(file).items()}
