"""A Java program may import everything with wildcards, so no two classes may share a name."""

import subprocess
import zipfile
from pathlib import PurePosixPath

from tests.languages.puppet import java_classpath

COMMON = (
    "java.io java.lang java.lang.annotation java.lang.reflect java.math java.net java.net.http "
    "java.nio java.nio.file java.sql java.text java.time java.util java.util.concurrent "
    "java.util.concurrent.atomic java.util.function java.util.logging java.util.stream "
    "java.util.zip "
)


def test_no_class_of_the_library_collides_with_a_generated_one_or_the_jdks(tmp_path):
    with zipfile.ZipFile(java_classpath().partition(":")[0]) as jar:
        paths = [PurePosixPath(n) for n in jar.namelist() if n.endswith(".class") and "$" not in n]
    packages = {".".join(path.parent.parts) for path in paths}
    ours = [path.stem for path in paths if path.parent.name == "outboard"]
    listed = subprocess.check_output(
        ["javap", "-cp", java_classpath(), *(f"outboard.{name}" for name in ours)], text=True
    )
    heads = [line for line in listed.splitlines() if line.startswith("public ")]
    public = [name for name in ours if any(f" outboard.{name} " in head for head in heads)]
    assert {"Worker", "Job", "Optimizers", "NdArray"} <= set(public)
    assert "outboard.tflite.v1" in packages

    imports = "".join(f"import {each}.*;\n" for each in (*packages, *COMMON.split()))
    fields = "".join(f"  {name} field{name};\n" for name in public)
    (source := tmp_path / "All.java").write_text(f"{imports}class All {{\n{fields}}}\n")
    compiled = subprocess.run(
        ["javac", "-proc:none", "-cp", java_classpath(), source], capture_output=True, text=True
    )
    assert compiled.returncode == 0, compiled.stderr
