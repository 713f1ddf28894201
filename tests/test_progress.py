import time

from secondsite import progress


def test_a_log_shows_progress_during_one_long_piece_of_work(monkeypatch, capsys):
    monkeypatch.setattr(progress, "FIRST_LOG_SECONDS", 0.01)
    monkeypatch.setattr(progress, "LOG_SECONDS", 0.01)
    log = ""
    for line in progress.tracked("Growing", ["Growing: 0%\n", "Growing: 50%, about "]):
        for _ in range(3000):
            if line in (log := log + capsys.readouterr().err):
                break
            time.sleep(0.01)
        assert line in log
