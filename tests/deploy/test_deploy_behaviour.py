"""What an orchestrator and an installer rely on."""

import http.client
import os
import signal
import subprocess
import sys
import sysconfig
import time
import zipfile

import pytest

from support import collector as harness
from support.admin import admin, status
from support.collector import forebay, read_lake
from support.programs import ROOT, need, unavailable
from support.servers import wait_until


def test_a_delayed_stop_is_unready_and_still_stores(serve):
    collector = serve("--shutdown-delay", "4s", "--processes", 2)
    kept_alive = http.client.HTTPConnection("127.0.0.1", collector.port)
    kept_alive.connect()
    began = time.monotonic()
    collector.process.send_signal(signal.SIGTERM)
    wait_until(lambda: all(collector.get("/readyz").status == 503 for _ in range(10)))
    assert collector.get("/healthz").status == 200
    assert collector.post("/events", {"n": 1}).status == 200
    kept_alive.request("POST", "/events", b'{"n": 2}')
    assert kept_alive.getresponse().status == 200
    kept_alive.close()
    assert not status(collector)["ready"]
    assert collector.process.wait(60) == 0
    assert time.monotonic() - began >= 4
    assert collector.events() == [{"n": 1}, {"n": 2}]


@pytest.mark.parametrize("spool", [".", "forebay-data/spool"])
def test_a_volume_under_fs_group_serves_and_drains(serve, tmp_path, monkeypatch, spool):
    """The volume is another user's, setgid, open to the group, and holds a closed lost+found."""
    if os.geteuid() != 0:
        unavailable("only root can hand a folder to another user")
    volume, lake, owner, group = tmp_path / "volume", tmp_path / "lake", 10002, 10001
    (volume / "lost+found").mkdir(0o700, parents=True)
    os.chown(volume / "lost+found", owner, owner)
    os.chown(volume, owner, group)
    volume.chmod(0o2775)
    # With no capabilities, uid 0 is an ordinary user that can still reach this checkout.
    unprivileged = [need("setpriv"), "--bounding-set=-all", "--inh-caps=-all", f"--groups={group}"]
    monkeypatch.setattr(harness, "FOREBAY", [*unprivileged, *harness.FOREBAY])
    options = ["--spool", spool, "--to", lake, "--flush-interval", "1h"]

    collector = serve(*options, folder=volume)
    assert collector.post("/events", {"n": 1}).status == 200
    collector.kill()
    [segment] = (volume / spool).rglob("*.seg")
    assert segment.stat().st_mode & 0o077 == 0
    for path in (volume / spool).rglob("*"):  # what the kubelet does at the next mount
        if path.name != "lost+found":
            path.chmod(path.stat().st_mode | (0o2770 if path.is_dir() else 0o660))
    drained = forebay("drain", *options, cwd=volume)
    assert drained.returncode == 0, drained.stderr
    assert len(read_lake(lake)) == 1


def test_the_wheel_works_outside_the_checkout(serve, tmp_path, monkeypatch):
    # Built from the source archive, so that this checks both.
    build = [sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, ROOT]
    subprocess.run(build, check=True)
    [wheel] = tmp_path.glob("*.whl")
    assert any(name.endswith("/LICENSE") for name in zipfile.ZipFile(wheel).namelist())
    venv = tmp_path / "venv"
    subprocess.run([sys.executable, "-m", "venv", venv], check=True)
    subprocess.run([venv / "bin/pip", "install", "--no-index", "--no-deps", wheel], check=True)
    # Lends it the dependencies. The checkout doesn't come along, as .pth files don't nest.
    [packages] = venv.glob("lib/*/site-packages")
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    monkeypatch.setattr(harness, "FOREBAY", [venv / "bin/forebay"])
    where = [venv / "bin/python", "-c", "import forebay; print(forebay.__file__)"]
    assert subprocess.check_output(where, cwd=tmp_path, text=True).startswith(str(venv))

    demo = forebay("demo", "--requests", 2000, cwd=tmp_path)
    assert demo.returncode == 0, demo.stderr
    collector = serve()
    page = admin(collector, "/")
    assert page.status == 200
    console = ROOT / "src/forebay/admin/dashboard"
    for path in console.rglob("*.*"):
        assert admin(collector, f"/assets/{path.relative_to(console)}").body == path.read_bytes()
    assert b"plotly.js v" in admin(collector, "/assets/plotly.js").body
    assert "default-src 'none'" in page.headers["Content-Security-Policy"]
    collector.stop()
