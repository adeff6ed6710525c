"""`benchmarks startup`, rehearsed on a tiny model."""

import sys

from benchmarks.startup import first_result
from corpus.layout import write_case
from tests.support.stored import feeds_for, save_model


def test_it_reports_each_side_and_who_imported_the_compiler(tmp_path, monkeypatch, capsys):
    def build(path):
        save_model(path)
        return [feeds_for(0), feeds_for(0, rows=9)]

    write_case(tmp_path / "tiny", build)
    monkeypatch.setattr(sys, "argv", ["startup", "--corpus", str(tmp_path), "--repeats", "1"])
    assert first_result.main() == 0
    lines = capsys.readouterr().out.splitlines()
    rows = [line[2:-2].split(" | ") for line in lines if line.startswith("| tiny")]
    assert [(row[1], row[-1]) for row in rows] == [
        ("onnxruntime", ""),
        ("preheat, cache filled", "no"),
        ("preheat, cache empty", "yes"),
        ("9x160", "no"),
        ("9x160", ""),
    ]
