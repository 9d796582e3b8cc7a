import pytest

import pipeline
from pipeline.loading import load
from stages.errors import SettingsError

GOOD = """\
name: pets
steps:
  data:
    stage: labels
    source: photos
  model:
    stage: pretrain
    method: coca
    from: data.train
    minutes: 3
  scores:
    stage: evaluate
    model: model
    from: data.test
    tasks: [zero_shot]
"""


@pytest.fixture
def file(tmp_path):
    (tmp_path / "photos/cat").mkdir(parents=True)
    (tmp_path / "photos/cat/1.png").touch()
    (path := tmp_path / "p.yaml").write_text(GOOD)
    return path


@pytest.mark.parametrize(
    ("right", "wrong", "line", "message"),
    [
        ("source:", "sorce:", 5, "data: there is no setting sorce. Did you mean source?"),
        ("name:", "nmae:", 1, "there is no setting nmae. Did you mean name?"),
        ("labels", "lables", 4, "data: there is no stage lables. Did you mean labels?"),
        ("    stage: labels\n", "", 3, "data: it needs a `stage`. Choose from: "),
        ("labels", "nowhere:Mine", 4, "cannot import nowhere:Mine"),
        ("photos", "fotos", 5, "fotos does not exist; correct the path."),
        ("photos", "${UNSET_VARIABLE}/x", 5, "UNSET_VARIABLE is not set"),
        ("photos", "nonsense://x", 5, "Protocol not known: nonsense"),
        ("    method: coca\n", "", 6, "model: method is missing; add it."),
        ("coca", "cocoa", 8, "there is no method cocoa. Did you mean coca?"),
        ("minutes: 3", "size: huge", 10, "there is no size huge."),
        (
            "minutes: 3",
            "minutes: three",
            10,
            "model.minutes is three, but it should be a valid number.",
        ),
        ("minutes: 3", "minutes: -1", 10, "but it should be greater than 0."),
        (
            "minutes: 3",
            "minutes: 3\n    epochs: 1",
            6,
            "epochs and minutes are each a budget; keep one.",
        ),
        ("minutes: 3", "minutes: 3\n    minutes: 4", 11, "minutes is given twice"),
        ("minutes: 3", "batch_size: 2\n    workers: 3", 6, "serves at most 2 workers"),
        ("minutes: 3", "loss_weights: {captoin: 1}", 10, "Did you mean caption?"),
        ("data.train", "dta", 9, "there is no step dta. Did you mean data?"),
        ("data.train", "data.trian", 9, "data has no split trian. Did you mean train?"),
        ("data.train", "scores", 6, "cycle: model needs scores needs model"),
        (
            "model: model",
            "model: data",
            13,
            "data makes a dataset; name a step that makes a model.",
        ),
        ("labels", "ingest", 14, "zero_shot needs labels, and data has none"),
        ("[zero_shot]", "[zeroshot]", 15, "Did you mean zero_shot?"),
        ("[zero_shot]", "[zero_shot", 15, "this is not YAML"),
        ("    source", "\tsource", 5, "Indent with spaces"),
        ("  data:", "  my.data:", 3, "'my.data' is not a name"),
        ("photos", "photos\n    splits: {a: 0.5, b: 0.6}", 6, "add up to 1.1"),
    ],
)
def test_a_wrong_file_is_refused_with_its_line_and_the_remedy(file, right, wrong, line, message):
    file.write_text(GOOD.replace(right, wrong, 1))
    with pytest.raises(SettingsError) as raised:
        pipeline.run(file)
    assert str(raised.value).startswith(f"{file}:{line}: ")
    assert message in str(raised.value)
    assert not (file.parent / ".shardmill").exists()


@pytest.mark.parametrize(
    "text",
    ["", "- a", "steps:", "steps: {a: 1}", "steps: &a {b: *a}", "[" * 5000, "\0",
     "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(9))],
    ids=range(8),
)  # fmt: skip
def test_what_is_no_pipeline_at_all_is_refused(file, text):
    file.write_text(text)
    with pytest.raises(SettingsError, match=r"p\.yaml"):
        load(file)


def test_values_mean_what_people_mean(file):
    text = GOOD.replace("photos", "photos\n    resize_mode: no").replace(
        "minutes: 3", "lr: 3e-4\n    flip: yes"
    )
    file.write_bytes(("\ufeff" + text).replace("\n", "\r\n").encode())
    steps = load(file).steps
    assert steps["data"].stage.resize_mode == "no"
    assert (steps["model"].stage.lr, steps["model"].stage.flip) == (0.0003, True)


def test_steps_may_be_written_in_any_order_and_share_settings(file):
    file.write_text("""\
steps:
  model: {stage: pretrain, method: coca, from: [a, b]}
  a: &shared {stage: labels, source: photos, image_size: 64}
  b: {<<: *shared, image_size: 32}
""")
    steps = load(file).steps
    assert list(steps) == ["a", "b", "model"]
    assert (steps["b"].stage.image_size, steps["b"].stage.source) == (
        32,
        str(file.parent / "photos"),
    )


def test_overrides(file):
    overrides = {"model.max_steps": "5", "model.loss_weights.caption": 0, "root": "elsewhere"}
    loaded = load(file, overrides | {"model.from": "{data.val: 2}"})
    model = loaded.steps["model"].stage
    assert (model.max_steps, model.minutes, model.loss_weights) == (5, None, {"caption": 0})
    assert model.from_ == {"data.val": 2}
    assert loaded.storage.root == str(file.parent / "elsewhere")
    with pytest.raises(SettingsError, match=r"^--set model\.lrr: .*Did you mean lr\?"):
        load(file, {"model.lrr": "1"})
    with pytest.raises(SettingsError, match=r"Did you mean model\?"):
        load(file, {"modle.lr": "1"})


def test_until_takes_only_what_a_step_needs(file):
    assert list(pipeline.plan(file, until="model")) == ["data", "model"]
