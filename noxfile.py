"""All checks. A bare `nox` runs every session but `slow` and `doctor`.

Each test session installs only its own extra, which proves that the extra stands alone. Arguments after
`--` go to pytest. nox hands its whole environment on, so `PIP_*` and `HF_HUB_*` settings apply.
"""

import re
import shlex
import shutil
import sys
import tempfile
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

import nox
from nox.command import CommandFailed

nox.needs_version = ">=2026.10.20"
# Installing and importing use one core, so a second session keeps the others busy.
nox.options.allow_parallel, nox.options.parallel = True, 2

ROOT = Path(__file__).resolve().parent
PYPROJECT = nox.project.load_toml(ROOT / "pyproject.toml")
TORCH = "torch==2.13.0"
"""The release that the project is tested and measured with. The package itself allows later ones."""
USERS_LIBRARIES = ("scikit-learn", "grain")
"""What the examples and the JAX `Trainer`'s tests bring, as a user would."""
PEERS = ("accelerate", "peft", "mlx-lm", "bitsandbytes", "compressed-tensors")
"""What our batches and exports are handed to, and what writes the quantized bases that we read."""
TEST_FOLDERS = sorted({file.parent for file in ROOT.glob("tests/*/test_*.py")})
"""`slow` starts pytest for each, since one process for all would keep what each framework has built."""
NO_TESTS_COLLECTED = 5
"""One of pytest's exit codes."""


def torch_wheel(session: nox.Session) -> list[str]:
    """Fetch torch with pip, whose settings choose the build. uv then unpacks it far sooner than pip would."""
    folder = Path(session.create_tmp(), "wheels").resolve()
    session.run_install("python", "-m", "pip", "download", "--quiet", "--no-deps", f"--dest={folder}", TORCH)
    return [str(wheel) for wheel in folder.glob(f"{TORCH.replace('==', '-')}*.whl")]


def install(session: nox.Session, extra: str | None, group: str, *pins: str) -> None:
    # Most files of a framework are never imported, so Python compiles, and keeps, only those that are.
    session.env["PYTHONDONTWRITEBYTECODE"] = ""
    if {"torch", "lightning", "all"}.intersection((extra or "").split(",")):
        pins = (*pins, *torch_wheel(session))
    tools = nox.project.dependency_groups(PYPROJECT, group)
    install_packages(session, "--editable", f".[{extra}]" if extra else ".", *tools, *pins)
    if group == "test":
        precompile_mlx_header(session)


def install_packages(session: nox.Session, *packages: str) -> None:
    if find_spec("uv"):  # It takes seconds where pip takes minutes, but it does not read pip's settings.
        uv = (
            sys.executable,
            "-m",
            "uv",
            "pip",
            "install",
            "--quiet",
            f"--python={session.virtualenv.location}",
        )
        with suppress(CommandFailed):
            session.run_install(*uv, *packages, external=True)
            return
    session.install("--no-compile", *packages)


def precompile_mlx_header(session: nox.Session) -> None:
    """On a CPU, MLX builds each fused kernel with g++, which spends most of that time on one header."""
    if sys.platform != "linux" or not shutil.which("g++"):
        return
    for include in Path(session.virtualenv.location).glob("lib/*/site-packages/mlx/include"):
        header = include / "mlx/backend/cpu/compiled_preamble.h"
        if header.exists():  # g++ uses the result only while these flags are MLX's own.
            flags = ("-std=c++17", "-O3", "-fPIC", "-w", f"-I{include}")
            session.run("g++", *flags, "-xc++-header", header, "-o", f"{header}.gch", external=True)


