import sys

from tvmdeploy.cli.progress import shown_progress
from tvmdeploy.progress import Step

STEPS = [
    Step("Building"),
    Step("Sending a small file", 10, 10),
    *(Step("Sending weights", done, 8_000_000) for done in range(0, 8_000_001, 2_000_000)),
]


def show_all():
    with shown_progress() as progress:
        for step in STEPS:
            progress(step)


def test_a_log_gets_one_line_for_each_long_step(capsys):
    show_all()
    assert capsys.readouterr() == ("", "Building\nSending weights (8.0 MB)\n")


def test_a_terminal_gets_a_bar(capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    show_all()
    text = capsys.readouterr().err
    assert "[##########          ]  50%\r" in text
    assert text.endswith("100%\r\n")
