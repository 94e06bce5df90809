"""The Java samples of the reference. Each prints what the comments after its println calls say."""

import os
import re
import subprocess

from outboard.wire import WORKERS
from tests.languages.puppet import java_classpath
from tests.languages.scenarios.python import X
from tests.manual import pages


def test_each_sample_prints_what_its_comments_say(served, variables, files, tmp_path):
    blocks = [b.text for page in ("javacpp.md", "java.md") for b in pages.blocks(page, "java")]
    samples = [text for text in blocks if not text.startswith("// JavaCPP")]
    body = ""
    for text in samples:
        heading = text.partition("\n")[0].lower()
        worker = next((name for name in WORKERS if name in heading), "tflite")
        body += f'try (var worker = Worker.connect("{served[worker].address}")) {{\n'
        body += f"var lease = worker.openLease();\n{text}}}\n"
    rows = ", ".join(f"{{{', '.join(f'{each}f' for each in row)}}}" for row in X)
    (source := tmp_path / "Samples.java").write_text(
        "import java.nio.file.*;\nimport java.util.*;\nimport outboard.*;\n"
        "class Samples { public static void main(String[] args) throws Exception {\n"
        f"float[][] x = {{{rows}}};\nint[] y = {{0, 2, 1}};\n{body}}} }}\n"
    )
    printed = subprocess.check_output(
        ["java", "-XX:TieredStopAtLevel=1", "-cp", java_classpath(), source],
        cwd=files,
        env=os.environ | variables,
        text=True,
    )
    assert len(samples) >= 7
    assert printed.splitlines() == re.findall(r"println\(.*\); // (.*)", "".join(samples))
