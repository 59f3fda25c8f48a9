import pytest

pytest.register_assert_rewrite("harness", "lab", "control_plane", "metrics_path")

from harness import Server, workers  # noqa: E402
from lab import Lab  # noqa: E402
from tiny_model import make_tiny_model  # noqa: E402


@pytest.fixture(scope="session")
def lab(tmp_path_factory):
    with Lab(tmp_path_factory.mktemp("lab")) as made:
        yield made


@pytest.fixture(scope="session")
def model(lab):
    return make_tiny_model(lab.folder / "models" / "tiny")


@pytest.fixture(scope="session")
def alone(model):
    """A plain server, which says what a request must give."""
    with Server(model, {"workers": workers("both")}) as server:
        yield server
