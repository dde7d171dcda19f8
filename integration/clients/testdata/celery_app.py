"""A Celery app with default settings. CELERY_BROKER_URL names the broker."""

import json
import os
import sys

from celery import Celery, Task, signals
from celery.worker.request import Request

app = Celery("celery_app")
if "NO_REMOTE_CONTROL" in os.environ:
    app.conf.worker_enable_remote_control = False


def record(event: str, customer: int, seq: int) -> None:
    # The worker turns sys.stdout into its log.
    os.write(1, (json.dumps({"event": event, "customer": customer, "seq": seq}) + "\n").encode())


@signals.task_received.connect
def received(request: Request, **_: object) -> None:
    record("retried" if request.request_dict["retries"] else "", *request.args)


@app.task(bind=True, name="ship")
def ship(self: Task, customer: int, seq: int) -> None:
    if seq % 10 == 3 and not self.request.retries:
        raise self.retry(countdown=0.2)
    record("done", customer, seq)


if __name__ == "__main__":
    for line in sys.stdin:
        order = json.loads(line)
        ship.apply_async((order["customer"], order["seq"]), countdown=3 if order["seq"] % 10 < 3 else None)
        print(line.strip(), flush=True)