def pytest(session: nox.Session, *arguments: str) -> None:
    # Many tests compile the same tiny programs. `slow` compiles each anew.
    if not session.name.startswith("slow"):
        shutil.rmtree(cache := Path(session.create_tmp(), "jax").resolve(), ignore_errors=True)
        session.env["JAX_COMPILATION_CACHE_DIR"] = str(cache)
        session.env["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
    session.run(
        "pytest",
        "--quiet",
        "-rs",
        "--durations=5",
        "--dist=worksteal",
        "--numprocesses=auto",
        "--maxprocesses=4",
        *arguments,
        *session.posargs,
    )


def pytest_each(session: nox.Session, groups: list[list[str]], *options: str) -> None:
    """Start pytest for each group of paths. A filter after `--`, such as `-k`, need match in only one."""
    unmatched = 0
    for paths in groups:
        try:
            pytest(session, *options, *paths)
        except CommandFailed as error:
            if error.return_code != NO_TESTS_COLLECTED or not session.posargs:
                raise
            unmatched += 1
    if unmatched == len(groups):
        session.error(f"No test matches `{shlex.join(session.posargs)}`.")


@nox.session
def lint(session: nox.Session) -> None:
    """Style, and which package may import which."""
    install(session, None, "lint")
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")
    session.run("lint-imports")


@nox.session(name="tests-cross")
def tests_cross(session: nox.Session) -> None:
    """Backends against each other and against Transformers; the examples and the docs at tiny sizes."""
    install(session, "all", "test", "scikit-learn", "nbclient", "ipykernel", *PEERS)
    pytest(session, "tests/cross")


@nox.session(name="tests-core")
def tests_core(session: nox.Session) -> None:
    """The core, with no framework installed."""
    install(session, None, "test")
    pytest(session, "tests/core")


def add_backend_session(backend: str) -> None:
    @nox.session(name=f"tests-{backend}")
    def tests(session: nox.Session) -> None:
        """The contract suite on one backend, and its `Trainer`, with no other backend installed."""
        extra = "lightning,xgboost" if backend == "lightning" else backend
        install(session, extra, "test", *(USERS_LIBRARIES if backend == "jax" else ()))
        trainers = "tests/experiments" if backend == "lightning" else "tests/trainers"
        own = sorted(map(str, ROOT.glob(f"tests/engines/test_{backend}*.py")))
        pytest(session, f"--backend={backend}", "tests/contract", *own, trainers)


for name in PYPROJECT["project"]["entry-points"]["unified_trainer.backends"]:
    add_backend_session(name)


@nox.session(name="tests-rwkv")
def tests_rwkv(session: nox.Session) -> None:
    """RWKV-7 on torch: every path of its operator, GPU sources without a GPU, files, and the compressor."""
    compilers = ["triton"] if sys.platform == "linux" else []
    if compilers and not shutil.which("nvcc"):
        compilers.append("cuda-toolkit[nvcc,cudart,crt,nvvm,cccl]==13.0.*")
    install(session, "torch,rwkv", "test", *compilers)
    pytest(session, "tests/rwkv")


@nox.session(name="tests-hf")
def tests_hf(session: nox.Session) -> None:
    """The Hugging Face package and lm-evaluation-harness, with JAX and MLX, all without torch."""
    install(session, "jax,mlx,eval,report", "test")
    pytest(session, "tests/hf")


@nox.session(name="tests-mirror")
def tests_mirror(session: nox.Session) -> None:
    """`checkpoint.mirror`, against a folder and against SeaweedFS's S3 if `weed` is on the path."""
    install(session, "torch,s3", "test")
    pytest(session, "--numprocesses=0", "tests/mirror")


@nox.session(name="tests-llama-cpp")
def tests_llama_cpp(session: nox.Session) -> None:
    """GGUF exports in llama.cpp's own programs, if they are on the path."""
    install(session, "torch,hf,report", "test", "peft")
    pytest(session, "tests/llama_cpp")


@nox.session
def types(session: nox.Session) -> None:
    """mypy on the source, with the frameworks' own annotations."""
    install(session, "all", "types")
    session.run("mypy")


@nox.session
def package(session: nox.Session) -> None:
    """`demo` outside the checkout, installed from a wheel and from a git URL, and `doctor`'s hint."""
    session.env["PYTHONDONTWRITEBYTECODE"] = ""
    with tempfile.TemporaryDirectory() as scratch:
        session.run("python", "-m", "pip", "wheel", "--no-deps", f"--wheel-dir={scratch}", ".", silent=True)
        [wheel] = Path(scratch).glob("*.whl")
        sources = [wheel.as_uri()]
        if shutil.which("git") and (ROOT / ".git").exists():
            sources.append(
                f"git+{ROOT.as_uri()}".replace("///", "//localhost/", 1)
            )  # Older pips need a host.
        else:
            session.warn("Not trying a git URL: that needs git and a clone.")
        with session.chdir(scratch):
            for index, source in enumerate(sources):
                session.run("python", "-m", "pip", "uninstall", "--yes", "unified-trainer", silent=True)
                session.install("--no-compile", f"unified-trainer[jax] @ {source}")
                session.run("unified-trainer", "demo", f"output_dir=demo-{index}", "training.max_steps=50")
                session.run("python", "-m", "pip", "uninstall", "--yes", "rwkv", silent=True)
                report = session.run("unified-trainer", "doctor", silent=True)
                [hint] = re.findall(r"rwkv: not installed. Run `(.*)`", report)
                session.run(*shlex.split(hint), external=True, silent=True)
                session.run("python", "-m", "pip", "show", "--quiet", "rwkv")


@nox.session(default=False, allow_parallel=False)
def doctor(session: nox.Session) -> None:
    """`doctor --check` on this machine's own devices. Arguments after `--` go to it."""
    install(session, "jax,mlx,torch", "test")
    session.run("unified-trainer", "doctor")
    session.run("unified-trainer", "doctor", "--check", *session.posargs)


@nox.session(default=False, allow_parallel=False)
@nox.parametrize("versions", ["newest", "lowest"], ids=["newest", "lowest"])
def slow(session: nox.Session, versions: str) -> None:
    """The tests that are marked `slow`; every quick test on the lowest versions that we allow."""
    if versions == "newest":
        install(
            session, "all", "test", *USERS_LIBRARIES, *PEERS, "s3fs", "trl", "einops", "fla-core", "keras"
        )
        # llama.cpp's converter pins this version, so exports must load in it too.
        session.env["TRANSFORMERS_4_PATH"] = older = str(
            Path(session.create_tmp(), "transformers-4").resolve()
        )
        session.install("--upgrade", f"--target={older}", "transformers==4.57.*")
        marked = [
            [str(file) for file in sorted(folder.glob("test_*.py")) if b"mark.slow" in file.read_bytes()]
            for folder in TEST_FOLDERS
        ]
        pytest_each(session, [files for files in marked if files], "--numprocesses=0", "-m", "slow")
        return
    project = PYPROJECT["project"]
    lists = [project["dependencies"], *project["optional-dependencies"].values()]
    pins = [line.replace(">=", "==") for requirements in lists for line in requirements if ">=" in line]
    install(session, "all", "test", *USERS_LIBRARIES, "nbclient", "ipykernel", *PEERS, *pins)
    pytest_each(session, [[str(folder)] for folder in TEST_FOLDERS if folder.name != "slow"])
