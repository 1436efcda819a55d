from jaxsel._core import progress


def test_task_estimates_remaining_time(monkeypatch):
    task = progress._ProgressTask("Head to head", 8, start_time=100.0)
    monkeypatch.setattr(progress.time, "monotonic", lambda: 110.0)
    assert str(task) == "Head to head"
    task.update(2)
    assert str(task) == "Head to head: 25%, about 30 s left"
