import pytest
import tensorflow as tf


@pytest.fixture(scope="session")
def save(tmp_path_factory):
    """Saves a module with these of its functions as signatures. The first is the default."""

    def save(module, *names):
        functions = [getattr(module, name) for name in names]
        signatures = dict(zip(("serving_default", *names[1:]), functions, strict=True))
        folder = tmp_path_factory.mktemp("models") / "model"
        tf.saved_model.save(module, str(folder), signatures)
        return folder

    return save


@pytest.fixture
def worker(ob):
    """A lease with three logical CPUs."""
    ob.tensorflow.configure(cpus=3)
    return ob.tensorflow
