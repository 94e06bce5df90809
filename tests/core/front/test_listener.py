import socket
import tempfile

from tests.support import cli


def test_a_stale_socket_is_reused_and_a_live_one_is_not(serve):
    with tempfile.TemporaryDirectory() as folder:  # Short enough for a socket's path.
        with socket.socket(socket.AF_UNIX) as stale:
            stale.bind(f"{folder}/a b")
        worker = serve("tflite", "--listen", f"unix:{folder}/a%20b")
        refusal = cli("serve", "tflite", "--listen", f"unix://{folder}/a%20b", status=1).stderr
        assert "already in use" in refusal
        with worker.connect(retry_for=0) as ob:
            assert ob.tflite.status().front_pid == worker.process.pid
        worker.process.terminate()
        worker.process.wait()


def test_workers_that_start_together_cannot_advertise_one_address():
    flags = ("--no-token", "--advertise=127.0.0.1:1", "--port-offset=1")
    assert "address of one worker" in cli("serve", "tflite", *flags, status=1).stderr
