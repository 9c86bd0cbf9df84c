import socket

from kvproof.guest import ports


def test_claims_never_share_a_port_and_a_server_can_bind_one(monkeypatch):
    monkeypatch.setattr(ports, "_CANDIDATES", range(21_000, 21_260))
    first, second = ports.Claim(60), ports.Claim(60)
    try:
        assert len({*first.ports, *second.ports}) == 120
        socket.create_server(("127.0.0.1", first.ports[0])).close()
    finally:
        first.release()
        second.release()
