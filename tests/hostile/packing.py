"""Archives and flatbuffers, in memory."""

import io
import tarfile
import zipfile

import flatbuffers


def unzipped(content):
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def zipped(members, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for name, content in members.items():
            archive.writestr(zipfile.ZipInfo(name), content, compression)
    return file.getvalue()


def tarred(members, compression):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode=f"w:{compression}") as tar:
        for name, content in members.items():
            (entry := tarfile.TarInfo(name)).size = len(content)
            tar.addfile(entry, io.BytesIO(content))
    return file.getvalue()


def packed(model):
    """A TFLite model, from the objects of its schema."""
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), file_identifier=b"TFL3")
    return bytes(builder.Output())
