"""A server on a cluster that it did not start, against stand-ins for Serve."""

from types import SimpleNamespace

from ray import serve
from ray.serve.schema import ApplicationStatusOverview, DeploymentStatusOverview, ServeStatus

from foretell.services.runtime import deployment


def test_withdrawing_ends_only_once_serve_has_heard_of_every_deletion(monkeypatch):
    states, on_their_way = dict.fromkeys(("asr", "edge", "another's"), "DEPLOYING"), []

    def status():
        if on_their_way:
            states[on_their_way.pop(0)] = "DELETING"
        return SimpleNamespace(applications={name: SimpleNamespace(status=s) for name, s in states.items()})

    monkeypatch.setattr(serve, "status", status)
    monkeypatch.setattr(serve, "delete", lambda name, _blocking: on_their_way.append(name))
    deployment.withdraw(["asr", "vlm", "edge"])
    assert states == {"asr": "DELETING", "edge": "DELETING", "another's": "DEPLOYING"}


def test_a_replica_that_cannot_start_gives_one_line(monkeypatch):
    def failed(line):
        text = f"The deployment failed to start 3 times. Error:\nTraceback:\n  File ...\n{line}\n"
        model = DeploymentStatusOverview("DEPLOY_FAILED", "REPLICA_STARTUP_FAILED", {}, text)
        return ApplicationStatusOverview("DEPLOY_FAILED", "Failed to update", 0, {"Model": model})

    status = ServeStatus(applications={"another's": failed("KeyError"), "asr": failed("MemoryError")})
    monkeypatch.setattr(serve, "status", lambda: status)
    assert deployment._failure(["asr", "edge"]) == "asr failed to start: MemoryError"
