import os

import backends
import pytest
from hypothesis import HealthCheck, settings

# The backend fixture holds no state between examples, and a first example compiles kernels.
_COMMON = {"deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}
settings.register_profile("seeded", derandomize=True, max_examples=25, **_COMMON)
settings.register_profile("long", max_examples=1000, print_blob=True, **_COMMON)
settings.load_profile("seeded")


def pytest_addoption(parser):
    known = [*backends.CPU_BACKENDS, backends.EMULATED, *backends.GPU_BACKENDS]
    parser.addoption(
        "--backend",
        action="append",
        choices=known,
        help="run only the tests that take the backend fixture, on this backend; may be repeated",
    )


def pytest_configure(config):
    kernels = config.rootpath / ".pytest_cache" / "kernels"
    os.environ.setdefault("XPMETRICS_CACHE_DIR", str(kernels))


def pytest_generate_tests(metafunc):
    if "backend" in metafunc.fixturenames:
        names = metafunc.config.getoption("backend")
        if not names:
            emulates = metafunc.definition.get_closest_marker("emulated")
            names = backends.CPU_BACKENDS + [backends.EMULATED] * bool(emulates)
        metafunc.parametrize("backend", names, indirect=True)


def pytest_collection_modifyitems(config, items):
    if config.getoption("backend"):
        items[:] = [item for item in items if "backend" in getattr(item, "fixturenames", ())]


@pytest.fixture
def backend(request):
    loaded = backends.load(request.param)
    with loaded.context():
        yield loaded
