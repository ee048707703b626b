import logging

from gaudi_spec.host import progress


def test_without_a_terminal_only_logged_work_gives_its_time_left(monkeypatch, caplog, capsys):
    monkeypatch.setattr(progress, "_LOG_SECONDS", 1e-9)
    with caplog.at_level(logging.INFO, "gaudi_spec"):
        for logged in (False, True):
            assert list(progress.progress_bar(range(2), description="Compiling", logged=logged)) == [0, 1]
    assert caplog.messages == [f"Compiling: {done} of 2, about 00:00 left." for done in (1, 2)]
    assert "\r" not in capsys.readouterr().err
