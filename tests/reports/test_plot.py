"""The picture shows what metrics.jsonl holds, however sparse or damaged that is."""

import json
import subprocess
import sys

import matplotlib
import pytest
from matplotlib.figure import Figure

import plot
from plain_rlvr.reports import curves

ROWS = [
    {"step": 0, "eval/gsm8k/avg@4": 0.25, "eval/gsm8k/stderr": 0.125, "eval/gsm8k/pass@4": 0.9},
    {"step": 1, "train/accuracy": 0.3, "policy/entropy": 1.5, "critic/explained_variance": None},
    {"step": 2, "train/accuracy": None, "policy/entropy": float("nan")},
    {"step": 3, "train/accuracy": 0.6, "policy/entropy": 1.0, "eval/gsm8k/avg@4": 0.5},
]


def write_run(folder, rows, tail=""):
    folder.mkdir(parents=True)
    (folder / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows) + tail)
    return folder


@pytest.fixture
def draw(monkeypatch, tmp_path):
    """Plot some runs, and return the figure that would have been saved."""
    figures = []
    monkeypatch.setattr(Figure, "savefig", lambda figure, *args, **kwargs: figures.append(figure))

    def draw(*runs):
        plot.plot(runs, tmp_path / "curves.png")
        return figures[-1]

    return draw


def panels(figure):
    return {axes.get_title(): axes for axes in figure.axes}


def test_gaps_empty_panels_and_a_torn_line_are_left_out(tmp_path, draw, capsys):
    drawn = panels(draw(write_run(tmp_path / "run", ROWS, tail='{"step": 4, "train/accuracy": 0.')))
    assert list(drawn) == ["eval/gsm8k/avg@4", "train/accuracy", "policy/entropy"]
    assert drawn["train/accuracy"].lines[0].get_xydata().tolist() == [[1, 0.3], [3, 0.6]]
    assert drawn["policy/entropy"].lines[0].get_xydata().tolist() == [[1, 1.5], [3, 1.0]]
    assert capsys.readouterr().err == ""


def test_a_bad_line_is_reported_and_costs_no_other(tmp_path, draw, capsys):
    drawn = panels(draw(write_run(tmp_path / "run", ROWS, tail='oops\n{"step": 4, "train/accuracy": 1}\n')))
    assert drawn["train/accuracy"].lines[0].get_xydata().tolist() == [[1, 0.3], [3, 0.6], [4, 1]]
    assert f"ignoring 1 of the lines of {tmp_path}/run/metrics.jsonl" in capsys.readouterr().err


def test_evaluations_carry_their_standard_errors(tmp_path, draw):
    axes = panels(draw(write_run(tmp_path / "run", ROWS)))["eval/gsm8k/avg@4"]
    [points], [bars] = axes.lines, axes.collections
    assert points.get_xydata().tolist() == [[0, 0.25], [3, 0.5]] and points.get_marker() == "o"
    assert [bar[:, 1].tolist() for bar in bars.get_segments()] == [[0.125, 0.375], [0.5, 0.5]]


def test_a_run_that_has_only_been_evaluated_is_drawn(tmp_path, draw):
    assert list(panels(draw(write_run(tmp_path / "run", ROWS[:1])))) == ["eval/gsm8k/avg@4"]


def test_a_run_that_lacks_the_last_panel_keeps_its_colour_in_the_legend(tmp_path, draw):
    figure = draw(write_run(tmp_path / "begun", ROWS[:1]), write_run(tmp_path / "run", ROWS))
    colours = [line.get_color() for line in figure.axes[0].lines]
    assert [line.get_color() for line in figure.legends[0].get_lines()] == colours and len(set(colours)) == 2


def test_runs_in_folders_of_one_name_are_told_apart(tmp_path, draw):
    runs = [write_run(tmp_path / name / "seed0", ROWS) for name in ("dapo", "grpo")]
    figure = draw(*runs)
    assert [text.get_text() for text in figure.legends[0].get_texts()] == [str(run) for run in runs]
    assert len({line.get_color() for line in figure.axes[1].lines}) == 2


def test_odd_names_stay_plain_text(tmp_path, monkeypatch):
    monkeypatch.setitem(matplotlib.rcParams, "svg.fonttype", "none")
    rows = [{"step": 0, "eval/_my$^$set/avg@1": 0.5}]
    plot.plot([write_run(tmp_path / "_a$_$b", rows)], tmp_path / "curves.svg")
    picture = (tmp_path / "curves.svg").read_text()
    assert ">_a$_$b<" in picture and ">eval/_my$^$set/avg@1<" in picture


def test_mistakes_are_named(tmp_path):
    out = tmp_path / "curves.png"
    with pytest.raises(SystemExit, match="absent/metrics.jsonl does not exist"):
        plot.plot([tmp_path / "absent"], out)
    with pytest.raises(SystemExit, match="nothing to draw in empty"):
        plot.plot([write_run(tmp_path / "empty", [])], out)
    with pytest.raises(SystemExit, match="--out .* does not name a picture"):
        plot.plot([write_run(tmp_path / "run", ROWS)], tmp_path / "curves")


def test_the_command_writes_into_the_first_run_without_torch(tmp_path):
    every_panel = {"step": 4, "train/response_length": 9, "policy/clip_fraction": 0, "critic/explained_variance": -7}
    runs = [write_run(tmp_path / "first", ROWS), write_run(tmp_path / "second", [every_panel])]
    result = subprocess.run([sys.executable, "-X", "importtime", plot.__file__, *runs], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-2000:]
    assert (runs[0] / "curves.png").read_bytes().startswith(b"\x89PNG")
    assert "torch" not in [line.split("|")[-1].strip() for line in result.stderr.splitlines()]


def test_seeds_are_a_mean_in_a_band_and_any_metric_can_be_named(tmp_path, monkeypatch):
    runs, figures = [], []
    for seed, lr in enumerate([1, 1, 2]):
        runs.append(write_run(tmp_path / str(seed), [{"step": step, "own/x": step + 2 * seed} for step in (1, 2)]))
        config = {"format_version": 1, "settings": {"seed": seed, "out": str(seed), "lr": lr}}
        config["contents"] = {"--data": "same"}
        (runs[-1] / "config.json").write_text(json.dumps(config))
    monkeypatch.setattr(Figure, "savefig", lambda figure, *args, **kwargs: figures.append(figure))
    plot.plot(runs, tmp_path / "x.png", ["own/x"])
    axes = panels(figures[0])["own/x"]
    assert [list(line.get_ydata()) for line in axes.lines] == [[2, 3], [5, 6]]
    (band,) = axes.collections
    assert {tuple(point) for point in band.get_paths()[0].vertices} == {(1, 1), (1, 3), (2, 2), (2, 4)}
    with pytest.raises(SystemExit, match="no run has --metric own/y; there are own/x"):
        plot.plot(runs, tmp_path / "x.png", ["own/y"])


def test_no_name_in_an_error_can_steer_the_terminal(tmp_path):
    (tmp_path / "metrics.jsonl").write_text(json.dumps({"step": 1, "a\x1b[2J": 1}) + "\n")
    for run, metrics in [(tmp_path, ["b\x1b[2J"]), (tmp_path / "c\x1b[2J", [])]:
        with pytest.raises(SystemExit, match=r"\\x1b\[2J") as refusal:
            curves.plot([run], tmp_path / "out.png", metrics)
        assert "\x1b" not in str(refusal.value)
