"""An agent and its tools, for a process of their own. It kills itself at the step that KILL_AT names."""

import json
import os
import signal
import sys
from datetime import timedelta
from urllib.request import ProxyHandler, Request, build_opener

import undodb


def _pass(step):
    if os.environ.get("KILL_AT") == step:
        os.kill(os.getpid(), signal.SIGKILL)


def _post(what, **body):
    headers = {"Idempotency-Key": undodb.current_call().idempotency_key}
    request = Request(f"{os.environ['PAYMENTS']}/{what}", json.dumps(body).encode(), headers)
    _pass(f"before {what}")
    with build_opener(ProxyHandler({})).open(request, timeout=60) as response:
        answer = json.load(response)
    _pass(f"after {what}")
    return answer


def refund(call):
    _post("refund", charge=call.result["id"])


@undodb.tool(name="payments.charge", tier="compensable", compensate=refund, volatile="request_id")
def charge(amount, request_id):
    return _post("charge", amount=amount, request_id=request_id)


@undodb.tool(name="payments.charge_later", tier="compensable", compensate=refund, hold=timedelta())
def charge_later(amount):
    return _post("charge", amount=amount)


@undodb.tool(name="payments.notify", tier="compensable", hold=timedelta())
def notify(number):
    _post("notify", number=number)


@undodb.tool(name="payments.pay_out", tier="irreversible", hold=timedelta())
def pay_out(amount):
    _post("payout", amount=amount)


def take_payment(dsn, *, is_accepted):
    with undodb.connect(dsn, actor="bot") as conn:
        with conn.task("Take a payment", key="pay-1", rules=[lambda _: is_accepted]) as task:
            conn.execute("UPDATE orders SET total = total + 1 WHERE id = 1")
            paid = charge(5, request_id=os.getpid())
            conn.execute("INSERT INTO notes (body) VALUES (%s)", [f"charge {paid['id']}"])
            _pass("before the verdict")
        return task


if __name__ == "__main__":
    take_payment(sys.argv[1], is_accepted=sys.argv[2] == "accepted")
