"""A Go module proxy in a folder, made from Debian's sources, so that no network is needed."""

import json
import os
import subprocess
import zipfile
from pathlib import Path

from tests.languages.puppet import built

DEBIAN = Path("/usr/share/gocode")
#: The two that go.mod names have its versions. The others' are only labels.
VERSIONS = {
    "google.golang.org/grpc": "v1.33.3",
    "google.golang.org/protobuf": "v1.28.1",
    "google.golang.org/genproto": "v0.1.0",
    "github.com/golang/protobuf": "v1.5.2",
    "golang.org/x/net": "v0.1.0",
    "golang.org/x/sys": "v0.1.0",
    "golang.org/x/text": "v0.1.0",
}


def serve(folder):
    """Returns the variables that make the go command use it, and nothing else."""
    gopath = {"GO111MODULE": "off", "GOPATH": f"{built('go/.gopath')}:{DEBIAN}"}
    listing = ["go", "list", "-deps", "-f", "{{.ImportPath}} {{.GoFiles}} {{.SFiles}}", "outboard"]
    lines = subprocess.check_output(listing, env=os.environ | gopath, text=True).splitlines()
    packages = [line.replace("[", "").replace("]", "").split() for line in lines]
    files = [f"{package}/{name}" for package, *names in packages for name in names]
    for module, version in VERSIONS.items():
        (versions := folder / "proxy" / module / "@v").mkdir(parents=True)
        others = (f"require {other} {at}\n" for other, at in VERSIONS.items() if other != module)
        go_mod = f"module {module}\ngo 1.19\n{''.join(others)}"
        (versions / "list").write_text(version)
        (versions / f"{version}.info").write_text(json.dumps({"Version": version}))
        (versions / f"{version}.mod").write_text(go_mod)
        with zipfile.ZipFile(versions / f"{version}.zip", "w") as archive:
            archive.writestr(f"{module}@{version}/go.mod", go_mod)
            for path in (each for each in files if each.startswith(f"{module}/")):
                content = (DEBIAN / "src" / path).read_bytes()
                archive.writestr(f"{module}@{version}{path.removeprefix(module)}", content)
    return {
        "GO111MODULE": "on",
        "GOPROXY": (folder / "proxy").as_uri(),
        "GOSUMDB": "off",
        "GOPATH": str(folder),
        "GOFLAGS": "-modcacherw",
    }
