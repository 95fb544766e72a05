"""Taking applications off a cluster, against a stand-in for Serve that is slow to hear."""

from types import SimpleNamespace

from ray import serve

from foretell.services import driver


def test_withdrawing_ends_only_once_serve_has_heard_of_every_deletion(monkeypatch):
    states, on_their_way = dict.fromkeys(("asr", "edge", "another's"), "DEPLOYING"), []

    def status():
        if on_their_way:
            states[on_their_way.pop(0)] = "DELETING"
        return SimpleNamespace(applications={name: SimpleNamespace(status=s) for name, s in states.items()})

    monkeypatch.setattr(serve, "status", status)
    monkeypatch.setattr(serve, "delete", lambda name, _blocking: on_their_way.append(name))
    driver._withdraw(["asr", "vlm", "edge"])
    assert states == {"asr": "DELETING", "edge": "DELETING", "another's": "DEPLOYING"}
