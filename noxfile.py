"""`nox` runs every check that needs no GPU; `nox --list` shows the other sessions."""

import shutil
import subprocess
from pathlib import Path

import nox

nox.options.default_venv_backend = "venv"
nox.options.sessions = ["check"]

PROJECT = nox.project.load_toml("pyproject.toml")
LIBRARIES = {
    "numpy": ["numpy", "numpy-portable"],
    "strict": ["strict", "strict-float32"],
    "torch": ["torch", "torch-portable"],
    "jax": ["jax", "jax-portable"],
    "cuda-emulated": ["cuda-emulated"],
}
PYTEST = ("python", "-m", "pytest")


def install(session, *groups):
    session.install("-e", ".", *nox.project.dependency_groups(PROJECT, *groups))


def run_lint(session):
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")


def backend_options(names):
    return [f"--backend={name}" for name in names]


@nox.session(reuse_venv=True)
def check(session):
    """Lint, types and every test that needs no GPU, in one environment."""
    install(session, "lint", "test")
    run_lint(session)
    session.run("mypy")
    session.run(*PYTEST, "-n", "auto", "--dist", "loadfile", *session.posargs)


@nox.session
def lint(session):
    """ruff, on all code."""
    session.install(*nox.project.dependency_groups(PROJECT, "lint"))
    run_lint(session)


@nox.session
def types(session):
    """Strict mypy, on src."""
    install(session, "lint", "test")
    session.run("mypy")


@nox.session(reuse_venv=True)
@nox.parametrize("library", [nox.param(name, id=name) for name in LIBRARIES])
def backend(session, library):
    """Every test that takes the backend fixture, on one library."""
    install(session, "test")
    session.run(*PYTEST, *backend_options(LIBRARIES[library]), *session.posargs)


@nox.session(venv_params=["--system-site-packages"])
def gpu(session):
    """The tests on torch CUDA and CuPy, which this interpreter must already have."""
    needed = nox.project.dependency_groups(PROJECT, "test")
    session.install(
        "-e", ".", *(n for n in needed if not n.startswith(("torch=", "nvidia", "cuda")))
    )
    session.run(*PYTEST, *backend_options(["torch-cuda", "cupy"]), *session.posargs)
    session.run(*PYTEST, "tests/gpu", *session.posargs)


@nox.session(venv_backend="none")
def gpu_sanitize(session):
    """The differential test under compute-sanitizer, with this interpreter's own packages."""
    # Without torch's pool of memory, a read past an array's end leaves its allocation.
    environment = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    for tool in ("memcheck", "racecheck"):
        sanitizer = ("compute-sanitizer", f"--tool={tool}", "--error-exitcode=1")
        tests = (*PYTEST, "tests/test_differential.py", "--backend=torch-cuda")
        session.run(*sanitizer, *tests, env=environment)


@nox.session(reuse_venv=True)
def sanitize(session):
    """The host build of the CUDA source under AddressSanitizer."""
    install(session, "test")
    names = ("libasan.so", "libstdc++.so")
    preload = [subprocess.getoutput(f"g++ -print-file-name={name}") for name in names]
    environment = {
        "XPMETRICS_TEST_SANITIZE": "1",
        "LD_PRELOAD": " ".join(preload),
        "ASAN_OPTIONS": "detect_leaks=0",
    }
    session.run(*PYTEST, "-s", "tests/test_cuda.py", "-k", "geometry or groups", env=environment)
    session.run(
        *PYTEST, "-s", "tests/test_differential.py", "--backend=cuda-emulated", env=environment
    )


@nox.session(reuse_venv=True)
def fuzz(session):
    """The differential test, long and unseeded."""
    install(session, "test")
    session.run(
        *PYTEST, "tests/test_differential.py", "--hypothesis-profile=long", *session.posargs
    )


@nox.session(reuse_venv=True)
def benchmarks(session):
    """Every speed target, then the wide benchmark."""
    install(session, "test")
    session.run("python", "-m", "benchmarks.targets", *session.posargs)
    session.run("python", "-m", "benchmarks.wide")


@nox.session(python="3.11")
def oldest(session):
    """The NumPy tests on the oldest dependencies that pyproject.toml admits."""
    floors = [need.replace(">=", "==") for need in PROJECT["project"]["dependencies"]]
    session.install("-e", ".", *floors, "pytest", "hypothesis", "mpmath", "scikit-learn")
    files = [f"tests/test_{name}.py" for name in ("catalogue", "properties", "order")]
    session.run(*PYTEST, *files, *backend_options(LIBRARIES["numpy"]))


@nox.session
@nox.parametrize("source", [nox.param(name, id=name) for name in ("wheel", "sdist", "git")])
def package(session, source):
    """Install a build with its required dependencies only, and use it outside the checkout."""
    root, folder = Path.cwd(), Path(session.create_tmp()).resolve()
    target = f"git+{root.as_uri()}"
    if source != "git":
        session.install("build")
        session.run("python", "-m", "build", f"--{source}", "--outdir", folder / "dist")
        target = next((folder / "dist").iterdir())
    session.install(str(target))
    shutil.copy("tests/user_script.py", folder)
    session.chdir(folder)
    session.run("python", "-W", "error", "user_script.py", "cpu")
    session.install("mypy")
    session.run("mypy", "--strict", "--config-file=", "user_script.py")
    session.run("python", "-m", "pip", "uninstall", "--yes", "llvmlite", silent=True)
    session.run("python", "user_script.py", "portable")


@nox.session
def docs(session):
    """Build the manual into site/."""
    install(session, "docs")
    session.run("mkdocs", "build", "--strict")
